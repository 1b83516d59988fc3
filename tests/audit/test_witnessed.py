"""What answers make of witnesses: how far they vouch, and a fork or a rollback that only they can notice."""

import asyncio
import functools
import shutil
import time

import pytest
from aiohttp import web

from tenure.engine.audit.times.clock import from_iso
from tenure.ops.witness.cosigner import NotCosigned
from tenure.ops.witness.folder import origin_hash
from tenure.verify.notes import SignedNote, VerifierKey
from tests.support.deployment import command
from tests.support.incidents import disk_image, tamper
from tests.support.system import wait_for


@pytest.fixture
def watched(deploy, witness):
    """Runs a scenario on a thread, since commands block and the witness needs the event loop."""

    async def run(scenario, database="sqlite", handler=None):
        tenure = deploy(database)
        log = VerifierKey.parse(tenure.json("audit", "log-key")["verifier_key"])
        seeing = await witness(log, handler=handler)
        tenure.witness = [seeing.address]
        loop = asyncio.get_running_loop()
        seeing.stop_now = lambda: asyncio.run_coroutine_threadsafe(seeing.stop(), loop).result()
        await asyncio.to_thread(scenario, tenure, seeing, log)

    return run


def put_back(tenure, image):
    shutil.rmtree(tenure.folder)
    disk_image(image, tenure.folder)


def rolled_back_after_a_leak(tenure):
    tenure.serve("clinic")
    image = disk_image(tenure.folder, tenure.new_path("image"))
    tenure.leak("clinic", "bank")
    put_back(tenure, image)
    return image


def verify(tenure, *flags, status):
    return tenure.json("audit", "verify", *flags, status=status)


async def test_an_answer_reaches_as_far_as_a_cosignature_that_still_verifies(watched, witness):
    stranger = await witness()

    def scenario(tenure, seeing, log):
        tenure.serve("clinic")
        assert tenure.json("audit", "log-key") == {"origin": log.name, "verifier_key": str(log)}
        evidence = functools.partial(tenure.json, "audit", "affected")
        witnessed = evidence()["evidence"]["witnessed"]
        [only] = witnessed["witnesses"]
        assert (only["size"], only["through"], witnessed["pinned"]) == (
            seeing.head(log).size,
            witnessed["through"],
            False,
        )
        assert f"vouched at {only['cosigned_at']}" in tenure("audit", "report", "clinic").printed
        assert "came from the log itself" in tenure("audit", "affected").printed
        assert evidence("--witness", seeing.key)["evidence"]["witnessed"] == witnessed | {"pinned": True}
        assert evidence("--witness", stranger.key)["evidence"]["witnessed"]["through"] is None

        seeing.stop_now()
        assert "would not be noticed" in " ".join(verify(tenure, status=0)["evidence"]["caveats"])
        assert "cannot be reached" in verify(tenure, "--witness", seeing.address, status=1)["problems"][0]
        tamper(tenure.folder, "UPDATE tree_leaves SET heads = '[]';")
        assert tenure.json("audit", "report", "clinic")["evidence"]["witnessed"]["through"] is None
        tamper(tenure.folder, f"UPDATE tree_leaves SET time = time + 1 WHERE number = {only['size'] - 1};")
        assert tenure.json("audit", "affected", status=1)["evidence"]["witnessed"]["through"] is None

    await watched(scenario)


async def test_a_disk_that_was_put_back_is_named_before_any_server_starts(watched):
    def scenario(tenure, seeing, log):
        image, seen = rolled_back_after_a_leak(tenure), seeing.head(log)
        assert tenure.cleared("clinic")[0] == "not_affected"  # nothing in the folder can notice
        assert tenure.cleared("clinic", "--witness", seeing.address)[0] == "undetermined"

        put_back(tenure, image)
        assert "forked or rolled back" in verify(tenure, status=1)["problems"][0]
        assert seeing.head(log) == seen
        seeing.stop_now()
        assert tenure.cleared("clinic")[0] == "undetermined"

    await watched(scenario)


async def test_a_server_on_such_a_disk_serves_on_and_only_a_new_key_ends_the_gap(watched):
    def scenario(tenure, seeing, log):
        tenure.serve("clinic")
        image = disk_image(tenure.folder, tenure.new_path("image"))
        leak = tenure.leak("clinic", "bank")
        put_back(tenure, image)
        seen, server = seeing.head(log), tenure.start()
        wait_for(lambda: server.service.audit.witnessing.is_forked)
        assert server.send("bakery") is None
        tenure.stop()
        assert seeing.head(log) == seen
        assert list((seeing.folder.path / "refused").glob("*/*.json"))
        tenure.witness = []
        tenure.serve()
        assert "forked or rolled back" in verify(tenure, status=1)["problems"][0]

        tenure("audit", "log-key", "--new", status=2)
        new = VerifierKey.parse(tenure.json("audit", "log-key", "--new", "--reason", "bank's disk")["verifier_key"])
        seeing.logs.append(new)
        tenure.witness = [seeing.address]
        tenure.serve("bakery")
        evidence = verify(tenure, "--witness", seeing.address, status=0)["evidence"]
        [gap] = evidence["uncovered"]
        assert from_iso(gap["since"]) <= leak.since < leak.until <= from_iso(gap["until"])
        assert evidence["witnessed"]["new_log_keys"] == [gap["until"]]
        assert evidence["witnessed"]["witnesses"][0]["origin"] == new.name != log.name
        assert "bank's disk" in " ".join(evidence["caveats"])
        notice = tenure("audit", "report", "clinic", status=1).printed
        assert ("a new key" in notice, "bank" in notice) == (True, False)
        assert tenure.cleared("bakery", "--since", gap["until"])[0] == "not_affected"

    await watched(scenario)


@pytest.mark.long
async def test_a_new_key_does_not_hide_a_rollback_that_nobody_had_noticed(watched):
    def scenario(tenure, seeing, log):
        rolled_back_after_a_leak(tenure)
        tenure("audit", "log-key", "--new", "--reason", "routine")
        tenure.witness = []
        tenure.serve()
        assert tenure.cleared("clinic")[0] == "undetermined"
        verify(tenure, "--witness", seeing.key, status=0)

        # The other history is still being served an hour later.
        name = origin_hash(log.name)
        other = SignedNote.parse(seeing.cosigner.checkpoints[name])
        later = seeing.private.sign(other.text, int(time.time()) + 3600)
        seeing.cosigner.checkpoints[name] = str(SignedNote(other.text, (other.signatures[0], later)))
        assert "went on after the new key" in verify(tenure, "--witness", seeing.address, status=1)["problems"][0]

    await watched(scenario)


async def without_monitoring(own, request):
    if request.method == "GET":
        return web.Response(status=404)
    try:
        return web.Response(text=own.cosigner.add_checkpoint(await request.read()))
    except NotCosigned as refusal:
        return web.Response(status=refusal.status, text=f"{refusal}\n")


@pytest.mark.long
async def test_a_witness_that_shows_no_checkpoint_can_still_name_a_rollback(watched):
    def scenario(tenure, seeing, log):
        rolled_back_after_a_leak(tenure)
        seen = seeing.head(log)
        assert f"a tree of {seen.size} leaves" in verify(tenure, status=1)["problems"][0]
        assert seeing.head(log) == seen
        tenure.serve()
        assert tenure.cleared("clinic")[0] == "undetermined"
        tenure.witness = []
        tenure.serve()
        assert "no longer one of the log's witnesses" in " ".join(verify(tenure, status=0)["evidence"]["caveats"])

    await watched(scenario, handler=without_monitoring)


@pytest.mark.long
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
async def test_a_backup_may_be_behind_until_it_is_accepted(watched, database):
    def scenario(tenure, seeing, log):
        tenure.serve("clinic")
        backup, size = tenure.back_up(), seeing.head(log).size
        tenure("audit", "snapshot", snapshot := tenure.new_path("snapshot"))
        tenure.serve("bank")
        assert command("audit", "log-key", "--data-dir", snapshot).printed.strip() == str(log)
        for folder in (snapshot, backup.folder):
            answer = command("audit", "verify", "--json", "--data-dir", folder, "--witness", seeing.address).json
            assert (answer["problems"], answer["evidence"]["witnessed"]["witnesses"][0]["size"]) == ([], size)
            assert "behind the witness" in " ".join(answer["evidence"]["caveats"])

        tenure.restore(backup)
        assert f"Witnesses: {seeing.key.name}" in tenure("audit", "accept-restore", "--yes").printed
        assert "log-key --new" in verify(tenure, status=1)["problems"][0]

    await watched(scenario, database)


@pytest.mark.long
async def test_a_fork_that_has_outgrown_the_witness_is_proved_and_outlives_a_restore(watched):
    def scenario(tenure, seeing, log):
        tenure.checkpoint_dir = tenure.root / "checkpoints"
        tenure.checkpoint_dir.mkdir()
        tenure.serve("clinic")
        image, backup = disk_image(tenure.root, tenure.root.with_name("image")), tenure.back_up()
        tenure.serve("bank")
        shutil.rmtree(tenure.checkpoint_dir)
        shutil.copytree(image / "checkpoints", tenure.checkpoint_dir)
        put_back(tenure, image / "data")
        tenure.witness = []
        server = tenure.start()
        for _ in range(seeing.head(log).size):
            server.service.audit.tree.grow(even_if_early=True)
        tenure.stop()
        tenure.witness = [seeing.address]
        tenure.serve()
        seeing.stop_now()
        assert "which are not this log's" in verify(tenure, status=1)["problems"][0]
        tenure.restore(backup)
        assert [each["action"] for each in tenure.accept()["applied_again"]] == ["fork_found"]
        assert "forked or rolled back" in verify(tenure, status=1)["problems"][0]

    await watched(scenario)
