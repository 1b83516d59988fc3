"""Two hosts on one machine: network namespaces, joined to each other and to nothing else."""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.processes import TENURE
from tests.support.system import require

ADDRESSES = "10.77.0.1", "10.77.0.2"


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextmanager
def inside(namespace):
    """This thread's new sockets, threads and processes are on that host."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", namespace).open() as there:
        assert libc.setns(there.fileno(), 0) == 0
        try:
            with patch("tests.support.processes.DEFAULT_PROGRAM", [TENURE]):  # a fork would be on its template's host
                yield
        finally:
            libc.setns(home.fileno(), 0)


@pytest.fixture
def hosts():
    """The namespaces' names. Whatever is still running in them at the end was started by the test, and is killed."""
    require(shutil.which("ip") and os.geteuid() == 0, "iproute2 and root, to make network namespaces")
    names = [f"tenure-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(_remove, name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        yield names


def _remove(name):
    if left := subprocess.check_output(["ip", "netns", "pids", name], text=True).split():
        subprocess.run(["kill", "-9", *(pid for pid in left if int(pid) != os.getpid())], stderr=subprocess.DEVNULL)
    ip("netns", "delete", name)
