"""G3, verified transfer: the receiver believes nothing that it cannot work out for itself."""

from tenure.engine.api import Holder
from tenure.engine.guards import GuardTripped
from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.tables import PageRef
from tenure.engine.kv.transfer import Manifest, PageFrame, Seal, checksum


class TransferVerifier:
    """`expected` always comes from the receiver's own assignment, never from a frame."""

    def __init__(self, page_size: int, token_bytes: int) -> None:
        self._page_size = page_size
        self._token_bytes = token_bytes

    def check_frame(self, expected: Manifest, accepted: int, frame: PageFrame) -> None:
        """Pages arrive in order, so the count of `accepted` tokens reveals a lost, repeated or swapped frame."""
        _check_manifest(expected, frame.manifest)
        slots = min(self._page_size, expected.tokens - accepted)
        if slots <= 0 or (frame.position, frame.slots) != (accepted, slots):
            raise GuardTripped(
                "G3",
                f"{frame.slots} slots arrived for position {frame.position}, "
                f"after {accepted} of {expected.tokens} tokens",
            )
        if len(frame.payload) != slots * self._token_bytes:
            raise GuardTripped("G3", f"{len(frame.payload)} bytes arrived for {slots} slots")
        if frame.checksum != checksum(frame.payload, frame.transfer, frame.position):
            raise GuardTripped("G3", f"the page at position {frame.position} fails its checksum")

    def check_destination(self, pool: PagePool, holder: Holder, ref: PageRef) -> None:
        if not pool.holds(holder, ref):
            raise GuardTripped("G3", f"page {ref.page}, generation {ref.generation}, is no longer the receiver's")

    def check_complete(self, expected: Manifest, written: int, seal: Seal) -> None:
        if written != expected.tokens:
            raise GuardTripped("G3", f"the sender finished after {written} of {expected.tokens} reserved tokens")
        _check_manifest(expected, seal.manifest)
        if seal.checksum != Seal.of(seal.transfer, expected, seal.first).checksum:
            raise GuardTripped("G3", "the first token fails its checksum")


def _check_manifest(expected: Manifest, claimed: Manifest) -> None:
    if claimed != expected:
        fields = [name for name, a, b in zip(Manifest._fields, expected, claimed, strict=True) if a != b]
        raise GuardTripped("G3", f"a frame is not this request's: it differs in {', '.join(fields)}")
