"""What it costs to keep the same bits on any number of ranks: Tenure's gathers, against a plain all-reduce.

Only the exchanges of one layer of Llama-3.1-8B are timed, between processes of this host, over Gloo.
"""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import torch

from tenure.engine.models.parts.feed_forward import Dense
from tenure.kernels.ranks import Ranks
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.random_models import SHAPES
from tenure.ops.settings import Settings

_SHAPE = SHAPES["Llama-3.1-8B"]
_ROUNDS = 15
_REPEATS = {1: 20, 256: 2}  # in each round, by the rows of the step


def ranks(settings: Settings) -> Iterator[Figure]:
    for count in (2, 4, 8):
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, spawn) as processes:
            figures, *_ = processes.map(partial(_on_one_rank, count, Path(folder) / "meeting"), range(count))
        yield from figures


def _on_one_rank(count: int, meeting: Path, number: int) -> list[Figure]:
    torch.set_num_threads(1)
    group, figures = Ranks.join(number, count, meeting, torch.device("cpu")), list[Figure]()
    for rows, repeats in _REPEATS.items():
        ways = _gathers(group, rows), _all_reduces(group, rows)
        rounds = [[_cost(group, way, repeats) for way in ways] for _ in range(_ROUNDS)]
        name = f"{count} ranks, {rows} rows"
        for index, (what, unit) in enumerate([("time", "ms"), ("bytes", "kB")]):
            own, plain = (statistics.median(costs[way][index] for costs in rounds) for way in (0, 1))
            figures += Figure(f"{name}: {what}", own, unit), Figure(f"{name}: {what}, to all-reduce", own / plain, "x")
    return figures


def _gathers(group: Ranks, rows: int) -> Callable[[], None]:
    """Attention and the feed-forward block each gather the input of their last product, and then its output."""
    hidden = torch.zeros(rows, _SHAPE.width)
    wholes = hidden.bfloat16(), hidden, torch.zeros(rows, _SHAPE.each(Dense)[0].inner, dtype=torch.bfloat16), hidden
    parts = [whole[:, : whole.shape[1] // group.count].clone() for whole in wholes]

    def exchange() -> None:
        for part, whole in zip(parts, wholes, strict=True):
            group.gather(part, whole)

    return exchange


def _all_reduces(group: Ranks, rows: int) -> Callable[[], None]:
    """Other servers split the depth of those two products, and add the ranks' results in bfloat16."""
    hidden = torch.zeros(rows, _SHAPE.width, dtype=torch.bfloat16)

    def exchange() -> None:
        for _ in range(2):
            group.backend.allreduce([hidden]).wait()

    return exchange


def _cost(group: Ranks, exchange: Callable[[], None], repeats: int) -> tuple[float, float]:
    """Milliseconds, and the kilobytes that each rank sent, as the system's network counters saw them."""
    sent = _sent_bytes()
    group.backend.barrier().wait()
    start = time.perf_counter()
    for _ in range(repeats):
        exchange()
    group.backend.barrier().wait()
    seconds = time.perf_counter() - start
    return 1000 * seconds / repeats, (_sent_bytes() - sent) / 1000 / repeats / group.count


def _sent_bytes() -> int:
    return sum(interface.bytes_sent for interface in psutil.net_io_counters(pernic=True).values())
