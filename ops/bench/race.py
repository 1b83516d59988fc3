"""The standard workloads over HTTP, in turns with llama.cpp if it is installed."""

import asyncio
import dataclasses
import functools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tenure.engine.models.files import ModelFiles
from tenure.engine.models.vetting import read_config, require_generating
from tenure.kernels.bounds import Unsupported
from tenure.kernels.choice import choose_kernels
from tenure.kernels.shapes import Precision
from tenure.ops import host
from tenure.ops.bench.figure import Figure, median_ratio
from tenure.ops.bench.harness import BenchServer, LoadClient, fresh_prompt, server
from tenure.ops.bench.peer import RANDOM, LlamaPeer, peer_of
from tenure.ops.bench.quality import Judge
from tenure.ops.bench.workloads import TOKEN_IDS, WORKLOADS, Conversations, Workload
from tenure.ops.loading import sizing
from tenure.ops.settings import BadSettings, Settings

_ROUNDS = 3
_MOST_DIFFERENCE = 5  # in percent, between the logits of two engines that round one model to bfloat16 in their own ways
_TARGETS: dict[tuple[str, Precision | None], dict[str, float]] = {  # for AVX-512
    ("SmolLM2", None): {"chat": 1.5, "editing": 2.5, "crowd": 2, "prefill": 2, "solo": 1.15, "long": 2.5},
    ("SmolLM2", "int8"): {"chat": 1.25, "editing": 2, "crowd": 3, "prefill": 3},
    ("SmolLM2", "int4"): {"chat": 1.15, "editing": 2, "crowd": 2.5, "prefill": 2.5},
    ("granite-3.1-1b-a400m", None): {"solo": 1.1, "crowd": 1.5, "prefill": 1.5},
    (RANDOM, None): {"solo": 1, "crowd": 1, "prefill": 1},
    (RANDOM, "int4"): {"solo": 1, "crowd": 1, "prefill": 1},
}


class Lap(NamedTuple):
    done: Sequence[Workload]  # one after another
    seconds: float

    @property
    def tokens(self) -> int:
        return sum(work.counted_tokens for work in self.done)


class Race:
    """A figure of a quantised row has the precision before its name."""

    def __init__(self, settings: Settings, enough_seconds: float = 60) -> None:
        """A workload gets no further round once it has taken `enough_seconds`."""
        self._enough_seconds = enough_seconds
        self._settings, self._threads = settings, settings.threads or host.usable_cores()
        files = ModelFiles.locate(settings.model, settings.revision)
        try:
            self._kernels = choose_kernels(settings.device, settings.kernels, self._threads, settings.instruction_set)
        except Unsupported as error:
            raise BadSettings(str(error)) from error
        self._config, self._files = read_config(files), files
        require_generating(files.name, self._config.architecture, "this benchmark")
        possible = [str(dtype).removeprefix("torch.") for dtype in self._kernels.dtypes]
        self._dtype: torch.dtype = getattr(torch, sizing.choose_dtype(settings.dtype, self._config, possible))

    def run(self, rows: Mapping[Precision | None, Sequence[str]]) -> Iterator[Figure]:
        for quantize, names in rows.items():
            settings = self._settings.model_copy(update={"quantize": quantize})
            with peer_of(settings) as peer:
                figures = self._row(settings, names, peer)
                yield from (own._replace(name=f"{quantize} {own.name}") if quantize else own for own in figures)

    def _row(self, settings: Settings, names: Sequence[str], peer: LlamaPeer | None) -> Iterator[Figure]:
        if "agreement" in names and peer:
            yield self._agreement(peer)
        if workloads := [name for name in names if name in WORKLOADS]:
            with server(settings, "--prefix-cache-seconds", "0") as target:
                _lap(target, Workload(streams=2, prompt=16, output=4))
                for name in workloads:
                    yield from self._workload(name, settings.quantize, target, peer)
        if "quality" in names:
            theirs = self._judge.divergence(lambda tokens: torch.from_numpy(peer.logits(tokens))) if peer else None
            ours = self._judge.divergence(self._judge.tenure(self._dtype, settings.quantize))
            yield Figure("quality", ours, "nats of KL", at_most=theirs if settings.quantize else None)
            if theirs is not None:
                yield Figure("quality, llama.cpp", theirs, "nats of KL")

    def _agreement(self, peer: LlamaPeer) -> Figure:
        """A race means nothing unless both engines run the same model."""
        tokens = list(TOKEN_IDS[::400])
        ours, theirs = self._judge.tenure(self._dtype, None)(tokens), torch.from_numpy(peer.logits(tokens))
        difference = 100 * float((ours - theirs).norm() / ours.norm())
        figure = Figure("logits, from llama.cpp's", difference, "% apart", at_most=_MOST_DIFFERENCE)
        if not figure.met:
            raise OSError(f"llama.cpp's logits are {figure.shown}% from Tenure's, so the two run different models.")
        return figure

    def _workload(
        self, name: str, quantize: Precision | None, target: BenchServer, peer: LlamaPeer | None
    ) -> Iterator[Figure]:
        ours, theirs, start = list[float](), list[float](), time.perf_counter()
        while len(ours) < _ROUNDS and time.perf_counter() - start < self._enough_seconds:
            lap = _lap(target, WORKLOADS[name], speculate=name != "solo")  # random tokens say nothing about drafts
            ours.append(lap.tokens / lap.seconds)
            theirs += [lap.tokens / peer.seconds(lap.done)] if peer else []
        yield Figure(name, statistics.median(ours), "tokens/s")
        if peer:
            yield Figure(f"{name}, llama.cpp", statistics.median(theirs), "tokens/s")
            yield Figure(f"{name}, ratio", median_ratio(ours, theirs), "x", at_least=self._target(name, quantize))
        if self._kernels.build.startswith("native"):
            share = self._least_seconds(lap.done, quantize) * statistics.median(ours) / lap.tokens
            yield Figure(f"{name}, share of the limit", 100 * share, "%")

    def _target(self, name: str, quantize: Precision | None) -> float | None:
        """Without AVX-512, the target is to be ahead."""
        for (model, precision), targets in _TARGETS.items():
            if model in self._settings.model and precision == quantize and name in targets:
                return targets[name] if "avx512" in self._kernels.build else 1
        return None

    def _least_seconds(self, done: Sequence[Workload], quantize: Precision | None) -> float:
        """If each step took only what its products or its reading of the weights must, and gave a stream one token."""
        from tenure.ops.bench.limits import HardwareLimits  # it needs the native kernels

        shape = dataclasses.replace(self._config.architecture, quantize=quantize)
        limits = HardwareLimits(self._threads, self._settings.instruction_set)
        size, rate = int(shape.step_bytes(self._dtype.itemsize)), limits.products_a_second(self._dtype, quantize)
        reading, layers = size / limits.bytes_a_second(size), shape.active_weights / rate
        token = layers + shape.vocabulary * shape.width / rate
        return sum(
            max(reading, streams * prompt * layers) + (output - 1) * max(reading, streams * token)
            for streams, prompt, output in done
        )

    @functools.cached_property
    def _judge(self) -> Judge:
        return Judge(self._files, self._kernels)


def speculation(settings: Settings) -> Iterator[Figure]:
    """Each workload with drafts and without, in turns on one server."""
    with server(settings, "--prefix-cache-seconds", "0") as target:
        for name in ("chat", "editing", "crowd"):
            rounds = [[_lap(target, WORKLOADS[name], speculate=on) for on in (True, False)] for _ in range(_ROUNDS)]
            gain = statistics.median(without.seconds / drafting.seconds for drafting, without in rounds)
            yield Figure(f"{name}, with drafts to without", gain, "x", at_least=0.97)


def _lap(target: BenchServer, work: Workload | Conversations, **options: bool) -> Lap:
    async def scenario(client: LoadClient) -> Lap:
        client.options |= options
        return await (random_lap(work, client) if isinstance(work, Workload) else _conversations_lap(work, client))

    return target.drive(scenario)


async def random_lap(work: Workload, client: LoadClient) -> Lap:
    prompts = [fresh_prompt(work.prompt) for _ in range(work.streams)]
    start = time.perf_counter()
    await asyncio.gather(*(client.complete(prompt, work.output) for prompt in prompts))
    return Lap([work], time.perf_counter() - start)


async def _conversations_lap(work: Conversations, client: LoadClient) -> Lap:
    start, done = time.perf_counter(), []
    for seed, prompt in enumerate(work.prompts):
        usage = await client.chat(prompt, temperature=work.temperature, max_tokens=work.most_tokens, seed=seed)
        done.append(Workload(1, usage["prompt_tokens"], usage["completion_tokens"]))
    return Lap(done, time.perf_counter() - start)
