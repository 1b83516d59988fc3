"""What the benchmarks share."""

import sys
from typing import NamedTuple

from tenure.ops.settings import Settings

COMMAND = (sys.executable, "-m", "tenure.ops")


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None


def storage_flags(settings: Settings) -> list[str]:
    return ["--data-dir", str(settings.data_dir)]
