"""Programs that others wrote verify a real server's proofs, witness it, and use its witness."""

import asyncio
import base64
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tenure.verify.checkpoints import InclusionProof
from tests.support.forging import b64
from tests.support.incidents import disk_image
from tests.support.system import free_port, require
from tests.support.witnesses import log_verifier_key_of, witnessed

pytestmark = pytest.mark.usefixtures("patience_with_witnesses")

DEBIANS_GOPATH = Path("/usr/share/gocode")

# It runs under the Python that has aics-witness, and prints a cosignature that it has verified.
OUTSIDE_CLIENT = """
import base64, json, sys, urllib.request
from aics_witness.feeder import WitnessClient

witness_url, witness_key, server_url, checkpoint = sys.argv[1:]

def proof(old_size, size):
    with urllib.request.urlopen(f"{server_url}/v1/log/consistency?from={old_size}&to={size}") as answer:
        return [base64.b64decode(each) for each in json.load(answer)["hashes"]]

print(WitnessClient(witness_url, witness_key).submit(checkpoint, proof))
"""


async def run(*words, check=True, **options):
    result = await asyncio.to_thread(subprocess.run, list(map(str, words)), capture_output=True, text=True, **options)
    assert not (check and result.returncode), result.stderr
    return result


def size_of(checkpoint):
    return int(checkpoint.split("\n")[1])


def leaf_bytes(leaf):
    """As docs/proofs.md has it."""
    hashes = base64.b64decode(leaf["chains"]) + base64.b64decode(leaf["directory"])
    return b64(b"tenure leaf 1\n" + leaf["time"].to_bytes(8, "big") + hashes)


@pytest.fixture
def log(tmp_path):
    return log_verifier_key_of(tmp_path / "data")


@pytest.fixture
def outside_witness():
    found = shutil.which("aics-witness")
    return Path(require(found, "aics-witness on the PATH, as CONTRIBUTING.md describes")).resolve()


async def test_gos_checksum_database_code_verifies_checkpoints_and_proofs(serve, witness, log, tmp_path):
    has_go = shutil.which("go") and (DEBIANS_GOPATH / "src/golang.org/x/mod").exists()
    require(has_go, "Debian's golang-go and golang-golang-x-mod-dev")
    offline = os.environ | {"GO111MODULE": "off", "GOPATH": str(DEBIANS_GOPATH), "GOCACHE": str(tmp_path / "cache")}
    await run("go", "build", "-o", tmp_path / "sumdb", Path(__file__).with_name("sumdb.go"), env=offline)

    async def judged_by_go(claims, key=log):
        return (await run(tmp_path / "sumdb", key, input="\n".join(map(json.dumps, claims)))).stdout.splitlines()

    server = await serve(witness=[(await witness(log)).address])
    name = (await server.complete(max_tokens=3)).json["id"]
    await server.call("GET", f"/v1/receipts/{name}")
    checkpoints = [await witnessed(server) for _ in range(18)]  # past 16, so that a stored subtree is used
    last, size = checkpoints[-1], size_of(checkpoints[-1])
    assert last.count("\n— ") == 2

    proof = InclusionProof.parse((await server.call("GET", f"/v1/receipts/{name}/proof")).text)
    leaf, hashes = leaf_bytes(json.loads(proof.extra)["leaves"][0]["leaf"]), list(map(b64, proof.path))
    claims = [{"checkpoint": proof.checkpoint, "leaf": leaf, "index": proof.leaf_index, "hashes": hashes}]
    opened = (await server.call("GET", f"/v1/log/entries?size={size}&from=0&to={size}")).json["excerpt"]["leaves"]
    for each in opened:
        claims += [
            {"checkpoint": last, "leaf": leaf_bytes(each["leaf"]), "index": each["index"], "hashes": each["path"]}
        ]
    for earlier, later in [*itertools.pairwise(checkpoints), *((each, last) for each in checkpoints[:-1])]:
        answer = await server.call("GET", f"/v1/log/consistency?from={size_of(earlier)}&to={size_of(later)}")
        claims += [{"checkpoint": later, "earlier": earlier, **answer.json}]
    assert await judged_by_go(claims) == ["ok"] * (1 + size + 2 * 17)

    wrong_hash = [each | {"hashes": [b64(bytes(32)), *each["hashes"][1:]]} for each in claims]
    assert set(await judged_by_go(wrong_hash)) == {"invalid transparency proof"}
    [wrong_size] = await judged_by_go([claims[1] | {"checkpoint": last.replace(f"\n{size}\n", f"\n{size + 1}\n")}])
    assert wrong_size.startswith("invalid signature")
    [wrong_log] = await judged_by_go(claims[:1], key=log_verifier_key_of(tmp_path / "other"))
    assert wrong_log == "note has no verifiable signatures"


@pytest.mark.long
async def test_an_outside_witness_cosigns_the_log_and_refuses_a_rollback(
    outside_witness, serve, verify, tenure, log, tmp_path
):
    config, listen = ("--config", tmp_path / "witness.json"), f"127.0.0.1:{free_port()}"
    key = (await run(outside_witness, "init", *config, "--name", "example.com/outside", "--listen", listen)).stdout
    await run(outside_witness, "add-log", *config, "--origin", log.name, "--vkey", log)
    address, pinned = f"{key.strip()}@http://{listen}", ("--log", log, "--witness", key.strip())
    old = disk_image(tmp_path / "data", tmp_path / "old")

    process = await asyncio.create_subprocess_exec(outside_witness, "serve", *config, "--listen", listen)
    try:
        await run("curl", "--silent", "--retry", 30, "--retry-delay", 1, "--retry-connrefused", f"{listen}/healthz")
        server = await serve(witness=[address])
        name = (await server.complete(max_tokens=3)).json["id"]
        proof, receipt = [await server.call("GET", f"/v1/receipts/{name}{part}") for part in ("/proof", "")]
        answer = await verify("receipt", receipt.json, "--proof", proof.text.encode(), *pinned)
        assert answer["proven"]["witnesses"] == ["example.com/outside"]
        for _ in range(5):
            await witnessed(server)
        watched = await verify("watch", server.url, "--once", "--state", tmp_path, "--log", log, "--witness", address)
        assert any("the one that example.com/outside has" in line for line in watched["checked"])

        rolled_back = await serve(data_dir=old, witness=[address])
        assert "example.com/outside" not in await witnessed(rolled_back)
        assert rolled_back.service.audit.witnessing.is_forked
    finally:
        process.terminate()
        await process.wait()


@pytest.mark.long
async def test_an_outside_client_gets_cosignatures_from_tenures_witness(outside_witness, serve, witness, log, tmp_path):
    copy, ours = disk_image(tmp_path / "data", tmp_path / "copy"), await witness(log)

    async def submitted(server, *, leaves):
        for _ in range(leaves):
            checkpoint = await witnessed(server)
        words = outside_witness.with_name("python"), "-c", OUTSIDE_CLIENT, ours.url, ours.key, server.url, checkpoint
        return size_of(checkpoint), await run(*words, check=False)

    server, fork = await serve(), await serve(data_dir=copy)
    for _ in range(2):  # the second client must learn from a 409 which size the witness has
        size, result = await submitted(server, leaves=3)
        assert result.stdout.startswith(f"— {ours.key.name} "), result.stderr
        assert ours.head(log).size == size
    assert "witness answered 422" in (await submitted(fork, leaves=size + 1))[1].stderr
    assert ours.head(log).size == size
