"""Forensics on long logs: replay, the archive, the quick questions, and what an idle server writes."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, cast

import psutil
import uvloop

from tenure.gateway.watchdog.auditor import Auditor
from tenure.gateway.watchdog.canaries import IDLE_INTERVALS, INTERVAL_SECONDS, Canaries
from tenure.ops.bench import long_log
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.harness import COMMAND, environment
from tenure.ops.settings import Settings

_SAMPLE_EVENTS = 1_000_000
_REPLAYS = {"rebuild": ("affected", "--rebuild"), "verify": ("verify",)}
_SIZES = """SELECT (SELECT count(*) FROM page_events) AS events, (SELECT count(*) FROM audit_pages) AS records,
                   (SELECT max(request_id) FROM responses) AS request"""


class _Run(NamedTuple):
    seconds: float  # of the whole command, as a user waits for it
    megabytes: float  # the most that it and its child processes held at once
    answer: dict[str, Any]


def forensics(settings: Settings) -> Iterator[Figure]:
    idle, sample, long, longest = (
        settings.model_copy(update={"data_dir": settings.data_dir / name}) for name in ("idle", "1M", "10M", "100M")
    )
    yield Figure("an idle server", uvloop.run(_idle_day(idle)) / 1e6, "MB a day", at_most=1)

    uvloop.run(long_log.write_sample(sample, _SAMPLE_EVENTS))
    [log] = _run(sample, "audit", "sql", _SIZES, "--timeout", "600").answer["rows"]
    yield Figure("page events in the sample", log["events"], "")
    yield Figure("page events to a record", log["events"] / log["records"], "")
    yield Figure("database", _size(sample, "tenure.db") / log["events"], "bytes a page event", at_most=100)

    long_log.repeat(sample, long, 10)
    first = _run(long, "audit", "affected")
    yield Figure("10M, first replay, which has no waypoints", first.seconds, "s")
    yield Figure("10M, clean", 100 * first.answer["verdicts"]["clean"] / first.answer["responses_checked"], "%", 100)
    yield from _replays(long, "10M")
    yield from _questions(long, "10M", f"{log['request']}05")
    yield Figure("10M, archiving", _run(long, "audit", "archive", "--before", "0s").seconds, "s")
    yield from _replays(long, "10M archived")
    yield from _questions(long, "10M archived", f"{log['request']}05")
    shutil.rmtree(long.data_dir)

    long_log.repeat(sample, longest, 100)
    _run(longest, "audit", "affected")  # a server would have replayed the log as it grew
    yield from _questions(longest, "100M", f"{log['request']}50")

    _run(sample, "audit", "archive", "--before", "0s")  # only the sample's times are real, and they affect its size
    yield Figure("archive", _size(sample, "archive/*") / log["events"], "bytes a page event", at_most=8)
    yield Figure("database, once archived", _size(sample, "tenure.db") / log["events"], "bytes a page event")


def _replays(log: Settings, name: str) -> Iterator[Figure]:
    for replay, words in _REPLAYS.items():
        ours = _run(log, "audit", *words)
        yield Figure(f"{name}, {replay}", ours.seconds, "s", at_most=60)
        yield Figure(f"{name}, {replay}, peak memory", ours.megabytes, "MB")


def _questions(log: Settings, name: str, request_id: str) -> Iterator[Figure]:
    since = _run(log, "audit", "affected").answer["evidence"]["covers"]["from"]
    for question, words in {"affected": [], "affected --since": [since], "request": [request_id]}.items():
        median = sorted(_run(log, "audit", *question.split(), *words) for _ in range(5))[2]
        yield Figure(f"{name}, {question}", median.seconds, "s", at_most=1)
        yield Figure(f"{name}, {question}, peak memory", median.megabytes, "MB")


def _run(log: Settings, *words: str) -> _Run:
    start, peak, line = time.perf_counter(), 0, [*COMMAND, *words, "--data-dir", str(log.data_dir), "--json"]
    with psutil.Popen(line, stdout=subprocess.PIPE, env=environment()) as child:
        while True:
            try:
                printed = child.communicate(timeout=0.1)[0]
                break
            except subprocess.TimeoutExpired:
                with suppress(psutil.Error):  # a process has just ended
                    peak = max(peak, sum(each.memory_info().rss for each in (child, *child.children())))
    if child.returncode:
        raise OSError(f"tenure {' '.join(words)} failed: {printed[:2000]}")
    return _Run(time.perf_counter() - start, peak / 1e6, json.loads(printed))


def _size(log: Settings, pattern: str) -> int:
    return sum(file.stat().st_size for file in log.data_dir.glob(pattern))


async def _idle_day(settings: Settings) -> int:
    """The bytes that a day's canaries add. They are run back to back, each round with a checkpoint of its own."""
    sizes = []
    async with long_log.weightless_service(settings) as service:
        canaries, auditor = Canaries(service, service.models.find()), cast(Auditor, service.audit.auditor)
        for _ in range(2):  # the first day fills the tables' first pages
            for _ in range(24 * 3600 // (INTERVAL_SECONDS * IDLE_INTERVALS)):
                await canaries.round()
                await service.audit.log.settled()
                auditor.judge()
                auditor.sign()
            sizes.append(service.audit.inquiry.database.size() + _size(settings, "checkpoints/*.jsonl"))
    return sizes[1] - sizes[0]
