"""How the ranks of one model exchange their results (tensor parallelism).

Only the outputs of a product are ever split. Each rank computes some columns in full, just as a lone rank would, and
the columns are then gathered. Nothing that one rank has rounded is added to another's, so the number of ranks changes
no bit (G8). That is why there is no all-reduce here.
"""

import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

_PATIENCE = timedelta(minutes=15)  # for a rank that is slow to load. A serving group is watched far more closely.


class ExchangeFailed(ConnectionError):
    """Another rank has ended, or is out of step."""


@dataclass(eq=False)
class Ranks:
    """One rank's place among the others."""

    number: int = 0
    count: int = 1
    backend: Any = None  # a process group of torch.distributed
    device: torch.device | None = None
    exchanges: int = 0  # so far

    @classmethod
    def join(cls, number: int, count: int, meeting: Path, device: torch.device) -> "Ranks":
        """Returns once all have joined. They meet through the file `meeting`, and listen only on loopback."""
        store = distributed.FileStore(str(meeting), count)  # type: ignore[attr-defined]
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            card = torch.device("cuda", number)
            distributed.init_process_group(
                "nccl", store=store, rank=number, world_size=count, timeout=_PATIENCE, device_id=card
            )
            return cls(number, count, distributed.group.WORLD, card)
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout, options._threads = [gloo.create_device("127.0.0.1")], _PATIENCE, 1
        return cls(number, count, gloo(store, number, count, options), device)

    def part(self, width: int, number: int | None = None) -> range:
        """The columns that this rank computes, or that rank `number` does."""
        number = self.number if number is None else number
        return range(width * number // self.count, width * (number + 1) // self.count)

    def gather(self, part: Tensor, whole: Tensor) -> None:
        """Fills `whole` with every rank's columns."""
        width = whole.shape[-1]
        if width % self.count == 0:
            whole.unflatten(-1, (self.count, -1)).copy_(self._stacked(part).movedim(0, -2))
            return
        for number, padded in enumerate(self._stacked(pad(part, (0, width // self.count + 1 - part.shape[-1])))):
            columns = self.part(width, number)
            whole[..., columns.start : columns.stop] = padded[..., : len(columns)]

    def gathered(self, part: Tensor, width: int) -> Tensor:
        """The same for a vector in the host's memory."""
        whole = part.new_empty(width, device=self.device)
        self.gather(part.to(self.device), whole)
        return whole.cpu()

    def total(self, integers: Tensor) -> Tensor:
        """The sum over all ranks. It is only for integers, whose sum is the same in any order."""
        return integers if self.count == 1 else self._stacked(integers.to(self.device)).sum(0).cpu()

    def copy_from_first(self, values: Tensor) -> None:
        values.copy_(self._stacked(values)[0])

    def _stacked(self, values: Tensor) -> Tensor:
        received = values.new_empty(self.count, *values.shape)
        try:
            self.backend._allgather_base(received.view(-1), values.contiguous().view(-1)).wait()
        except RuntimeError as error:
            raise ExchangeFailed(str(error)) from error
        self.exchanges += 1
        return received


ALONE = Ranks()
