"""A snapshot of the evidence over HTTP, as a tar file of the folder that `tenure audit snapshot` would write."""

import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from aiohttp import web

from tenure.engine.audit.custody import take_snapshot
from tenure.engine.audit.errors import OutOfReach
from tenure.engine.audit.questions import Inquiry
from tenure.gateway.admin.common import AUDIT_ACCESS, in_turn, settled_inquiry
from tenure.gateway.errors import ApiError
from tenure.gateway.http.auth import open_to
from tenure.gateway.http.query import Params, from_query
from tenure.gateway.tenancy.keys import Role

routes = web.RouteTableDef()

# The folder and the tar file each hold a copy. As much again must stay free, since the log may be on the same disk.
_COPIES = 4


class SnapshotParams(Params):
    partial: bool = False


@routes.get("/admin/audit/snapshot", allow_head=False)
@open_to(Role.AUDITOR)
async def get_snapshot(request: web.Request) -> web.Response:
    partial = from_query(request, SnapshotParams).partial
    inquiry = await settled_inquiry(request)
    packed = await in_turn(request.app[AUDIT_ACCESS].snapshot_threads, lambda: _pack(inquiry, partial))
    headers = {"content-disposition": 'attachment; filename="evidence.tar"'}
    return web.Response(body=packed, content_type="application/x-tar", headers=headers)


def _pack(inquiry: Inquiry, partial: bool) -> IO[bytes]:
    """The file has no name, so its space is freed as soon as it is closed."""
    _require_room(inquiry)
    packed = tempfile.TemporaryFile()  # noqa: SIM115 (aiohttp closes it once it is sent)
    with (
        tempfile.TemporaryDirectory(prefix="tenure-snapshot-") as folder,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        try:
            take_snapshot(inquiry, Path(folder), partial=partial)
        except OutOfReach as error:
            raise ApiError(409, "conflict", f"{error} Add `partial=true` to take what there is.") from error
        tar.add(folder, "evidence")
    packed.seek(0)
    return packed


def _require_room(inquiry: Inquiry) -> None:
    with inquiry.database.read() as connection:
        archived = inquiry.archive.open(connection)[0].files
    needed = _COPIES * (inquiry.database.size() + sum(file.size for file in archived))
    if (free := shutil.disk_usage(tempfile.gettempdir()).free) < needed:
        problem = (
            f"A snapshot needs {needed / 1e6:,.0f} MB of temporary space, and the server has {free / 1e6:,.0f} MB."
        )
        raise ApiError(409, "conflict", f"{problem} Run `tenure audit snapshot` with a folder on another disk.")
