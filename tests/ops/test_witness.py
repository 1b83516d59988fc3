"""`tenure witness`, against c2sp.org/tlog-witness, and the setting that names a witness."""

import asyncio
import base64
import json
import urllib.request
from hashlib import sha256

import aiohttp
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tenure.engine.audit.proving import NoteKey
from tenure.ops.settings import BadSettings
from tenure.ops.settings.sources import load_settings
from tenure.ops.witness.folder import WitnessFolder
from tenure.verify.checkpoints import Policy
from tenure.verify.notes import Algorithm
from tests.support.deployment import command
from tests.support.processes import ServerProcess
from tests.support.system import wait_for

ORIGIN = "example.com/log"
MONITOR = f"/{sha256(ORIGIN.encode()).hexdigest()}/checkpoint"
LOG, IMPOSTOR = (NoteKey(ORIGIN, Algorithm.ED25519, Ed25519PrivateKey.generate()) for _ in range(2))
A, B, C = (sha256(b"\0" + leaf).digest() for leaf in (b"a", b"b", b"c"))
AB, AC = (sha256(b"\1" + A + right).digest() for right in (B, C))


def b64(data):
    return base64.b64encode(data).decode()


def request(old, size, root, proof=(), key=LOG, origin=ORIGIN):
    text = f"{origin}\n{size}\n{b64(root)}\n"
    return "\n".join([f"old {old}", *map(b64, proof), "", f"{text}\n{key.sign(text)}"]).encode()


@pytest.fixture
async def running(witness):
    own = await witness(LOG.verifier)
    async with aiohttp.ClientSession() as http:

        async def call(body=None, path="/add-checkpoint"):
            async with http.request("POST" if body else "GET", own.url + path, data=body) as response:
                return response.status, await response.text(), response.headers["content-type"]

        own.call = call
        yield own


async def test_each_refusal_has_the_specifications_status_and_changes_nothing(running):
    assert (await running.call(path=MONITOR))[0] == 404
    assert (await running.call(request(0, 0, A)))[0] == 422
    assert (await running.call(request(0, 1, A, [B])))[0] == 422
    assert (await running.call(request(0, 1, A) + str(IMPOSTOR.sign("unknown\n")).encode()))[0] == 200
    cosigned = (await running.call(path=MONITOR))[1]
    assert cosigned.count("—") == 2
    assert Policy(LOG.verifier, frozenset([running.key]), quorum=1).open(cosigned).head == (ORIGIN, 1, A)

    assert await running.call(request(0, 2, AB)) == (409, "1\n", "text/x.tlog.size")
    for status, body in [
        (404, request(1, 2, AB, [B], origin="example.com/other")),
        (403, request(1, 2, AB, [B], key=IMPOSTOR)),
        (403, request(1, 2, AB, [B]).replace(b"\n2\n", b"\n3\n")),
        (400, request(3, 2, AB)),
        (400, request("01", 2, AB, [B])),
        (400, request(1, 2, AB, [B] * 64)),
        (400, request(1, 2, AB, [B[:31]])),
        (400, request(1, 2, AB, [B])[:-1]),
        (400, b"\xff"),
        (413, b"x" * 200_000),
        (422, request(1, 2, AB, [C])),
        (422, request(1, 2, AB)),
        (422, request(1, 1, B)),
    ]:
        assert (await running.call(body))[0] == status, body[:200]
    assert (await running.call(path=MONITOR))[1] == cosigned
    [fork] = (running.folder.path / "refused").glob("*/forked-*")
    assert json.loads(fork.read_text())["cosigned"] == cosigned


async def test_of_two_histories_that_race_one_is_cosigned_and_that_outlives_a_restart(running):
    await running.call(request(0, 1, A))
    bodies = request(1, 2, AB, [B]), request(1, 2, AC, [C])
    statuses = [status for status, *_ in await asyncio.gather(*map(running.call, bodies))]
    assert sorted(statuses) == [200, 409]
    await running.stop()
    await running.start()
    assert (await running.call(request(2, 2, (AB, AC)[statuses.index(409)])))[0] == 422
    assert (await running.call(request(2, 2, (AB, AC)[statuses.index(200)])))[0] == 200


async def test_nothing_is_cosigned_that_cannot_be_stored(running):
    running.folder.path.rename(running.folder.path.with_name("gone"))
    assert (await running.call(request(0, 1, A)))[0] == 503
    assert (await running.call(path=MONITOR))[0] == 404


async def test_the_refused_checkpoints_that_are_kept_are_bounded(running, monkeypatch):
    monkeypatch.setattr("tenure.ops.witness.folder._KEPT_REFUSALS", 1)
    await running.call(request(0, 9, A))
    for body in (request(9, 9, B), *(request(0, size, A) for size in range(1, 6))):
        await running.call(body)
    kept = [file.name.split("-")[:2] for file in (running.folder.path / "refused").glob("*/*")]
    assert sorted((kind, int(size)) for kind, size in kept) == [("behind", 1), ("behind", 5), ("forked", 9)]


def test_a_witness_runs_once_on_a_folder_and_never_without_its_state(tmp_path):
    flags = "--data-dir", tmp_path / "witness"
    key = command("witness", "key", "--json", "--name", "acme.example/w", *flags).json["verifier_key"]
    assert command("witness", "key", *flags).printed == f"{key}\n"
    assert command("witness", "key", "--name", "other", *flags).status == 2
    assert command("witness", "serve", "--log", key, *flags).status == 2
    serve = "witness", "serve", "--port", 0, "--log", LOG.verifier, *flags
    process = ServerProcess(serve, tmp_path / "witness.log", {})
    try:
        wait_for(lambda: key in process.output)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(process.printed("The witness is ready at") + "/add-checkpoint", request(0, 1, A)) as reply:
            assert reply.read().decode().startswith("— acme.example/w ")
        assert "Another witness is using" in command(*serve).errors
        assert process.stop() == 0
    finally:
        process.kill()
    (tmp_path / "witness/witness-state.json").unlink()
    status, _, errors = command(*serve)
    assert (status, "witness-state.json is missing" in errors) == (1, True)


def test_witnesses_are_named_in_any_source_and_a_mistake_shows_no_secret(tmp_path, monkeypatch):
    keys = [WitnessFolder(tmp_path / name).key(name).verifier for name in ("a@one.example", "two.example")]
    both = f"{keys[0]}@https://me:s3cret@one.example/w", f"{keys[1]}@http://[::1]:8003"
    (config := tmp_path / "tenure.toml").write_text(f"witness = {json.dumps(both)}")
    settings = load_settings({"witness": None}, config)
    assert [each.logged() for each in settings.witnesses] == [str(keys[0]), both[1]]
    for separator in (",", " ", "\n"):
        monkeypatch.setenv("TENURE_WITNESS", separator.join(both))
        assert load_settings({"witness": None}, None).witness == settings.witness == both
    url = "https://s3cret.example"
    for wrong in ([url], [f"{LOG.verifier}@{url}"], [f"{keys[0]}@s3cret.example"], [both[0], f"{keys[0]}@{url}"]):
        with pytest.raises(BadSettings, match="--witness") as refusal:
            load_settings({"witness": wrong}, None)
        assert "s3cret" not in str(refusal.value)
    with pytest.raises(BadSettings, match="no URL"):
        load_settings({"witness": [str(keys[0])]}, None).witnesses_to_serve_with()
