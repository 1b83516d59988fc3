"""Small random embedding models and rerankers, laid out as published ones are."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from tenure.engine.models.files import ModelFiles
from tenure.kernels.interface import Span
from tests.support.models import with_tokenizer

REAL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "lasttoken": "lasttoken"}


def write_random(folder, family="bert", head="AutoModel", **config):
    """`head` names one of transformers' automatic classes. No parameter keeps its initial zero or one."""
    import transformers

    sizes = {"vocab_size": 211, "hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 6}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 101, "max_position_embeddings": 300}
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(transformers.AutoConfig.for_model(family, **sizes | config))
    for name, weight in model.state_dict().items():
        weight.uniform_(0.5, 1.5) if "norm.weight" in name.lower() else weight.normal_(0, 0.15)
    model.save_pretrained(folder)
    return ModelFiles(str(folder), folder)


def with_modules(files, mode="mean", *, normalised=True, dense=(), longest=None):
    """Adds the files of sentence-transformers 2. `dense` has the settings of each Dense module."""
    width, flags = files.read_json("config.json")["hidden_size"], {f"pooling_mode_{_FLAGS[mode]}": True}
    configs = [("Pooling", {"word_embedding_dimension": width, "pooling_mode_max_tokens": False} | flags)]
    configs += [("Dense", own) for own in dense] + [("Normalize", None)] * normalised
    modules = [("", "Transformer")]
    for number, (kind, config) in enumerate(configs, 1):
        modules.append((f"{number}_{kind}", kind))
        if config:
            write_json(files, f"{number}_{kind}/config.json", config)
        if kind == "Dense":
            tensors = {"linear.weight": torch.randn(config["out_features"], config["in_features"]) / 8}
            tensors |= {"linear.bias": torch.randn(config["out_features"])} if config.get("bias", True) else {}
            save_file(tensors, files.folder / f"{number}_Dense/model.safetensors")
    listed = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(modules)
    ]
    write_json(files, "modules.json", listed)
    write_json(files, "sentence_bert_config.json", {"max_seq_length": longest, "do_lower_case": False})
    return files


def write_json(files, name, content):
    (files.folder / name).parent.mkdir(exist_ok=True)
    (files.folder / name).write_text(json.dumps(content))


def vectors_of(model, prompts, second_texts=None, page_size=16, ranks=1):
    """In one step, over scattered pages that hold NaN. A state starts as zeros."""
    pools, tables = [], [[] for _ in prompts]
    for group, layout in zip(model.architecture.cache_groups(1, page_size), model.layouts, strict=True):
        counts = [len(group.pages(0, len(tokens))) for tokens in prompts]
        pool = model.kernels.memory(sum(counts), group.slots, layout.of_one(ranks)).kv
        pools.append(pool.fill_(0 if group.is_state else torch.nan))
        free = random.Random(0).sample(range(sum(counts)), sum(counts))
        for own, count in zip(tables, counts, strict=True):
            own.append([free.pop() for _ in range(count)])
    each = zip(prompts, tables, second_texts or [None] * len(prompts), strict=True)
    spans = [Span(tokens, 0, own, 1, second_text=second) for tokens, own, second in each]
    return model.program.run(spans, pools).cpu().clone()


@pytest.fixture(scope="session")
def word_pieces():
    """The files of a real model, for BERT's tokenizer. Its weights are not fetched."""
    return ModelFiles.locate(REAL_EMBEDDER)


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory, word_pieces):
    """The folder of a BERT with the real tokenizer. It takes 128 tokens, and gives normalised means of 72 numbers."""
    files = with_modules(write_random(tmp_path_factory.mktemp("embedder"), vocab_size=30522), longest=128)
    return with_tokenizer(files.folder, word_pieces)


@pytest.fixture(scope="session")
def tiny_reranker(tmp_path_factory, word_pieces):
    """The same for a cross-encoder, which takes 300 tokens, and whose scores pass through a sigmoid."""
    folder = tmp_path_factory.mktemp("reranker")
    write_random(folder, head="AutoModelForSequenceClassification", vocab_size=30522, num_labels=1)
    return with_tokenizer(folder, word_pieces)


@pytest.fixture(scope="session")
def tiny_decoder_embedder(tmp_path_factory, real_checkpoint):
    """The same for a Qwen3 without a head, which pools its last token. It has SmolLM2's tokenizer."""
    folder = tmp_path_factory.mktemp("decoder-embedder")
    options = {"vocab_size": 49152, "num_key_value_heads": 2, "head_dim": 22, "max_position_embeddings": 1024}
    with_modules(write_random(folder, "qwen3", **options), "lasttoken")
    return with_tokenizer(folder, real_checkpoint)
