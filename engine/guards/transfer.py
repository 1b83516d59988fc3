"""G3, verified transfer: the receiver believes nothing that it cannot work out for itself."""

from collections.abc import Sequence

from tenure.engine.api import Holder
from tenure.engine.guards import GuardTripped
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.tables import PageRef
from tenure.engine.kv.transfer import Manifest, PageFrame, Seal, checksum


class TransferVerifier:
    """`expected` always comes from the receiver's own assignment, never from a frame."""

    def __init__(self, groups: Sequence[CacheGroup]) -> None:
        self._groups = groups

    def check_frame(self, expected: Manifest, accepted: Sequence[int], frame: PageFrame) -> None:
        """A group's pages arrive in order, so its `accepted` slots reveal a lost, repeated or swapped frame."""
        _check_manifest(expected, frame.manifest)
        if not 0 <= frame.group < len(self._groups):
            raise GuardTripped("G3", f"a frame is for cache group {frame.group}, which the model does not have")
        group = self._groups[frame.group]
        position = group.kept(expected.tokens).start + accepted[frame.group]
        slots = min(group.slots, expected.tokens - position)
        if slots <= 0 or (frame.position, frame.slots) != (position, slots):
            raise GuardTripped(
                "G3",
                f"{frame.slots} slots of {group.name} arrived for position {frame.position}, "
                f"after {position} of {expected.tokens} tokens",
            )
        if len(frame.payload) != slots * group.slot_bytes:
            raise GuardTripped("G3", f"{len(frame.payload)} bytes arrived for {slots} slots")
        if frame.checksum != checksum(frame.payload, frame.transfer, frame.group, frame.position):
            raise GuardTripped("G3", f"the page at position {frame.position} fails its checksum")

    def check_offloaded(self, expected: Manifest, group: int, frame: PageFrame) -> None:
        """A page that comes back from a tier must be the last of that group in the expected prefix."""
        if frame.group != group:
            raise GuardTripped("G3", f"a page of cache group {frame.group} came back for group {group}")
        before = [one.kept(expected.tokens)[-1] - one.kept(expected.tokens).start for one in self._groups]
        self.check_frame(expected, before, frame)

    def check_destination(self, pool: PagePool, holder: Holder, ref: PageRef) -> None:
        if not pool.holds(holder, ref):
            raise GuardTripped("G3", f"page {ref.page}, generation {ref.generation}, is no longer the receiver's")

    def check_complete(self, expected: Manifest, written: Sequence[int], seal: Seal) -> None:
        for group, slots in zip(self._groups, written, strict=True):
            if slots != (reserved := expected.tokens - group.kept(expected.tokens).start):
                raise GuardTripped(
                    "G3", f"the sender finished after {slots} of {reserved} reserved slots of {group.name}"
                )
        _check_manifest(expected, seal.manifest)
        if seal.checksum != Seal.of(seal.transfer, expected, seal.first).checksum:
            raise GuardTripped("G3", "the first token fails its checksum")


def _check_manifest(expected: Manifest, claimed: Manifest) -> None:
    if claimed != expected:
        fields = [name for name, a, b in zip(Manifest._fields, expected, claimed, strict=True) if a != b]
        raise GuardTripped("G3", f"a frame is not this request's: it differs in {', '.join(fields)}")
