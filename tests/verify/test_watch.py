"""`tenure-verify watch` keeps proof of a log's faults, and takes nothing else for one."""

import asyncio
import copy
import json
import time
from hashlib import sha256
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tenure.engine.audit.proving import NoteKey
from tenure.verify.memory import Memory, head_of
from tenure.verify.notes import Algorithm, SignedNote
from tests.support.bodies import receipt_of
from tests.support.forging import START, MadeUpLog, b64, consistency_proof, entry
from tests.support.system import eventually

LOG = NoteKey("example.com/log", Algorithm.ED25519, Ed25519PrivateKey.generate())
WITNESS = NoteKey("example.com/witness", Algorithm.ED25519_COSIGNATURE, Ed25519PrivateKey.generate())


def checkpoint_of(log, *, is_cosigned=True, age=0):
    text = str(log.head)
    return str(SignedNote(text, (LOG.sign(text), *[WITNESS.sign(text, int(time.time()) - age)] * is_cosigned)))


class Operator:
    """Serves whichever `log` it is given, and plays a witness that has `witnessed`."""

    def __init__(self):
        self.log = MadeUpLog()
        self.shown = self.witnessed = None
        self.is_down = False
        self.most_listed = 99
        self.asked = 0

    async def answer(self, request):
        asked = {name: int(value) for name, value in request.query.items()}
        self.asked += 1
        if self.is_down:
            raise web.HTTPBadGateway
        if request.path == f"/witness/{sha256(b'example.com/log').hexdigest()}/checkpoint":
            return web.Response(text=self.witnessed)
        if request.path == "/v1/log/checkpoint":
            return web.Response(text=self.shown or checkpoint_of(self.log))
        if asked["to"] > self.log.head.size:
            raise web.HTTPBadRequest
        if request.path == "/v1/log/consistency":
            hashes = consistency_proof(asked["from"], self.log._leaves[: asked["to"]])
            return web.json_response({"hashes": list(map(b64, hashes))})
        period = range(asked.get("since", 0), asked.get("until", 0))
        if sum(each["started"] in period for each in self.log.entries) > self.most_listed:
            raise web.HTTPBadRequest
        leaves = sorted({*range(asked["from"], asked["to"]), asked["size"] - 1})
        return web.json_response({"tenant": "acme", "excerpt": self.log.excerpt(period, leaves)})


@pytest.fixture
async def operator():
    operator, app = Operator(), web.Application()
    app.router.add_get("/{path:.*}", operator.answer)
    async with LoopbackServer(app) as server:
        operator.url = str(server.make_url(""))
        yield operator


@pytest.fixture
def watch(operator, verify, tmp_path):
    words = "watch", operator.url, "--once", "--state", tmp_path / "state", "--log", LOG.verifier
    return lambda *more, status=0: verify(*words, *more, status=status)


async def proven_offline(verify, answer):
    return (await verify("breach", answer["breach"], "--log", LOG.verifier))["proven"]["breach"]


@pytest.mark.parametrize(("kept", "shown"), [(5, 5), (5, 6), (7, 20), (4, 6), (8, 19), (2, 4)])
async def test_a_fork_is_proven_offline_and_an_honest_log_cannot_be_framed(operator, watch, verify, kept, shown):
    operator.log.grow(leaves=kept - 1)
    other = copy.deepcopy(operator.log)
    operator.log.grow(entry("req_1", operator.log.now))
    await watch()
    honest, operator.log = operator.log, other
    other.grow(leaves=shown - kept + 1)
    answer = await watch(status=1)
    assert await proven_offline(verify, answer) == "fork"
    assert (await watch(status=1))["breach"]

    fork = json.loads(await asyncio.to_thread(Path(answer["breach"]).read_text))
    honest.grow(leaves=shown - kept)
    hashes, root = list(map(b64, consistency_proof(kept, honest._leaves))), b64(head_of(fork["smaller"]).root)
    framed = fork | {"larger": checkpoint_of(honest), "hashes": hashes}
    for attempt in (framed, framed | {"other_root": root}):
        await verify("breach", attempt, "--log", LOG.verifier, status=1)
    operator.log = honest
    await watch()


async def test_a_rollback_is_named_at_once_and_proven_when_the_log_grows_again(operator, watch, verify):
    operator.log.grow(leaves=3)
    backup = copy.deepcopy(operator.log)
    for _ in range(3):
        operator.log.grow(entry("req_1", operator.log.now), leaves=3)
        await watch()
    operator.log = backup
    answer = await watch(status=1)
    assert "rolled back" in answer["problem"]
    assert await proven_offline(verify, answer) is None
    backup.grow(leaves=4)
    assert await proven_offline(verify, await watch(status=1)) == "fork"


async def test_a_server_that_is_down_behind_or_unwitnessed_has_not_forked(operator, watch):
    operator.log.grow(leaves=3)
    old = checkpoint_of(operator.log)
    operator.log.grow(leaves=3)
    lagging = copy.deepcopy(operator.log)
    operator.log.grow()
    witness = "--witness", WITNESS.verifier
    assert (await watch(*witness))["proven"]["witnesses"] == ["example.com/witness"]
    stale = checkpoint_of(operator.log, age=7200)
    for shown in (checkpoint_of(operator.log, is_cosigned=False), stale, "<html>Please log in</html>"):
        operator.shown = shown
        assert (await watch(*witness, status=1))["breach"] is None
    operator.shown = old
    await watch(*witness)
    operator.shown, operator.log = None, lagging
    assert "a leaf ahead" in (await watch(*witness))["not_checked"][0]
    operator.is_down = True
    assert (await watch(*witness, status=1))["breach"] is None


async def test_a_witness_that_was_shown_another_history_gives_it_away(operator, watch, verify):
    operator.log.grow(leaves=2)
    other = copy.deepcopy(operator.log)
    operator.log.grow(leaves=4)
    witness = "--witness", f"{WITNESS.verifier}@{operator.url}/witness"
    operator.witnessed = checkpoint_of(operator.log)
    assert "that example.com/witness has" in (await watch(*witness))["checked"][0]
    other.grow(entry("req_1", other.now))
    operator.witnessed = checkpoint_of(other)
    assert await proven_offline(verify, await watch(*witness, status=1)) == "fork"


async def test_each_finding_is_reported_once_and_no_entry_can_vanish_between_looks(operator, watch, verify):
    log, key, operator.most_listed = operator.log, ("--api-key", "a key"), 2
    log.grow(*(entry(f"req_{number}", START + number) for number in range(5)), leaves=260)
    assert (await watch(*key))["findings"] == []
    log.grow(entry("req_1", START + 1, verdict="exposed"), entry("req_5", log.now), leaves=2)
    assert (await watch(*key))["findings"] == ["The verdict on req_1 is `exposed`."]
    log.grow(entry("req_6", log.now))
    assert (await watch(*key))["findings"] == []

    log.grow(entry("req_7", log.now, verdict="exposed"))
    log.entries.pop()
    log.grow()
    assert "removed" in (await watch(*key, status=1))["problem"]


@pytest.mark.parametrize("instead", [[], [entry("req_1", START + 1)]], ids=["dropped", "rewritten"])
async def test_a_removed_entry_is_proven_offline(operator, watch, verify, instead):
    log, key = operator.log, ("--api-key", "a key")
    log.grow(entry("req_0", START), entry("req_1", START + 1, verdict="exposed"), leaves=2)
    await watch(*key)
    honest = copy.deepcopy(log)
    log.entries[1:] = instead
    log.grow()
    answer = await watch(*key, status=1)
    assert await proven_offline(verify, answer) == "removal"

    honest.grow(entry("req_2", honest.now))
    later = {"checkpoint": checkpoint_of(honest), "tenant": "acme", "excerpt": honest.excerpt(range(2**53), [2])}
    framed = json.loads(await asyncio.to_thread(Path(answer["breach"]).read_text)) | {"later": later}
    assert "does not prove" in (await verify("breach", framed, "--log", LOG.verifier, status=1))["problem"]


async def test_it_waits_while_the_server_is_down_and_exits_at_a_fork(operator, verify, tmp_path):
    operator.log.grow(leaves=2)
    other = copy.deepcopy(operator.log)
    operator.log.grow()
    other.grow(entry("req_1", other.now))
    words = "watch", operator.url, "--interval", 0.01, "--state", tmp_path / "state", "--log", LOG.verifier
    operator.is_down = True
    watching = asyncio.create_task(verify(*words, status=1, as_json=False))
    for log in (operator.log, other):
        operator.asked = 0
        await eventually(lambda: operator.asked > 3)
        operator.is_down, operator.log = False, log
    outcomes = [line for line in (await watching).splitlines() if line.startswith(("FAILED", "Verified"))]
    assert [word in line for word, line in zip(("502", "Verified", "forked"), outcomes, strict=True)] == [True] * 3


async def test_a_state_folder_that_is_damaged_is_left_as_it_is(operator, watch, tmp_path):
    await watch()
    (state := tmp_path / "state/state.json").write_text("{")
    assert "is damaged" in (await watch(status=1))["problem"]
    assert state.read_text() == "{"


def test_old_checkpoints_are_thinned_out():
    memory, root = Memory(log=""), b64(bytes(32))
    for size in range(1, 401):
        memory.keep(f"log\n{size}\n{root}\n\n— log AAAAAAAA\n")
    sizes = [head_of(each).size for each in memory.checkpoints]
    assert (sizes[0], sizes[-32:]) == (1, list(range(369, 401)))
    assert len(sizes) < 250


async def test_it_follows_a_real_server(server, verify, tmp_path):
    words = "watch", server.url, "--once", "--state", tmp_path / "state", "--log", server.service.audit.log_key.verifier
    for count in (1, 2):
        await receipt_of(server, (await server.complete()).request_id)
        await asyncio.to_thread(server.service.audit.tree.grow, even_if_early=True)
        assert any(
            f"any of {count} entries" in each for each in (await verify(*words, "--api-key", server.key))["checked"]
        )
    await asyncio.to_thread(server.service.audit.tree.grow, even_if_early=True)
    assert "same tree" in (await verify(*words))["checked"][0]
