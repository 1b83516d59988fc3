"""What this host is: its identity, user and processor, and the memory and cores that it may use. It also tunes it."""

import ctypes
import gc
import getpass
import hashlib
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MODEL_NUMBERS = {"cpu family": "family", "model": "model", "CPU implementer": "implementer", "CPU part": "part"}


def free_memory(root: Path = Path("/")) -> int:
    free = [int(psutil.virtual_memory().available)]
    for group in _control_groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        usage = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and usage and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            # The page cache, which holds the weights that were just read, counts as used but can be reclaimed.
            cache = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("inactive_file", "active_file"))
            free.append(max(0, int(limit[0]) - int(usage[0]) + cache))
    return min(free)


def usable_cores(root: Path = Path("/")) -> int:
    cores = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        cores.append(len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(cores)


def actor() -> str:
    """Returns the user who is running this command, as the audit log records it."""
    try:
        return f"cli:{getpass.getuser()}"
    except (KeyError, OSError):  # a container's user may have no name
        return f"cli:{os.getuid()}"


def identity(root: Path = Path("/")) -> dict[str, str | None]:
    """Digests that tell this host from others: one of its installation, and one of its running kernel.

    A host name would not do, because a container gets a new one each time. Either is None where it cannot be known.
    """
    ids = {"machine": _words(root / "etc/machine-id"), "kernel": _words(root / "proc/sys/kernel/random/boot_id")}
    return {
        name: hashlib.sha256(f"tenure {words[0]}".encode()).hexdigest()[:16] if words else None
        for name, words in ids.items()
    }


def processor(root: Path = Path("/")) -> str:
    """Its model's name and numbers. A virtual machine may give many models one name, and Linux on Arm gives none."""
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", _text(root / "proc/cpuinfo"), re.MULTILINE))
    name = " ".join(fields.get("model name", platform.machine()).split())
    numbers = [f"{label} {fields[field]}" for field, label in _MODEL_NUMBERS.items() if field in fields]
    return f"{name} ({', '.join(numbers)})" if numbers else name


def settle() -> None:
    """Tunes the interpreter for serving. Call it once the model has loaded."""
    # The event loop releases the GIL at every system call, and a busy thread may then hold it for this long.
    sys.setswitchinterval(0.0005)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a batch stays on the thread whose time its tenant is charged for
    keep_freed_memory()
    gc.freeze()  # otherwise each full collection would walk all of torch's objects, and stall every stream
    gc.set_threshold(50_000)  # more objects than a full step keeps alive, so steps alone never trigger a collection
    gc.enable()


def keep_freed_memory() -> None:
    """Stops glibc from returning each transfer buffer to the OS: faulting it in again costs far more than the copy."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError):  # the C library has no mallopt
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 16 << 20)
        mallopt(trim_threshold, 128 << 20)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, in cgroups v1 or v2, since any of them can set a limit."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / (controllers and controller) / group


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
