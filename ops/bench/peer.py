"""llama.cpp with the same weights, as the benchmarks call it."""

import importlib.util
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tenure.engine.models.files import ModelFiles
from tenure.ops import host
from tenure.ops.bench.workloads import Workload
from tenure.ops.settings import Settings

COUNTERPARTS = {None: "bfloat16", "int8": "Q8_0", "int4": "Q4_0"}  # of each --quantize
_EXPORTED = "SmolLM2", "granite-3.1-1b-a400m"
RANDOM = "random-hybrid"  # the folder of a model that `tenure bench hybrids` writes


class LlamaPeer(NamedTuple):
    process: Executor
    file: Path
    threads: int

    def seconds(self, workloads: Sequence[Workload]) -> float:
        return float(self.process.submit(_call, "seconds", self.file, self.threads, workloads).result())

    def logits(self, tokens: Sequence[int]) -> Any:
        return self.process.submit(_call, "logits", self.file, self.threads, tokens).result()


@contextmanager
def peer_of(settings: Settings) -> Iterator[LlamaPeer | None]:
    installed = all(map(importlib.util.find_spec, ("llama_cpp", "gguf")))
    if not installed or not any(name in settings.model for name in (*_EXPORTED, RANDOM)):
        needs = " or ".join(_EXPORTED) if installed else "the `bench` extra"
        print(f"Timing Tenure alone. The race with llama.cpp needs {needs}.", file=sys.stderr)
        yield None
        return
    from tenure.ops.bench.gguf_export import export

    settings.data_dir.mkdir(parents=True, exist_ok=True)
    whole, file = (settings.data_dir / f"{COUNTERPARTS[bits]}.gguf" for bits in (None, settings.quantize))
    if not whole.exists():
        export(ModelFiles.locate(settings.model, settings.revision), whole)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        if not file.exists():
            process.submit(_call, "quantise", whole, file, file.stem).result()
        yield LlamaPeer(process, file, settings.threads or host.usable_cores())


def _call(name: str, *arguments: object) -> Any:
    return getattr(importlib.import_module("tenure.ops.bench.llama_peer"), name)(*arguments)
