"""A log with leaks in it, from the drill's stage on the weightless model, and the truth about them."""

import asyncio
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from tenure.engine.audit.log.place import Birth
from tenure.engine.audit.log.tables import TABLES, links
from tenure.ops.drill import broken
from tenure.ops.drill.stage import staged
from tenure.ops.drill.traffic import SMALL, TENANTS, Traffic
from tenure.ops.loading.weightless import load_weightless
from tenure.ops.settings import Settings
from tenure.ops.storage.inquiries import open_inquiry


def small_pools(data_dir, database_url=None):
    sizes = {"page_size": 16, "prefill_pool_tokens": 128, "decode_pool_tokens": 512}
    return Settings(data_dir=data_dir, database_url=database_url, prefix_cache_seconds=0, recheck_share=0, **sizes)


def stage_incident(data_dir, database_url=None, waves=50, seed=0, guards=None):
    settings = small_pools(data_dir, database_url)
    loaded = load_weightless(settings, SMALL.window)

    async def run():
        async with staged(settings, loaded, guards or broken.only(), TENANTS) as stage:
            for _, wave in zip(range(waves), Traffic(loaded.vocabulary, SMALL, seed).waves(), strict=False):
                await asyncio.gather(*map(stage.send, wave))
        return stage

    stage = asyncio.run(run())
    leaks = {reply.request_id: sorted(stage.truth.source_tenants(reply.key)) for reply in stage.leaks()}
    return SimpleNamespace(settings=settings, truth=stage.truth, replies=stage.replies, leaks=leaks)


def on_every_table(condition):
    """A script that deletes the log's records and links. `{}` in the condition stands for a record's seq."""
    return "".join(f"DELETE FROM {table.name} WHERE {condition.format('seq')};" for table in TABLES.values()) + (
        f"DELETE FROM {links.name} WHERE {condition.format('last_seq')};"
    )


def tamper(data_dir, script, stealthily=False):
    """As someone with the file would: triggers off, change, triggers on. A stealthy one hides that they were off."""
    with closing(sqlite3.connect(data_dir / "tenure.db")) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        [(version,)] = connection.execute("PRAGMA schema_version")
        triggers = connection.execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'").fetchall()
        connection.executescript("".join(f"DROP TRIGGER {name};" for name, _ in triggers) + script)
        connection.executescript("".join(f"{definition};" for _, definition in triggers))
        if stealthily:
            connection.execute(f"PRAGMA schema_version = {version}")


def disk_image(source, target):
    """Copies a data directory as a clone of its whole disk would, which nothing in it can tell from the original."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    if (file := target / "tenure.db").exists() and file.stat().st_size:
        with closing(sqlite3.connect(file)) as connection, connection:
            connection.execute("UPDATE log_home SET place = ?", [str(Birth.of(file))])
    (target / "original.mark").unlink(missing_ok=True)
    return target


@pytest.fixture(scope="session")
def original_incident(tmp_path_factory):
    incident = stage_incident(tmp_path_factory.mktemp("incident"))
    with open_inquiry(incident.settings, "test") as inquiry:
        inquiry.update_verdicts()
    return incident


@pytest.fixture
def incident(original_incident, tmp_path):
    """A copy to alter, in the folder that the `tenure` fixture uses."""
    disk_image(original_incident.settings.data_dir, tmp_path / "data")
    return SimpleNamespace(**vars(original_incident) | {"settings": Settings(data_dir=tmp_path / "data")})
