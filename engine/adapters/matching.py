"""Matches a config's patterns against the names of modules.

A regular expression from a tenant's file can take years, and `re` keeps Python's lock meanwhile. So one that could go
back on its steps is matched in a process of its own, which can be ended.
"""

import re
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from tenure.engine.adapters.peft_config import PeftConfig
from tenure.engine.adapters.stored import AdapterError

_MOST_SECONDS = 30
_BRANCHES = re.compile(r"[*+?{|]")


class ModuleSettings(msgspec.Struct, frozen=True):
    is_targeted: bool
    rank: int
    scale: float


def settings_of(config: PeftConfig, modules: Sequence[str]) -> list[ModuleSettings]:
    """`modules` has the names that they had in training."""
    if not _BRANCHES.search("".join(config.patterns)):
        return _matched(config, modules)
    command, question = [sys.executable, "-P", "-m", __name__], msgspec.msgpack.encode((config, modules))
    try:
        child = subprocess.run(command, input=question, capture_output=True, timeout=_MOST_SECONDS, check=False)
    except subprocess.TimeoutExpired as error:
        raise AdapterError(f"The patterns in the adapter's config take over {_MOST_SECONDS} s to match.") from error
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise AdapterError(f"The patterns in the adapter's config cannot be matched ({cause}).")
    return msgspec.msgpack.decode(child.stdout, type=list[ModuleSettings])


def _matched(config: PeftConfig, modules: Sequence[str]) -> list[ModuleSettings]:
    return [ModuleSettings(config.targets(name), config.rank_of(name), config.scale_of(name)) for name in modules]


if __name__ == "__main__":
    asked = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[PeftConfig, list[str]])
    sys.stdout.buffer.write(msgspec.msgpack.encode(_matched(*asked)))
