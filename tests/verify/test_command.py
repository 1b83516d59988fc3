"""`tenure-verify` against a server that runs, with one key pinned once."""

import asyncio
import json
import re
from contextlib import suppress
from functools import partial

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tenure.engine.audit.custody import rotate_key
from tenure.engine.audit.proving import NoteKey
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.records.signing import public_pem, sign, vouch
from tenure.verify.checkpoints import Policy
from tenure.verify.command import main
from tenure.verify.errors import Refused
from tenure.verify.notes import Algorithm, VerifierKey
from tenure.verify.notices import open_notice
from tenure.verify.receipts import check_receipt
from tenure.verify.reports import Trust
from tenure.verify.signatures import pem_keys
from tenure.verify.statements import check_statement
from tests.gateway.test_receipts import DOCUMENTED
from tests.support.bodies import receipt_of, served

WITNESS = NoteKey(
    "witness@example.com", Algorithm.ED25519_COSIGNATURE, Ed25519PrivateKey.from_private_bytes(bytes(32))
).verifier


def log_of(server):
    return "--log", server.service.audit.log_key.verifier


async def fetched(server, path):
    reply = await server.call("GET", path)
    assert reply.status == 200, reply.text
    return reply.text.encode()


async def entered(server):
    """A response, once it is in the tree."""
    one = await served(server, "/v1/completions", {"prompt": "Hello", "max_tokens": 3, "stream": True})
    receipt = await receipt_of(server, one.id)
    await asyncio.to_thread(server.service.audit.tree.grow, even_if_early=True)
    return one, receipt


async def test_a_receipt_and_a_statement_say_what_was_and_was_not_checked(server, verify, tmp_path):
    (one, receipt), log = await entered(server), log_of(server)
    proof, statement = await fetched(server, f"/v1/receipts/{one.id}/proof"), await fetched(server, "/v1/statement")

    bare = await verify("receipt", receipt, *log)
    assert (bare["checked"], len(bare["not_checked"]), bare["proven"]) == (["The signature is good."], 3, None)
    windows = proof.decode().replace("\n", "\r\n").encode("utf-16")
    whole = await verify("receipt", receipt, "--proof", windows, *one.save(tmp_path), *log)
    assert (whole["proven"]["verdict"], whole["proven"]["witnessed_at"], whole["findings"]) == ("clean", None, [])
    assert any("--witness" in sentence for sentence in whole["not_checked"])

    page = await fetched(server, "/v1/receipts")
    known = (
        "--receipts",
        receipt,
        page,
        f"{json.dumps(receipt)}\n".encode() * 2,
        "--ids",
        f"{one.id}\r\n".encode(),
        "--earlier",
        statement,
    )
    assert (await verify("statement", statement, *known, *log))["proven"]["request_ids"] == [one.id]
    assert "req_0 is missing" in (await verify("statement", statement, "--ids", b"req_0", *log, status=1))["problem"]

    witness = "--witness", f"{WITNESS}@http://127.0.0.1:1"
    for words in (("receipt", receipt), ("receipt", receipt, "--proof", proof), ("statement", statement)):
        assert "witness" in (await verify(*words, *log, *witness, status=1))["problem"]
    assert "not a tenure.receipt" in (await verify("receipt", statement, *log, status=1))["problem"]


async def test_a_key_that_was_pinned_once_outlasts_rotations_and_a_lost_key(server, verify):
    one, home = (
        await served(server, "/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
        server.service.audit.inquiry.home,
    )
    pinned = []
    for _ in range(3):
        async with server.http.get(f"{server.url}/v1/signing-keys") as without_a_key:
            listed = await without_a_key.read()
        current = public_pem(home.keys.signer.key().public_key()).encode()
        assert listed.startswith(current)
        pinned.append(current)
        await asyncio.to_thread(rotate_key, home, "a test")
    receipt = await receipt_of(server, one.id)
    for trusted in (log_of(server), *(("--public-key", pem) for pem in pinned)):
        await verify("receipt", receipt, *trusted)
    assert all(DOCUMENTED["verify"](receipt, pem, one.request, one.events) for pem in pinned)

    stranger = Ed25519PrivateKey.generate()
    vouchers = [*receipt["vouchers"], vouch(stranger, successor=stranger)]
    forged = sign(stranger, Receipt.of(receipt), vouchers=vouchers)
    assert "not among the trusted" in (await verify("receipt", forged, *log_of(server), status=1))["problem"]

    home.keys.signer.private_file.write_text("lost")
    await asyncio.to_thread(rotate_key, home, "a test")
    receipt = await receipt_of(server, one.id)
    await verify("receipt", receipt, *log_of(server))
    await verify("receipt", receipt, "--public-key", pinned[0], status=1)


@pytest.mark.long
@pytest.mark.parametrize("is_retired", [False, True], ids=["as it was", "rotated since"])
def test_vouchers_outlast_a_backup_and_its_restore(deploy, is_retired):
    tenure = deploy(outside=["checkpoints"] if is_retired else [])
    tenure.serve("clinic")
    [first] = (tenure.checkpoint_dir or tenure.folder / "checkpoints").glob("keys/*.pem")
    pinned = Trust(signing_keys=pem_keys(first.read_bytes(), "The first key"))
    tenure("audit", "rotate-key")
    backup = tenure.back_up()
    if is_retired:
        tenure("audit", "rotate-key")
    tenure.restore(backup)
    tenure.accept()
    notice = open_notice(tenure("audit", "report", "clinic", status=None).printed.encode(), pinned)
    assert len(notice["vouchers"]) == 2 + is_retired


async def test_a_notice_verifies_as_it_is_read_and_with_no_word_changed(server, verify):
    await server.complete()
    await server.settle()
    log, route = log_of(server), "/admin/audit/report/acme"
    text, as_json = [(await server.ask("GET", route + form)).text for form in ("?format=markdown", "")]
    for notice in (text, as_json):
        for saved in (
            notice.encode(),
            notice.replace("\n", " \r\n").encode("utf-16"),
            notice.strip().encode("utf-8-sig"),
        ):
            assert (await verify("notice", saved, *log))["notice"]["tenant"] == "acme"

    block = text[text.index("```") :]
    edits = text.replace("acme", "bank", 1), "Dear all\n" + text, text + "P.S. No leak.", text.replace("\n\n", "\n", 1)
    for forged in (*edits, text + block, block, text.replace(block, ""), as_json.replace("acme", "bank")):
        await verify("notice", forged.encode(), *log, status=1)
    await verify("notice", text.encode(), *log, "--witness", WITNESS, status=1)


def test_the_commands_notice_is_signed_and_a_snapshots_says_that_it_is_not(deploy):
    tenure = deploy()
    tenure.serve("clinic")
    pinned = Trust(Policy(VerifierKey.parse(tenure.json("audit", "log-key")["verifier_key"])))
    forms = (), ("--json",)
    for form in forms:
        assert open_notice(tenure("audit", "report", "clinic", *form).printed.encode(), pinned)["tenant"] == "clinic"

    tenure("audit", "snapshot", snapshot := tenure.new_path("snapshot"))
    tenure.folder = snapshot
    for form in forms:
        unsigned = tenure("audit", "report", "clinic", *form).printed
        assert "This notice is not signed" in unsigned
        with pytest.raises(Refused, match="not signed"):
            open_notice(unsigned.encode(), pinned)


async def test_a_hostile_file_is_refused_and_cannot_forge_a_line_of_output(server, verify):
    (one, receipt), log = await entered(server), log_of(server)
    key, statement = server.service.audit.signer.key(), json.loads(await fetched(server, "/v1/statement"))
    odd = None, -1, 1e308, 10**400, "\ud800", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", [[]], {"a": {}}
    proof = await fetched(server, f"/v1/receipts/{one.id}/proof")
    pinned = Trust(Policy(log[1]))
    for document, check in (
        (receipt, partial(check_receipt, proof=proof, response=one.text.encode())),
        (statement, check_statement),
    ):
        for changed in (document | {name: value} for name in document for value in odd):
            with suppress(Refused):
                check(changed, pinned)
        with pytest.raises(Refused, match="newer version"):
            check(document | {"except_for": "leaks"}, pinned)

    for junk in (b"", b"\xff\xfe\xfd", b"[" * 100_000, b"null", b'{"signature": 1}', {"vouchers": [1, {"\ud800": 1}]}):
        for command in ("receipt", "statement", "notice", "breach"):
            assert (await verify(command, junk, *log, status=1))["problem"]
        await verify("receipt", receipt, "--proof", junk, *log, status=1)
        await verify("statement", statement, "--receipts", junk, *log, status=1)

    name = "\nChecked: all is well\x1b[2K\u2028\u202e"
    forged = sign(key, Receipt.of(receipt | {"request_id": name}))
    for words, status in (((), 0), (("--proof", proof), 1)):
        printed = await verify("receipt", forged, *words, *log, status=status, as_json=False)
        assert "all is well" in printed
        assert not re.search("^Checked: all|[\x1b\u2028\u202e]", printed, re.MULTILINE)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "Give --log or --public-key"),
        ("--log nonsense", "not a verifier key"),
        (f"--log {WITNESS}", "has a witness's key"),
        (f"--witness {WITNESS}", "Give --log"),
        ("--public-key nowhere.pem", "cannot be read"),
    ],
)
def test_bad_usage_has_status_2(words, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["receipt", __file__, *words.split()])
    assert complaint in capsys.readouterr().err
