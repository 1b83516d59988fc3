"""A follower's process, and the leader's hold on it.

They talk over a pair of sockets that has no address, so nothing else can reach it. A follower ends when that closes.
"""

import logging
import os
import signal
import subprocess
import sys
import traceback
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Literal, NamedTuple

import torch

from tenure.engine.models.files import ModelError
from tenure.engine.ranks.group import Command
from tenure.kernels.bounds import Unsupported
from tenure.kernels.choice import choose_kernels
from tenure.ops import host
from tenure.ops.loading.device import Device
from tenure.ops.loading.ranks.model_rank import ModelRank

_LAST_WORDS_BYTES = 4096  # a pipe takes this much without waiting for its reader


class Place(NamedTuple):
    """The first thing that a follower is sent."""

    number: int
    ranks: int
    seed: int
    device: Literal["cpu", "cuda"]
    kernels: Literal["auto", "native", "reference", "triton"]
    instruction_set: str | None
    threads: int
    page_size: int


class FollowerProcess:
    def __init__(self, place: Place) -> None:
        self._connection, theirs = Pipe()
        self._last_words, their_words = Pipe(duplex=False)
        with theirs, their_words:
            descriptors = theirs.fileno(), their_words.fileno()
            command = [sys.executable, "-P", "-m", __name__, *map(str, descriptors), f"rank-{place.number}"]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
        self._ending: str | None = None
        self.kill = weakref.finalize(self, _kill, self.process)
        self._connection.send(place)

    def send(self, command: Command) -> None:
        self._connection.send(command)

    def receive(self) -> Any:
        return self._connection.recv()

    def ending(self) -> str | None:
        """The pipe closes with the process's sockets, so this knows of a death as soon as an exchange fails by it."""
        if self._ending is None and self._last_words.poll():
            try:
                self._ending = self._last_words.recv_bytes().decode(errors="ignore")
            except EOFError:
                self._ending = f"(process {self.process.pid}) died"
        return self._ending


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # a driver can hold a process for a while
        process.wait(1)


def _follow(leader: Connection) -> None:
    place: Place = leader.recv()
    if place.device == "cuda":
        torch.cuda.set_device(place.number)
    device = Device(choose_kernels(place.device, place.kernels, place.threads, place.instruction_set), place.page_size)
    rank = ModelRank(place.number, place.ranks, place.seed, device)
    host.settle()
    while True:
        method, arguments, wants_answer = leader.recv()
        answer = getattr(rank, method)(*arguments)
        if wants_answer:
            leader.send(answer)


def main() -> None:
    # A terminal or systemd signals all of a service's processes, and the leader needs these until it has drained.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    leader, last_words, ending = Connection(int(sys.argv[1])), Connection(int(sys.argv[2]), readable=False), ""
    try:
        _follow(leader)
    except (ConnectionError, EOFError):
        pass
    except (ModelError, Unsupported, torch.OutOfMemoryError) as error:
        ending = f"reports: {error}"
    except Exception as error:  # its message may quote tokens (A5)
        ending = f"raised {type(error).__name__}"
        logging.getLogger(__name__).error("A rank %s:\n%s", ending, "".join(traceback.format_tb(error.__traceback__)))
    with suppress(ConnectionError):
        last_words.send_bytes(ending.encode()[:_LAST_WORDS_BYTES])
    os._exit(1)  # an orderly exit would wait for the other ranks


if __name__ == "__main__":
    main()
