"""tenure plan, and pinning a hub model."""

import json

import psutil
import pytest
from safetensors.torch import load_file

from tenure.engine.models.files import ModelError, ModelFiles
from tenure.ops import host
from tenure.ops.loading import planning
from tenure.ops.loading.models import load
from tenure.ops.settings import Settings
from tests.support.families import rewritten, servable
from tests.support.models import REAL_MODEL

GLM = {
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8"},
    "vocab_size": 154_880,
    "hidden_size": 6144,
    "intermediate_size": 12_288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "head_dim": 192,
    "max_position_embeddings": 1_048_576,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "rope_parameters": {"rope_theta": 8e6},
}


@pytest.fixture
def glm(tmp_path):
    (tmp_path / "glm").mkdir()
    (tmp_path / "glm/config.json").write_text(json.dumps(GLM))
    return "plan", "--model", tmp_path / "glm"


def test_a_plan_says_how_many_tokens_each_tier_holds(tenure, glm):
    result = tenure.json(*glm, "--memory", "141GB", "--devices", 8, "--offload-disk", "2TB")
    assert result["offload"] == {"disk": {"bytes": 2e12, "tokens": 2e12 // result["kv_bytes_per_token"]}}


def test_the_incidents_model_loads_on_hardware_whose_pool_is_smaller_than_its_window(tenure, glm):
    hardware = "--memory", "141GB", "--tensor-parallel", 8
    plan = tenure.json(*glm, *hardware)
    assert (round(plan["parameters"] / 1e9), plan["kv_bytes_per_token"]) == (743, 95_232)
    assert 743e9 < plan["weight_bytes"] < 750e9
    assert plan["weights_fit"]
    assert 0 < plan["largest_window"] < plan["cluster"]["largest_window"] < plan["model_window"] == 1_048_576
    assert "its pools are smaller than its window of 1,048,576" in tenure(*glm, *hardware).stdout

    refused = tenure(*glm, *hardware, "--context-window", 1_048_576, status=1).stdout
    assert f"the prefill pool holds only {plan['pool_tokens']['prefill']}" in refused
    assert "weights need 94.9" in tenure(*glm, "--memory", "80", "--tensor-parallel", 8, status=1).stdout
    assert "whole window fits" in tenure(*glm, "--memory", "288G", "--tensor-parallel", 16).stdout
    assert "--memory is 'lots'" in tenure(*glm, "--memory", "lots", status=2).stderr
    assert not tenure.data_dir.exists()


def test_a_cluster_is_refused_a_page_that_its_messages_cannot_hold(glm):
    (glm[-1] / "config.json").write_text(json.dumps(GLM | {"num_hidden_layers": 234, "index_topk_freq": 1}))
    settings = (Settings(model=str(glm[-1]), page_size=size) for size in (2048, 4096))
    fitting, large = (planning.plan(one, 10**13, on_gpu=True) for one in settings)
    assert (fitting["cluster"]["refusal"], large["refusal"]) == (None, None)
    assert f"takes {4096 * large['kv_bytes_per_token']:,} bytes, and a cluster can" in large["cluster"]["refusal"]


def test_a_plan_counts_ropes_table_for_every_position(glm):
    sizes = []
    for positions in (1000, 3000):
        (glm[-1] / "config.json").write_text(json.dumps(GLM | {"max_position_embeddings": positions}))
        sizes.append(planning.plan(Settings(model=str(glm[-1])), 10**13, on_gpu=True)["per_device"]["weight_bytes"])
    assert sizes[1] - sizes[0] == 2000 * 64 * 4


def test_a_plan_counts_the_modules_that_a_checkpoint_leaves_unquantised(family_checkpoint, tmp_path):
    plain, quantised = (family_checkpoint(name) for name in ("granite", "granite in FP8"))
    left_out = {name: one for name, one in load_file(plain.folder / "model.safetensors").items() if "up_proj" in name}
    tensors = {
        name: one for name, one in load_file(quantised.folder / "model.safetensors").items() if "up_proj" not in name
    }
    mixed = rewritten(quantised, tmp_path / "mixed", tensors | left_out)
    settings = (Settings(model=str(files.folder), dtype="bfloat16") for files in (quantised, mixed))
    before, after = (planning.plan(one, 10**9, on_gpu=False)["weight_bytes"] for one in settings)
    assert after - before == pytest.approx(sum(one.numel() for one in left_out.values()), rel=0.02)


@pytest.mark.parametrize("name", ["granitemoe", "glm_moe_dsa in FP8"])
def test_a_plan_is_what_a_real_start_does(family_checkpoint, real_checkpoint, tmp_path, monkeypatch, name):
    settings = Settings(model=servable(family_checkpoint(name), tmp_path / "model", real_checkpoint), device="cpu")
    plan = planning.plan(settings, 1_200_000, on_gpu=False)
    free = iter([1_200_000, 1_200_000 - plan["weight_bytes"]])
    monkeypatch.setattr(host, "free_memory", lambda: next(free))
    runtime = load(settings).runtime
    assert plan["pool_tokens"] == {
        pool: e.memories[0].pages * runtime.page_size for pool, e in runtime.executors.items()
    }
    assert plan["kv_bytes_per_token"] == runtime.token_bytes


async def test_the_log_has_the_commit_that_was_served(serve, real_checkpoint):
    commit = real_checkpoint.folder.name
    assert len(commit) == 40
    assert ModelFiles.locate(REAL_MODEL, commit).commit == commit
    server = await serve(model=REAL_MODEL, revision="main", speculate="off")
    await server.complete(max_tokens=1)
    [boot] = (await server.ask("GET", "/admin/audit/affected")).json["boots"]
    assert (boot["revision"], boot["settings"]["revision"]) == (commit, "main")


def test_a_folder_has_no_revisions(tiny_model):
    with pytest.raises(ModelError, match=r"--revision is v1, but .* is a folder"):
        ModelFiles.locate(str(tiny_model), "v1")


@pytest.mark.parametrize(("full_layers", "window", "pool_bytes"), [(0, 32_768, 2 * 2048 * 4), (1, 2048, 2 * 3008)])
def test_a_plan_knows_which_layers_keep_only_a_window(tenure, tmp_path, full_layers, window, pool_bytes):
    """A layer keeps 512 bytes of a token. Beside a full layer, two sequences of five pages are all that can slide."""
    shape = {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 4}
    sliding = {"use_sliding_window": True, "sliding_window": 128, "max_window_layers": full_layers}
    sizes = {"model_type": "qwen2", "dtype": "bfloat16", "vocab_size": 100, "intermediate_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(shape | sliding | sizes))
    pools = "--prefill-pool-tokens", 2048, "--decode-pool-tokens", 2048, "--max-batch", 2
    plan = tenure.json("plan", "--model", tmp_path, *pools)
    assert [(group["rule"], group["window"]) for group in plan["cache_groups"]][full_layers:] == [("window", 128)]
    assert (plan["largest_window"], plan["pool_bytes"]) == (window, pool_bytes * 512)


@pytest.mark.parametrize(("memory", "devices"), [(141 * 10**9, 8), (288 * 10**9, 16)])
def test_adapters_get_room_by_default_and_cost_no_window(glm, memory, devices):
    default, without, too_many = (
        planning.plan(Settings(model=str(glm[-1]), tensor_parallel=devices, adapter_pages=pages), memory, on_gpu=True)
        for pages in (None, 0, 4096)
    )
    assert default["largest_window"] == without["largest_window"]
    assert default["adapter_pages"]["decode"] > without["adapter_pages"]["decode"] == 0
    assert "--adapter-pages 4096 needs" in too_many["refusal"]


def test_an_idle_pool_of_adapters_takes_no_memory_and_is_about_as_planned(tiny_model):
    settings = Settings(model=str(tiny_model), device="cpu", speculate="off", decode_pool_tokens=64)
    runtime = load(settings).runtime
    planned = planning.plan(settings, 10**10, on_gpu=False)["adapter_page_bytes"]
    assert planned == pytest.approx(runtime.adapters.page_bytes, rel=0.2)
    pool, process = runtime.executors["decode"].adapter_memory.kv, psutil.Process()
    idle = process.memory_info().rss
    pool.zero_()
    assert process.memory_info().rss - idle > pool.nbytes / 2
