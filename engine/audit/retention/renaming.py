"""Takes a tenant's name out of the archive. Only the files of page events hold names, and no chain covers those."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING

from sqlalchemy import false, or_, select

from tenure.engine.audit.archive import formats
from tenure.engine.audit.archive.catalog import File, Segment
from tenure.engine.audit.log.tables import stored_requests
from tenure.engine.audit.records.actions import SegmentRewritten
from tenure.engine.audit.records.signing import check_signature
from tenure.engine.audit.retention.keeper import Keeper
from tenure.verify.errors import BadSignature
from tenure.verify.signatures import PublicKeys

if TYPE_CHECKING:
    import pyarrow


def use_pseudonym(keeper: Keeper, *, name: str, pseudonym: str) -> int:
    """Rewrites each file in which the tenant's requests appear under its name. Returns how many there were."""
    import pyarrow
    import pyarrow.compute

    keeper.sweep_other_locations()
    rewritten, given_up = 0, {file for restore in keeper.restores for file in restore.accepted.missing_files}
    for segment in keeper.catalog().retained:
        appears = or_(false(), *(stored_requests.c.request.between(low, high) for low, high in segment.requests))
        own = select(stored_requests.c.request_id).where(appears, stored_requests.c.tenant == pseudonym)
        with keeper.database.read() as connection:
            request_ids = connection.scalars(own).all()
        if not request_ids or (segment.events.name in given_up and keeper.folder.get(segment.events.name) is None):
            continue
        events = formats.from_parquet(keeper.folder.read(segment.events))
        is_own = pyarrow.compute.is_in(events["request_id"], pyarrow.array(request_ids))
        if content := _renamed(events, is_own, pseudonym):
            keeper.folder.write_pending(file := File.of(segment.name, ".parquet", content), content)
            _sign_rewriting(keeper, segment, file)
            rewritten += 1
    for stray in keeper.folder.strays(keeper.catalog().files):
        events = formats.from_parquet(keeper.folder.get(stray) or b"")
        if content := _renamed(events, pyarrow.compute.equal(events["tenant"], name), pseudonym):
            keeper.folder.put(stray, content)
            rewritten += 1
    return rewritten


def follow_rewriting(keeper: Keeper, rewriting: SegmentRewritten, keys: PublicKeys) -> None:
    """After a restore, takes up a file that the lost history had put in the place of one of this log's."""
    with suppress(BadSignature):
        act = check_signature(json.dumps(rewriting.fields()), keys, SegmentRewritten)
        for segment in keeper.catalog().retained:
            if segment.records.sha256 == act.of_records and keeper.folder.read_unchecked(File(*act.events)):
                _sign_rewriting(keeper, segment, File(*act.events))


def _renamed(events: "pyarrow.Table", is_own: "pyarrow.Array", pseudonym: str) -> bytes | None:
    """Returns None if no row changes."""
    import pyarrow.compute

    names = pyarrow.compute.if_else(is_own, pseudonym, events["tenant"])
    if names.equals(events["tenant"]):
        return None
    return formats.to_parquet(events.set_column(events.column_names.index("tenant"), "tenant", names))


def _sign_rewriting(keeper: Keeper, segment: Segment, file: File) -> None:
    with keeper.change() as change:
        keeper.sign(change, SegmentRewritten(segment.name, file, segment.records.sha256))
    keeper.settle()
