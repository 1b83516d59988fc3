"""An operator who holds every key tries to hide a leak from `tenure-verify`, and there is one honest witness.

The clinic's data reaches the bank. The servers are real, and so is each signature that the operator shows.
"""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest

from tenure.engine.audit.proving import receipt_proof
from tenure.engine.audit.receipts.proofs import statement_proof
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.tree.entry_tree import entry_of
from tenure.engine.audit.tree.growing import Growth
from tenure.engine.audit.tree.tables import entries
from tenure.gateway.watchdog.tree_keeper import TreeKeeper
from tenure.ops.drill import broken
from tenure.ops.drill.traffic import SMALL, Traffic
from tenure.verify.checkpoints import InclusionProof, Policy
from tenure.verify.errors import Refused
from tenure.verify.excerpts import sampled
from tenure.verify.receipts import check_receipt
from tenure.verify.reports import Trust
from tenure.verify.signatures import signed_bytes
from tests.support.forging import b64, corrupted, rearranged
from tests.support.history import Unalarmed
from tests.support.incidents import disk_image, tamper
from tests.support.witnesses import log_verifier_key_of, witnessed

pytestmark = pytest.mark.usefixtures("patience_with_witnesses")

POOLS = {"context_window": 256, "prefill_pool_tokens": 128, "decode_pool_tokens": 512, "prefix_cache_seconds": 0}
TENANTS = "clinic", "bank"


class Scene:
    """`server` is the one that the tenants are talking to."""

    def __init__(self, serve, verify, witness, log, folder, vocabulary):
        self._serve, self.verify, self.witness, self.log, self.folder = serve, verify, witness, log, folder
        self._traffic, self.ids = Traffic(vocabulary, SMALL, 0), {name: [] for name in TENANTS}
        self.pinned = "--log", log, "--witness", witness.key

    async def start(self, data_dir):
        parts = {"guards": broken.only(), "auditor": Unalarmed}
        self.server = await self._serve(parts, data_dir=data_dir, witness=[self.witness.address], **POOLS)
        self.data_dir = data_dir

    async def get(self, tenant, path):
        reply = await self.server.call("GET", f"/v1/{path}", key=self.keys[tenant])
        assert reply.status == 200, reply.text
        return reply.text.encode() if path.endswith("/proof") else reply.json

    async def ask(self, tenant, *, over_long=False):
        body = (self._traffic.over_long if over_long else self._traffic.ordinary)(tenant).body
        reply = await self.server.call("POST", "/v1/completions", key=self.keys[tenant], json=body | {"max_tokens": 3})
        self.ids[tenant].append(reply.json["id"])
        await self.server.service.audit.log.settled()
        await self.server.service.audit.auditor.next_round()
        return await self.get(tenant, f"receipts/{reply.json['id']}")

    async def leak(self):
        receipt = await self.ask("bank", over_long=True)
        assert receipt["verdict"] == "exposed"
        await witnessed(self.server)
        return receipt

    def image(self):
        """Of the whole disk, while the server runs."""
        shutil.copytree(self.data_dir, files := self.folder / "files", ignore=shutil.ignore_patterns("tenure.db*"))
        live, copy = (sqlite3.connect(folder / "tenure.db") for folder in (self.data_dir, files))
        with closing(live), closing(copy):
            live.backup(copy)
        return disk_image(files, self.folder / "image")

    def graft(self, image):
        """Gives an image from before the leak the leaves since then, so that its tree only ever grows."""
        copied = (f"INSERT OR IGNORE INTO tree_{name} SELECT * FROM live.tree_{name};" for name in ("leaves", "nodes"))
        tamper(image, f"ATTACH '{self.data_dir / 'tenure.db'}' AS live;" + "".join(copied))

    def signed(self, fields):
        signature = self.server.service.audit.signer.key().sign(signed_bytes(fields))
        return fields | {"signature": b64(signature)}

    async def check_statement(self, tenant, *flags, status=0):
        return await self.verify("statement", await self.get(tenant, "statement"), *self.pinned, *flags, status=status)

    async def check_receipt(self, receipt, *, status=0):
        proof = await self.get(receipt["tenant"], f"receipts/{receipt['request_id']}/proof")
        return await self.verify("receipt", receipt, "--proof", proof, *self.pinned, status=status)

    async def watch(self, tenant, *, state="kept", status=0):
        words = "--once", "--state", self.folder / f"{tenant}-{state}", "--api-key", self.keys[tenant]
        pinned = "--log", self.log, "--witness", self.witness.address
        return await self.verify("watch", self.server.url, *words, *pinned, status=status)

    async def convicted(self, watched):
        """What a third party concludes, offline, from the file that `watch` kept."""
        return (await self.verify("breach", watched["breach"], *self.pinned))["proven"]["breach"]


@pytest.fixture
async def scene(serve, verify, witness, tmp_path, vocabulary, monkeypatch):
    """Each tenant has had one clean response. Only the test adds leaves, so it knows which of them have an entry."""
    monkeypatch.setattr(TreeKeeper, "run", lambda keeper: asyncio.Event().wait())
    log = log_verifier_key_of(tmp_path / "data")
    scene = Scene(serve, verify, await witness(log), log, tmp_path, vocabulary)
    await scene.start(tmp_path / "data")
    scene.keys = {name: scene.server.tenant(name) for name in TENANTS}
    await witnessed(scene.server)
    scene.receipts = {name: await scene.ask(name) for name in reversed(TENANTS)}
    await witnessed(scene.server)
    return scene


async def test_dropping_a_leak_while_the_tree_only_grows(scene):
    before = scene.image()
    await scene.leak()
    for tenant, finding in [("clinic", "reached another tenant"), ("bank", "is `exposed`")]:
        for answer in await scene.check_statement(tenant), await scene.watch(tenant):
            assert finding in answer["findings"][0]

    scene.graft(before)
    await scene.start(before)
    assert scene.witness.key.name in await witnessed(scene.server)  # it sees nothing wrong
    for tenant in TENANTS:
        statement = await scene.get(tenant, "statement")
        assert (statement["verdicts"]["exposed"], statement["disclosed_request_ids"]) == (0, [])
        assert "other entries" in (await scene.check_statement(tenant, status=1))["problem"]
        assert await scene.convicted(await scene.watch(tenant, status=1)) == "removal"


@pytest.mark.long
async def test_dropping_a_leak_by_rolling_the_whole_disk_back(scene):
    before = scene.image()
    await scene.leak()
    await witnessed(scene.server)
    await scene.watch("bank")

    await scene.start(before)
    assert not (await scene.watch("bank", status=1))["ok"]
    for _ in range(4):  # it is now the larger tree
        await witnessed(scene.server)
    for tenant in TENANTS:
        assert "0 of your witnesses" in (await scene.check_statement(tenant, status=1))["problem"]
        assert "0 of your witnesses" in (await scene.check_receipt(scene.receipts[tenant], status=1))["problem"]
    assert await scene.convicted(await scene.watch("bank", status=1)) == "fork"
    assert await scene.convicted(await scene.watch("clinic", status=1)) == "fork"  # it has never watched before


async def test_showing_two_tenants_two_histories(scene):
    copy, original = scene.image(), scene.server
    leak = await scene.leak()
    await scene.start(copy)
    second = await scene.ask("clinic")
    for _ in range(4):  # `watch` can prove a fork once this is clearly the larger tree
        await witnessed(scene.server)
    # Without a witness, each history passes for the only one.
    await scene.verify("statement", await scene.get("clinic", "statement"), "--log", scene.log)
    assert "0 of your witnesses" in (await scene.check_statement("clinic", status=1))["problem"]
    assert "0 of your witnesses" in (await scene.check_receipt(second, status=1))["problem"]
    assert await scene.convicted(await scene.watch("clinic", status=1)) == "fork"

    scene.server = original
    await witnessed(original)
    assert (await scene.check_receipt(leak))["proven"]["verdict"] == "exposed"


@pytest.mark.parametrize(
    "how",
    ["by a later entry", *(pytest.param(how, marks=pytest.mark.long) for how in ("in place", "in the documents"))],
)
async def test_rewriting_a_verdict(scene, how, monkeypatch):
    leak = await scene.leak()
    await scene.check_receipt(leak)
    statement = await scene.get("bank", "statement")
    await scene.verify("statement", statement, *scene.pinned)

    database, keeper = scene.server.database, scene.server.service.audit.tree
    monkeypatch.setattr(keeper, "_enter", lambda: None)
    if how == "in place":
        tamper(scene.data_dir, "UPDATE tree_entries SET verdict = 'clean';")
    if how != "in the documents":
        [(pseudonym,)] = scene.server.sql("SELECT pseudonym FROM tenants WHERE name = 'bank'")
        with database.read() as connection:
            row = connection.execute(entries.select().where(entries.c.request_id == leak["request_id"])).one()
            cleared, growth = msgspec.structs.replace(entry_of(row), verdict="clean"), Growth(connection)
            growth.enter(pseudonym, {row.request: cleared} if how == "by a later entry" else {})
        with growth.stored(database):
            pass
    assert scene.witness.key.name in await witnessed(scene.server)

    with database.read() as connection:
        proof = statement_proof(connection, keeper.checkpoint, "bank", Period(None, None), responses=2)
        [(started,)] = scene.server.sql("SELECT max(started) FROM tree_entries")
        own = receipt_proof(
            connection, keeper.checkpoint, tenant="bank", request_id=leak["request_id"], started=started
        )
    lies = {"status": "undetermined", "verdicts": statement["verdicts"] | {"exposed": 0, "clean": 2}, "since": None}
    forged = scene.signed(statement | lies | {"proof": msgspec.to_builtins(proof)})
    problem = (await scene.verify("statement", forged, *scene.pinned, status=1))["problem"]
    assert ("other entries" if how == "in place" else "counts 0 `exposed`, and the log has 1") in problem

    # A receipt's proof opens only the last leaf, so it cannot show what an entry was before it was rewritten.
    words = "receipt", scene.signed(leak | {"verdict": "clean"}), "--proof", str(own).encode(), *scene.pinned
    await scene.verify(*words, status=0 if how == "in place" else 1)
    watched = await scene.watch("bank", status=1 if how == "in place" else 0)
    assert ("other entries" in watched["problem"]) if how == "in place" else ("`exposed`" in watched["findings"][0])


@pytest.mark.long
async def test_an_entry_that_stood_too_briefly_for_a_statement_is_caught_by_watch(scene):
    before = scene.image()
    await scene.leak()
    leaf = scene.server.service.audit.tree.checkpoint.text.split("\n")[1]
    scene.graft(before)
    await scene.start(before)
    while int(leaf) - 1 in sampled(int((await witnessed(scene.server)).split("\n")[1])):
        pass
    assert (await scene.check_statement("clinic"))["findings"] == []
    assert "other entries" in (await scene.watch("clinic", status=1))["problem"]
    ids = "\n".join(scene.ids["bank"]).encode()
    assert "is missing" in (await scene.check_statement("bank", "--ids", ids, status=1))["problem"]


@pytest.mark.long
async def test_showing_an_older_checkpoint_or_no_proof(scene):
    earlier = await scene.get("bank", "statement")
    leak = await scene.leak()
    honest = await scene.get("bank", "statement")
    await scene.verify("statement", honest, "--receipts", leak, "--earlier", earlier, *scene.pinned)

    for flags in ("--receipts", leak), ("--earlier", honest):
        assert "missing" in (await scene.verify("statement", earlier, *flags, *scene.pinned, status=1))["problem"]
    for lie, complaint in [({"issued_at": "2100-01-01T00:00:00.000Z"}, "over an hour"), ({"proof": None}, "no proof")]:
        answer = await scene.verify("statement", scene.signed(earlier | lie), *scene.pinned, status=1)
        assert complaint in answer["problem"]


@pytest.mark.long
async def test_corrupting_each_element_of_a_real_proof(scene):
    receipt = scene.receipts["bank"]
    await scene.ask("bank")  # so that the proof has a subtree too
    await witnessed(scene.server)
    saved = await scene.get("bank", f"receipts/{receipt['request_id']}/proof")
    proof, trust = InclusionProof.parse(saved.decode()), Trust(Policy(scene.log, frozenset([scene.witness.key]), 1))
    assert check_receipt(receipt, trust, proof=saved).proven["verdict"] == "clean"

    lines = saved.decode().splitlines(keepends=True)
    wrong = [proof._replace(extra=json.dumps(other).encode()) for _, other in corrupted(json.loads(proof.extra))]
    wrong += [proof._replace(leaf_index=proof.leaf_index + step) for step in (-1, 1)]
    wrong += ["".join(other + lines[-2:]) for other in rearranged(lines[:-2])]  # signatures may come in any order
    wrong += ["".join([*lines[:-2], signature]) for signature in lines[-2:]]
    wrong += ["".join([*lines[:at], lines[at].swapcase(), *lines[at + 1 :]]) for at in range(len(lines))]
    for each in {str(each) for each in wrong} - {saved.decode()}:
        with pytest.raises(Refused):
            check_receipt(receipt, trust, proof=each.encode())
