"""The memory behind a pool, as the engine sees it. This needs no torch, so the engine's core can import it."""

from typing import Protocol, SupportsBytes


class DevicePayload(SupportsBytes, Protocol):
    """A page's bytes that stay on the GPU, when both pools are on the same one."""

    def __len__(self) -> int: ...

    def crc32c(self) -> int: ...


Payload = bytes | DevicePayload


class Memory(Protocol):
    pages: int

    def gather(self, page: int, slots: int) -> Payload: ...

    def scatter(self, page: int, slots: int, payload: Payload) -> None: ...

    def zero(self, page: int) -> None: ...

    def is_zero(self, page: int) -> bool:
        """Reads the page back."""

    def finish(self) -> None:
        """Synchronises: returns once the device has finished all the work that was queued on it."""
