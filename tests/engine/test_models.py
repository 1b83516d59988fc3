import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.model import load_model
from tenure.ops.loading.models import load
from tenure.ops.settings import Settings
from tests.support.forward import logits_of, oracle, random_tokens
from tests.support.models import FASTEST, REAL_MODEL, kernels_named, write_random_model
from tests.support.system import ROOT


@pytest.fixture(scope="module")
def passage(hf_tokenizer):
    """Real prose, with what transformers makes of it in both precisions."""
    tokens = hf_tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split()))[:300]
    return tokens, oracle(REAL_MODEL, torch.float32, tokens), oracle(REAL_MODEL, torch.bfloat16, tokens)


@pytest.mark.parametrize("kernels", [FASTEST, "reference"])  # the golden vectors hold the others to the same bits
def test_bfloat16_logits_are_closer_to_float32_than_transformers_own(real_checkpoint, passage, kernels):
    """The tolerance is the error that transformers itself makes by running this passage in bfloat16."""
    length = 70 if kernels == "reference" else 300
    tokens, exact, theirs = (part[:length] for part in passage)
    model = load_model(real_checkpoint, kernels_named(kernels), torch.bfloat16, 128)
    [ours] = logits_of(model, [tokens], page_size=16, chunks=(1, 1, 45, 100))

    assert (ours - exact).abs().mean() <= (theirs - exact).abs().mean()
    assert (ours - exact).abs().max() <= (theirs - exact).abs().max()


def test_float32_logits_agree_with_transformers(real_checkpoint, passage):
    tokens, exact, _ = passage
    model = load_model(real_checkpoint, kernels_named(FASTEST), torch.float32, 128)
    [ours] = logits_of(model, [tokens], page_size=16, chunks=(1, 1, 45, 100))
    torch.testing.assert_close(ours, exact, atol=2e-3, rtol=0)


@pytest.mark.parametrize("ignored", [{}, {"attn_factor": 0.8782488562869419, "extrapolation_factor": 0.5}])
def test_a_qwen_config_as_published_and_stretched_as_its_card_says(tmp_path, ignored):
    checkpoint, tokens = write_random_model(tmp_path, "qwen2"), random_tokens(21)
    config = {name: value for name, value in checkpoint.read_json("config.json").items() if name != "rope_parameters"}
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512} | ignored
    older = {"rope_theta": 1e6, "rope_scaling": yarn, "sliding_window": 16, "use_sliding_window": False}
    (tmp_path / "config.json").write_text(json.dumps(config | older))

    model = load_model(checkpoint, kernels_named(FASTEST), torch.float32, 64)
    assert model.architecture.positions == 2048
    torch.testing.assert_close(
        logits_of(model, [tokens])[0], oracle(tmp_path, torch.float32, tokens), atol=1e-4, rtol=0
    )


@pytest.mark.long
async def test_the_larger_smollm2_answers(serve):
    server = await serve(model="HuggingFaceTB/SmolLM2-360M-Instruct")
    reply = await server.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0)
    assert "Paris" in reply.json["choices"][0]["message"]["content"]


def test_the_fingerprint_changes_with_whatever_could_change_a_bit(tmp_path):
    def fingerprint(name, kernels=FASTEST, dtype=torch.float32, **options):
        return load_model(write_random_model(tmp_path / name, **options), kernels_named(kernels), dtype, 8).fingerprint

    others = [
        fingerprint("weights", seed=1),
        fingerprint("rope", rope_theta=77),
        fingerprint("dtype", dtype=torch.bfloat16),
        fingerprint("kernels", kernels="reference"),
    ]
    assert fingerprint("one") == fingerprint("same") not in others


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_hidden_layers": 1}, "have model.layers.1"),
        ({"hidden_size": 80}, "config.json implies"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_refused_by_name(tiny_model, tmp_path, change, named):
    shutil.copy(tiny_model / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny_model / "config.json").read_text()) | change))
    with pytest.raises(ModelError, match=named):
        load_model(ModelFiles.locate(str(tmp_path)), kernels_named("reference"), torch.float32, 8)


def test_weights_that_were_cut_short_are_reported(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tiny_model / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(ModelError, match="download it again"):
        load_model(ModelFiles.locate(str(tmp_path)), kernels_named("reference"), torch.float32, 8)


def test_a_missing_shard_is_named(tmp_path):
    checkpoint = write_random_model(tmp_path, shard="60KB")
    checkpoint.weight_files()[1].unlink()
    with pytest.raises(ModelError, match=r"no model-00002-of.*cut off"):
        load_model(checkpoint, kernels_named("reference"), torch.float32, 8)


def test_a_model_that_is_too_large_is_refused_before_its_weights_are_looked_for(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "large", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((tiny_model / "config.json").read_text()) | {"intermediate_size": 10**11}
    (tmp_path / "large/config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=r"need 86400.0 GB in torch.bfloat16, and only .* smaller model"):
        load(Settings(model=str(tmp_path / "large")))


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (401, "GatedRepo", "Accept its terms on the hub, and set HF_TOKEN"),
        (404, "EntryNotFound", "has no config.json on the hub. Its weights are in llama.cpp's GGUF format"),
    ],
)
def test_a_repository_that_the_hub_refuses_is_explained(tenure, status, code, words):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            listing = json.dumps([{"type": "file", "path": "model-Q4_K_M.gguf", "size": 1, "oid": "0"}]).encode()
            self.send_response(200 if "/tree/" in self.path else 404)
            self.end_headers()
            self.wfile.write(listing)

        def do_HEAD(self):
            self.send_response(status)
            self.send_header("x-error-code", code)
            self.send_header("content-length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        result = tenure("serve", "--model", "a/b", "--port", 0, "--admin-port", 0, status=2, HF_ENDPOINT=endpoint)
        hub.shutdown()
    assert words in result.stderr


def test_a_mistyped_folder_is_reported():
    with pytest.raises(ModelError, match="neither a folder nor a hub name"):
        ModelFiles.locate("/no/such/folder")
