"""Shares the stretches of a replay among this machine's cores."""

import gc
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor

from tenure.engine.audit.questions import Replayed, Stretch, replay_stretch
from tenure.ops.host import usable_cores

Results = Iterator[tuple[Stretch, Replayed | None]]


def over_cores(stretches: Iterable[Stretch]) -> Results:
    cores = usable_cores()
    with process_pool(cores) as pool:
        yield from in_order(stretches, lambda stretch: pool.submit(replay_stretch, stretch), cores)


def in_order(stretches: Iterable[Stretch], start: Callable[[Stretch], Future[Replayed | None]], cores: int) -> Results:
    """Starts only a few stretches ahead of the one that is awaited, so memory does not grow with the log."""
    running = deque[tuple[Stretch, Future[Replayed | None]]]()
    for stretch in stretches:
        running.append((stretch, start(stretch)))
        if len(running) > 2 * cores:
            first, result = running.popleft()
            yield first, result.result()
    for stretch, result in running:
        yield stretch, result.result()


def prepare_process(niceness: int = 10) -> None:
    """By default, a server on this machine comes first."""
    os.nice(niceness)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.set_threshold(100_000)  # replay makes objects by the million, and hardly any cycles


def process_pool(size: int, prepare: Callable[[], None] = prepare_process) -> ProcessPoolExecutor:
    """The processes are spawned, because a fork would copy this one's threads' locks and its database connections."""
    return ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), prepare)


def _exit_with_parent() -> None:
    """A pool's process would otherwise wait for work for ever, if its parent were killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
