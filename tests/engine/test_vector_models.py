"""Embedding models and rerankers give what sentence-transformers does, with the same bits in any batch."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tenure.engine.api import Holder, Sampling
from tenure.engine.execution.step import Run
from tenure.engine.guards.admission import Admitted
from tenure.engine.kv.tables import PageRef, PageTable
from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.model import load_model
from tenure.engine.models.vetting import read_config
from tenure.kernels.trial import try_kernels
from tenure.ops.loading.models import load, load_all
from tenure.ops.loading.planning import plan_all
from tenure.ops.settings import Settings
from tests.support.forward import random_tokens
from tests.support.models import FASTEST, NATIVE_NAMES, kernels_named, with_tokenizer
from tests.support.ranks import on_each_rank
from tests.support.vector_models import REAL_EMBEDDER, REAL_RERANKER, vectors_of, with_modules, write_json, write_random

CLASSIFIER = {"head": "AutoModelForSequenceClassification", "num_labels": 1}
DECODER = {"num_key_value_heads": 2, "head_dim": 22}
DENSE = [
    {"in_features": 72, "out_features": 37, "activation_function": "torch.nn.modules.activation.Tanh"},
    {"in_features": 37, "out_features": 20, "activation_function": "torch.nn.modules.linear.Identity", "bias": False},
]
# The options of `write_random`, and those of `with_modules` if the checkpoint has modules.
CHECKPOINTS = {
    "bert": ({}, {}),
    "bert with dense modules": ({"hidden_act": "gelu_new", "layer_norm_eps": 0.1}, {"mode": "cls", "dense": DENSE}),
    "bert for pretraining": ({"head": "AutoModelForPreTraining"}, None),
    "bert reranker": (CLASSIFIER, None),
    "xlm-roberta": ({"family": "xlm-roberta", "head": "AutoModelForMaskedLM", "type_vocab_size": 1}, None),
    "roberta reranker": (CLASSIFIER | {"family": "roberta", "pad_token_id": 3}, None),
    "camembert": ({"family": "camembert"}, {"mode": "lasttoken", "normalised": False}),
    "distilbert": ({"family": "distilbert", "head": "AutoModelForMaskedLM"}, None),
    "qwen3 without a head": (DECODER | {"family": "qwen3"}, {"mode": "lasttoken"}),
    "lfm2, which keeps a state": (
        {"family": "lfm2", "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
        {"mode": "lasttoken"},
    ),
    "mistral with a head": (DECODER | {"family": "mistral", "head": "AutoModelForCausalLM"}, {"mode": "lasttoken"}),
}
# One crosses a block of keys and a group of queries. Another has RoBERTa's padding tokens in its midst.
PROMPTS = [random_tokens(200), [5, 1, 3, 9, 1, 7, 3, 8], [4], random_tokens(33, seed=1)]
SECOND_TEXTS = [70, 3, None, 32]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, word_pieces):
    @functools.cache
    def written(name):
        options, modules = CHECKPOINTS[name]
        files = write_random(tmp_path_factory.mktemp("vectors"), **options)
        with_tokenizer(files.folder, word_pieces)
        return files if modules is None else with_modules(files, **modules)

    return written


def loaded(files, kernels=FASTEST, dtype=torch.float32, quantize=None):
    return load_model(files, kernels_named(kernels), dtype, 1024, quantize)


def peer_of(files):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    reranks = "ForSequenceClassification" in files.read_json("config.json")["architectures"][0]
    return (CrossEncoder if reranks else SentenceTransformer)(str(files.folder), device="cpu").eval()


@torch.no_grad()
def expected(files, prompts, second_texts):
    peer, rows = peer_of(files), []
    for tokens, second in zip(prompts, second_texts, strict=True):
        features = {"input_ids": torch.tensor([tokens]), "attention_mask": torch.ones(1, len(tokens), dtype=torch.long)}
        if second is not None and files.read_json("config.json").get("type_vocab_size", 0) > 1:
            features["token_type_ids"] = (torch.arange(len(tokens)) >= second).long()[None]
        result = peer(features)
        rows.append(peer.activation_fn(result["scores"]) if "scores" in result else result["sentence_embedding"])
    return torch.cat(rows)


def results_of(runtime, prompts, second_text=None):
    """From the runner of a loaded model, in one step."""
    runs, size = [], runtime.page_size
    for number, tokens in enumerate(prompts):
        request = Admitted(number, "tenant", tuple(tokens), 0, Sampling(), 0, None, 0, 0, second_text=second_text)
        table = PageTable([PageRef(8 * number + index, 1) for index in range(-(-len(tokens) // size))])
        runs.append(Run(Holder(number, 0, 0), "tenant", (table,), 0, tokens, request))
    return list(runtime.executors["prefill"].runner.run(runs).values())


def copy_of(files, folder, **changes):
    """Each change names a JSON file without its ending, and gives settings to add to it."""
    copy = ModelFiles(str(folder), shutil.copytree(files.folder, folder))
    for name, settings in changes.items():
        own = settings if isinstance(settings, list) else copy.read_json(f"{name}.json", required=False) | settings
        write_json(copy, f"{name}.json", own)
    return copy


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_the_vectors_of_sentence_transformers(checkpoint, name):
    files = checkpoint(name)
    got = vectors_of(model := loaded(files), PROMPTS, SECOND_TEXTS)
    torch.testing.assert_close(got, expected(files, PROMPTS, SECOND_TEXTS), atol=2e-5, rtol=0)
    try_kernels(model.kernels, model.trial, page_size=16)


@pytest.mark.parametrize("name", ["bert with dense modules", "bert reranker"])
def test_what_the_installed_library_saves_is_the_same_model(checkpoint, name, tmp_path):
    peer_of(files := checkpoint(name)).save_pretrained(str(tmp_path), create_model_card=False)
    assert loaded(ModelFiles.locate(str(tmp_path))).fingerprint == loaded(files).fingerprint


@pytest.mark.parametrize("name", ["bert", "roberta reranker"])
@pytest.mark.parametrize("kernels", ["reference", pytest.param("triton", marks=pytest.mark.long)])
def test_the_other_kernels_agree(checkpoint, name, kernels):
    got, wanted = (
        vectors_of(loaded(checkpoint(name), own), PROMPTS[1:], SECOND_TEXTS[1:]) for own in (kernels, FASTEST)
    )
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "quantize"), [(torch.float32, None), (torch.bfloat16, None), (torch.float32, "int8")]
)
def test_a_vector_has_the_same_bits_in_any_batch_and_on_any_instruction_set(checkpoint, dtype, quantize):
    models = [loaded(checkpoint("bert"), name, dtype, quantize) for name in NATIVE_NAMES]
    alone = torch.cat(
        [vectors_of(models[0], [p], [s], page_size=5) for p, s in zip(PROMPTS, SECOND_TEXTS, strict=True)]
    )
    for model in models:
        assert torch.equal(vectors_of(model, PROMPTS, SECOND_TEXTS), alone)
    exact = vectors_of(loaded(checkpoint("bert")), PROMPTS, SECOND_TEXTS)
    assert torch.cosine_similarity(alone, exact).min() > 0.999


@pytest.mark.parametrize(("name", "quantize"), [("bert with dense modules", "int8"), ("bert reranker", None)])
def test_the_number_of_ranks_changes_no_bit(checkpoint, name, quantize):
    def work(ranks):
        model = load_model(files, kernels_named(FASTEST, 1), torch.float32, 256, quantize, ranks=ranks)
        return model.fingerprint, vectors_of(model, PROMPTS, SECOND_TEXTS, ranks=ranks.count).tolist()

    files = checkpoint(name)
    assert on_each_rank(3, work) == on_each_rank(1, work) * 3


@pytest.mark.long
def test_every_rank_learns_where_the_second_text_begins(tiny_reranker):
    alone, split = (load(Settings(model=str(tiny_reranker), tensor_parallel=n, threads=1)).runtime for n in (1, 2))
    try:
        assert results_of(split, PROMPTS, 3) == results_of(alone, PROMPTS, 3) != results_of(alone, PROMPTS)
    finally:
        split.executors["prefill"].rank_group.close()


def test_a_vector_that_is_not_finite_fails_only_its_own_sequence(checkpoint, tmp_path):
    copy = copy_of(files := checkpoint("bert"), tmp_path / "copy")
    tensors = load_file(files.file("model.safetensors"))
    tensors["embeddings.word_embeddings.weight"][7, 0] = torch.inf
    save_file(tensors, copy.file("model.safetensors"))
    prompts = [[5, 6], [5, 7, 6], [8]]
    first, failure, last = results_of(load(Settings(model=str(copy.folder), threads=1)).runtime, prompts)
    sound = vectors_of(loaded(files), prompts).numpy()
    assert (first[0].vector, failure.code, last[0].vector) == (sound[0].tobytes(), "model_error", sound[2].tobytes())


def test_a_chat_models_settings_and_memory_are_left_to_it(tiny_model, tiny_embedder):
    shared = {"context_window": 2048, "draft_model": str(tiny_model), "decode_pool_tokens": 4096, "threads": 1}
    settings = Settings(models=[{"model": str(tiny_model)}, {"model": str(tiny_embedder)}], **shared)
    chat, embedder = (one.runtime for one in load_all(settings))
    assert (bool(chat.draft), embedder.draft, list(embedder.executors)) == (True, "", ["prefill"])
    assert (embedder.task, embedder.dimensions, embedder.is_normalized, embedder.adapters) == ("embed", 72, True, None)

    [alone], (beside, own) = (plan_all(list(settings.each_model().values())[:n], 3 << 30) for n in (1, 2))
    assert (own["refusal"], own["largest_window"], own["kv_bytes_per_token"]) == (None, 128, 2 * 72 * 4)
    assert own["pool_tokens"] == {"prefill": embedder.longest_sequence("prefill"), "decode": 0}
    assert beside["pool_tokens"]["prefill"] > 0.95 * alone["pool_tokens"]["prefill"]


def test_an_encoder_keeps_eight_bits(tiny_embedder):
    settings = Settings(model=str(tiny_embedder), quantize="int4", threads=1)
    assert load(settings).fingerprint.quantize == plan_all([settings], None)[0]["quantization"] == "int8"


def test_such_a_model_cannot_draft(tiny_model, tiny_decoder_embedder):
    with pytest.raises(ModelError, match="--draft-model needs a model that generates"):
        load(Settings(model=str(tiny_model), draft_model=str(tiny_decoder_embedder), threads=1))


def test_the_oldest_names_of_tensors_are_the_same_model(checkpoint, tmp_path):
    copy = copy_of(files := checkpoint("bert"), tmp_path / "old")
    tensors = {
        "bert." + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): own
        for name, own in load_file(files.file("model.safetensors")).items()
    }
    save_file(tensors | {"bert.embeddings.position_ids": torch.arange(300)[None]}, copy.file("model.safetensors"))
    assert loaded(copy).fingerprint == loaded(files).fingerprint


def test_whatever_changes_a_vector_changes_the_fingerprint(checkpoint, tmp_path):
    embedder, reranker = checkpoint("bert"), checkpoint("bert reranker")
    others = [
        copy_of(embedder, tmp_path / "cls", **{"1_Pooling/config": {"pooling_mode": "cls"}}),
        copy_of(embedder, tmp_path / "long", modules=embedder.read_json_list("modules.json")[:2]),
        copy_of(embedder, tmp_path / "cut", config_sentence_transformers={"truncate_dim": 8}),
        copy_of(reranker, tmp_path / "raw", config={"sbert_ce_default_activation_function": "torch.nn.Identity"}),
    ]
    models = list(map(loaded, [embedder, reranker, *others]))
    assert len({model.fingerprint.digest for model in models}) == len(models)
    whole, score, _, _, cut, raw = (vectors_of(model, PROMPTS) for model in models)
    assert torch.equal(cut, whole[:, :8])
    torch.testing.assert_close(raw.sigmoid(), score)


@pytest.mark.parametrize(
    ("name", "changes", "positions"),
    [
        ("bert", {}, 300),
        ("xlm-roberta", {}, 298),
        ("bert", {"tokenizer_config": {"model_max_length": 1e30}}, 300),
        ("bert reranker", {"tokenizer_config": {"model_max_length": 64}}, 64),
        ("bert", {"tokenizer_config": {"model_max_length": 64}, "sentence_bert_config": {"max_seq_length": 99}}, 99),
    ],
)
def test_the_longest_input_is_the_checkpoints_own(checkpoint, tmp_path, name, changes, positions):
    assert read_config(copy_of(checkpoint(name), tmp_path / "copy", **changes)).architecture.positions == positions


def _module(kind, path=""):
    return {"type": kind if "." in kind else f"sentence_transformers.models.{kind}", "path": path}


@pytest.mark.parametrize(
    ("name", "file", "settings", "named"),
    [
        ("bert", "1_Pooling/config", {"pooling_mode": "max"}, "pooling mode is 'max'"),
        ("bert", "1_Pooling/config", {"pooling_mode_cls_token": True}, "only one of cls, mean and lasttoken"),
        ("bert", "1_Pooling/config", {"include_prompt": False}, "include_prompt"),
        ("bert", "config", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", "config", {"is_decoder": True}, "is_decoder"),
        ("bert", "config", {"hidden_act": "relu"}, "hidden_act"),
        ("bert", "config", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("bert", "config", {"model_type": "mpnet"}, "model_type is 'mpnet'"),
        ("bert", "config", {"architectures": ["BertForTokenClassification"]}, "architectures"),
        ("bert", "modules", [_module("Transformer"), _module("own.Pooling", "1_Pooling")], "own.Pooling"),
        ("bert", "modules", [_module("Transformer"), _module("Pooling", "../1_Pooling")], "a folder beside"),
        ("bert", "config_sentence_transformers", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("bert", "sentence_bert_config", {"max_seq_length": "all"}, "max_seq_length"),
        ("bert", "sentence_bert_config", {"modality_config": {"message": {}}}, "chat template"),
        ("bert with dense modules", "2_Dense/config", {"activation_function": "own.Tanh"}, "activation_function"),
        ("bert with dense modules", "2_Dense/config", {"use_residual": True}, "use_residual"),
        ("bert reranker", "config", {"id2label": {"0": "no", "1": "yes"}}, "one label"),
        ("qwen3 without a head", "1_Pooling/config", {"pooling_mode": "mean"}, "only lasttoken"),
        ("qwen3 without a head", "config", {"is_causal": False}, "is_causal"),
        ("qwen3 without a head", "modules", [], "modules.json"),
        ("qwen3 without a head", "config", {"architectures": ["Qwen3ForSequenceClassification"]}, "cannot rerank"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(checkpoint, tmp_path, name, file, settings, named):
    with pytest.raises(ModelError, match=named):
        read_config(copy_of(checkpoint(name), tmp_path / "copy", **{file: settings}))


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        REAL_EMBEDDER,
        REAL_RERANKER,
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_a_published_model_gives_the_vectors_of_sentence_transformers(name):
    model = loaded(files := ModelFiles.locate(name))
    peer, texts = peer_of(files), ["How big is Berlin?", "Berlin hat 3,7 Millionen Einwohner. " * 7, "柏林 <pad> 😀"]
    if model.architecture.task == "rerank":
        pairs = [peer.tokenizer(texts[0], text) for text in texts]
        got = vectors_of(model, [own.input_ids for own in pairs], [own.token_type_ids.index(1) for own in pairs])
        wanted = peer.predict([(texts[0], text) for text in texts], convert_to_tensor=True)[:, None]
    else:
        got, wanted = vectors_of(model, peer.tokenizer(texts).input_ids), peer.encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=1e-5)
    assert model.architecture.positions == peer.max_seq_length
