"""A deployment's whole history, with leaks in two of its three boots, and the truth about it from shadow tags."""

import asyncio
import dataclasses
import shutil
import sqlite3
from contextlib import closing
from typing import NamedTuple

from tenure.engine.assembly import Guards
from tenure.engine.audit.log import control
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.controls import Caller
from tenure.gateway.watchdog.auditor import Auditor
from tenure.ops.drill import broken
from tenure.ops.drill.shadow import Truth, shadowed
from tenure.ops.drill.stage import Stage
from tenure.ops.drill.traffic import SMALL, TENANTS, Traffic
from tenure.ops.loading.weightless import load_weightless
from tenure.ops.serving.server import Parts, running
from tenure.ops.storage.opening import open_database
from tests.support.databases import query
from tests.support.incidents import small_pools


class Unalarmed(Auditor):
    """Stores verdicts, and lets the leaks go on."""

    def sound_alarm(self):
        pass


class Request(NamedTuple):
    id: str
    tenant: str
    started: int
    ended: int
    verdict: str
    sources: tuple  # the keys of the requests whose data it read

    def ran_in(self, period):
        return (period.until is None or self.started < period.until) and self.ended >= (period.since or 0)


class History:
    def __init__(self, folder):
        """`folder/data` ends up as the stopped server's directory. `moments` are copies of it from along the way."""
        self.folder, self.moments, self._truth = folder, [], Truth()
        self._settings, replies = small_pools(folder / "data"), []
        with open_database(self._settings, create=True) as database:
            with control.change(database, "test") as change:
                self._callers = {name: Caller(accounts.create_tenant(change, name).key_id, name) for name in TENANTS}
            for seed, guards in enumerate((broken.only(), Guards(), broken.only())):
                replies += asyncio.run(self._boot(database, seed, guards))
                self._remember()
            rows = query(
                database, "SELECT request, started, o.time FROM audit_requests JOIN audit_outcomes o USING (request)"
            )
        times = {key: (started, ended) for key, started, ended in rows}
        self.requests = {
            reply.key: Request(
                reply.request_id,
                reply.ask.tenant,
                *times[reply.key],
                "refused" if reply.text is None else self._truth.verdict(reply.key),
                tuple(self._truth.sources(reply.key)),
            )
            for reply in replies
        }
        self.start, self.end = min(times.values())[0], max(ended for _, ended in times.values())

    def incidents(self, period, tenant=None):
        """The bad responses that concern the tenant, if one is named, and the period, by reading or by source."""

        def concerns(reader):
            sources = [self.requests[key] for key in reader.sources if tenant in (None, self.requests[key].tenant)]
            involved = tenant in (None, reader.tenant) or sources
            return (involved and reader.ran_in(period)) or any(source.ran_in(period) for source in sources)

        return [r for r in self.requests.values() if r.verdict in ("exposed", "crossed", "blank") and concerns(r)]

    async def _boot(self, database, seed, guards):
        loaded = load_weightless(self._settings, SMALL.window)
        loaded = dataclasses.replace(loaded, runtime=shadowed(loaded.runtime, self._truth))
        async with running(Parts(self._settings, [loaded], database, guards=guards, auditor=Unalarmed)) as service:
            stage = Stage(service, self._truth, self._callers)
            for _, wave in zip(range(12), Traffic(loaded.vocabulary, SMALL, seed).waves(), strict=False):
                await asyncio.gather(*map(stage.send, wave))
                await service.audit.log.settled()
                service.audit.auditor.judge()
                service.audit.auditor.sign()
                self._remember()
        return stage.replies

    def _remember(self):
        data, moment = self.folder / "data", self.folder / f"moment-{len(self.moments)}"
        shutil.copytree(data / "checkpoints", moment / "checkpoints")
        with (
            closing(sqlite3.connect(data / "tenure.db")) as source,
            closing(sqlite3.connect(moment / "tenure.db")) as copy,
        ):
            source.backup(copy)
        self.moments.append(moment)
