"""Texts of mixed lengths through the server, against sentence-transformers and ONNX Runtime on the same cores."""

import asyncio
import base64
import importlib.util
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tenure.engine.models.files import ModelFiles
from tenure.ops import host
from tenure.ops.bench.figure import Figure, median_ratio
from tenure.ops.bench.harness import BenchServer, LoadClient, server
from tenure.ops.bench.workloads import LETTER
from tenure.ops.settings import Settings

Vectors = NDArray[np.float32]
Embedder = Callable[[Sequence[str]], Vectors]

_MODEL, _EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_TEXTS, _ROUNDS = 1024, 3
_REQUEST_TEXTS, _IN_FLIGHT = 64, 4
_PEER_BATCH = 32  # the default of sentence-transformers
_MOST_WORDS = 200  # so that no text is cut


def embeddings(settings: Settings) -> Iterator[Figure]:
    """Each peer gets all texts at once, so that it can sort them by length and pads little."""
    settings = settings.model_copy(update={"model": _MODEL, "revision": None})
    files, threads = ModelFiles.locate(_MODEL), settings.threads or host.usable_cores()
    peers: dict[str, Embedder] = {}
    for name, module, load in (
        ("sentence-transformers", "sentence_transformers", _sentence_transformers),
        ("ONNX Runtime", "onnxruntime", _onnx_runtime),
    ):
        if importlib.util.find_spec(module):
            peers[name] = load(files, threads)
        else:
            print(f"The race with {name} needs the `bench` extra.", file=sys.stderr)

    with server(settings) as running:
        runners = {"Tenure": lambda texts: _through(running, texts)} | peers
        rates, vectors = {name: list[float]() for name in runners}, {}
        for embed in runners.values():
            embed(_texts(_REQUEST_TEXTS, seed=-1))
        for seed in range(_ROUNDS):
            texts = _texts(_TEXTS, seed)
            for name, embed in runners.items():
                time.sleep(1)  # the last runner's threads stop spinning, and replay catches up
                start = time.perf_counter()
                vectors[name] = embed(texts)
                rates[name].append(len(texts) / (time.perf_counter() - start))

    yield Figure("embeddings", statistics.median(rates["Tenure"]), "texts/s")
    for name in peers:
        target = 1.5 if name == "sentence-transformers" else None
        yield Figure(f"embeddings, {name}", statistics.median(rates[name]), "texts/s")
        yield Figure(f"embeddings, ratio to {name}", median_ratio(rates["Tenure"], rates[name]), "x", at_least=target)
        yield Figure(f"largest difference from {name}", float(abs(vectors["Tenure"] - vectors[name]).max()), "")


def _texts(count: int, seed: int) -> list[str]:
    """From queries of a few words to whole passages. Half have fewer than 45 words."""
    chance, words = random.Random(seed), re.findall(r"\w+", LETTER)
    lengths = (min(_MOST_WORDS, 3 + int(chance.lognormvariate(3.7, 0.9))) for _ in range(count))
    return [" ".join(chance.choices(words, k=length)) for length in lengths]


def _through(running: BenchServer, texts: Sequence[str]) -> Vectors:
    async def send(client: LoadClient) -> list[list[str]]:
        turns = asyncio.Semaphore(_IN_FLIGHT)

        async def one(start: int) -> list[str]:
            async with turns:
                return await client.embed(_MODEL, texts[start : start + _REQUEST_TEXTS])

        return await asyncio.gather(*map(one, range(0, len(texts), _REQUEST_TEXTS)))

    return np.stack([np.frombuffer(base64.b64decode(one), "<f4") for reply in running.drive(send) for one in reply])


def _sentence_transformers(files: ModelFiles, threads: int) -> Embedder:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    files.weight_files()  # downloads them
    model = SentenceTransformer(str(files.folder), device="cpu")
    return lambda texts: np.asarray(model.encode(list(texts), batch_size=_PEER_BATCH, show_progress_bar=False))


def _onnx_runtime(files: ModelFiles, threads: int) -> Embedder:
    """It is batched, pooled and normalised as sentence-transformers does it."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(_EXPORTED, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(str(files.file("tokenizer.json")))
    tokenizer.no_truncation()
    tokenizer.enable_padding()

    def embed_batch(texts: list[str]) -> Vectors:
        encoded = tokenizer.encode_batch(texts)
        ids, mask = np.array([one.ids for one in encoded]), np.array([one.attention_mask for one in encoded])
        [rows] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
        sums = (mask[:, None].astype(np.float32) @ rows)[:, 0]
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))

    def embed(texts: Sequence[str]) -> Vectors:
        order = np.argsort([-len(text) for text in texts])
        batches = np.split(order, range(_PEER_BATCH, len(texts), _PEER_BATCH))
        return np.concatenate([embed_batch([texts[i] for i in batch]) for batch in batches])[np.argsort(order)]

    return embed
