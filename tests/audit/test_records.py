"""Every stored document has a type, which keeps its stored shape and refuses what it does not know."""

import hashlib
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tenure.engine.audit import control, questions, switch
from tenure.engine.audit.archive.reader import Archive
from tenure.engine.audit.evidence.checkpoints import CheckpointFolder
from tenure.engine.audit.log.store import append_facts
from tenure.engine.audit.receipts import documents
from tenure.engine.audit.records.actions import ChainClosed, HoldReleased, KeyRevoked, ModelIdentity
from tenure.engine.audit.records.chain import CONTROL_CHAIN, extend
from tenure.engine.audit.records.core_notes import CoreNote
from tenure.engine.audit.records.facts import Head, Note, Record, note
from tenure.engine.audit.records.signing import check_signature, sign
from tenure.engine.audit.records.stored import Stored
from tenure.engine.audit.replay.integrity import CursorSigner
from tenure.engine.audit.times.period import Period
from tenure.verify.errors import BadSignature
from tenure.verify.signatures import key_id_of
from tests.support.databases import made_up_note, open_chain

HERE = Path(__file__).parent


def types_under(base):
    return [each for child in base.__subclasses__() for each in (child, *types_under(child))]


KINDS = {each.kind: each for each in [*types_under(Stored), *types_under(CoreNote)]}


def log_from_the_future(database, kind, **detail):
    """Appends a record whose link is sound, but which has a field that this release does not know."""
    with control.change(database, "test") as change:
        return append_facts(change.connection, CONTROL_CHAIN, [made_up_note(kind, **detail, except_for="x")]).seq


def test_no_two_types_have_one_kind():
    assert len(KINDS) == len(types_under(Stored) + types_under(CoreNote))


def test_no_kind_and_no_field_that_was_ever_stored_has_been_renamed():
    lines = (HERE / "stored_kinds.txt").read_text().splitlines()
    logged = {kind for kind, type_ in KINDS.items() if ".records." in type_.__module__ and not type_.__subclasses__()}
    unlisted = logged - {line.split()[0] for line in lines}
    assert not unlisted, "Give each a line in stored_kinds.txt: its kind, and then its fields."
    for line in lines:
        kind, *fields = line.split()
        assert set(fields) <= {field.encode_name for field in msgspec.inspect.type_info(KINDS[kind]).fields}, kind


@pytest.mark.parametrize("release", ["format_1", "format_2"])
def test_every_note_of_an_earlier_format_is_read_whole(release, tmp_path):
    for archive in (HERE.parent / "releases" / release).glob("*.tar.xz"):
        with tarfile.open(archive) as tar:
            tar.extractall(tmp_path / archive.name, filter="data")
    notes = []
    for file in tmp_path.rglob("tenure.db"):
        with closing(sqlite3.connect(file)) as connection:
            notes += connection.execute("SELECT kind, detail FROM audit_notes")
    for dump in (file.read_text() for file in tmp_path.rglob("dump.sql")):
        rows = dump.partition("COPY public.audit_notes")[2].partition("\n\\.")[0].splitlines()[1:]
        notes += [(row.split("\t")[3], row.split("\t")[-1].replace("\\\\", "\\")) for row in rows]
    assert {"worker_added", "chain_opened", "tenant_created"} <= {kind for kind, _ in notes}
    for kind, text in notes:
        stored = json.loads(text)
        read = KINDS[kind].parse(text) if issubclass(KINDS[kind], CoreNote) else KINDS[kind].of(stored)
        written = json.loads(json.dumps(read.fields()))
        if stored.get("worker") and kind == "chain_opened":
            written["worker"] = {name: written["worker"][name] for name in stored["worker"]}
        assert {name: written[name] for name in stored} == stored


@pytest.mark.parametrize(
    "text",
    ["[", "[]", "null", "{}", '{"key_id": 1}', '{"key_id": "k", "until": 1}', '{"key_id": "k", "version": 2}', b"\xff"],
)
def test_a_type_refuses_what_it_does_not_know(text):
    assert KeyRevoked.read('{"key_id": "k"}') == KeyRevoked("k")
    assert KeyRevoked.read(text) is None


def test_a_signature_does_not_make_an_unknown_field_acceptable():
    key = Ed25519PrivateKey.generate()
    signed = sign(key, documents.Statement("t", None, None, 0, {}, [], "", None, [], [], True, {}, ""), except_for="x")
    with pytest.raises(BadSignature, match="needs a newer version"):
        check_signature(json.dumps(signed), {key_id_of(key.public_key()): key.public_key()}, documents.Statement)


def test_a_link_hashes_text_beyond_ascii_as_escapes():
    facts = Note("k", "é\x7f😀", None, "{}"), note(HoldReleased("é"))
    text = (
        rf'''[1,7,0,"{"0" * 64}",[[1,5,"notes",["k","\u00e9\u007f\ud83d\ude00",null,"{{}}"]],'''
        r"""[2,5,"notes",["hold_released",null,null,"{\"name\": \"\\u00e9\"}"]]]]"""
    )
    records = [Record(seq, 5, fact) for seq, fact in enumerate(facts, 1)]
    assert extend(Head(7), records).hash == hashlib.sha256(text.encode()).hexdigest()


def test_a_hold_that_cannot_be_read_keeps_everything_until_it_is_released(database):
    seq = log_from_the_future(database, "hold_placed", name="case", period=[1, 2], reason="")
    log_from_the_future(database, "hold_released", name=f"record {seq}")
    with control.change(database, "test") as change:
        [hold] = control.active_holds(change.connection).values()
        assert hold.period == (None, None)
        control.release_hold(change, hold.name)
        assert not control.active_holds(change.connection)


def test_a_disabling_that_cannot_be_read_stops_every_model_until_it_is_enabled(database):
    log_from_the_future(database, "model_disabled", model="one", reason="a leak")
    log_from_the_future(database, "model_enabled", model=None, reason=None)
    other = ModelIdentity(("other",), "other")
    with control.change(database, "test") as change:
        assert "cannot be read" in switch.disablings_of(change.connection, other)[0].reason
        switch.enable(change, None)
        assert not switch.disablings_of(change.connection, other)


@pytest.mark.parametrize(
    "kind",
    ["chain_opened", "clock_stepped", "evidence_lost", "backup_restored", "reproduction_differed", "key_revoked"],
)
def test_a_record_that_an_answer_relies_on_and_cannot_read_is_damage(database, tmp_path, kind):
    seq = log_from_the_future(database, kind)
    archive = Archive(tmp_path / "archive", dict)
    inquiry = questions.Inquiry(database, CheckpointFolder(tmp_path), archive, "test", CursorSigner(None, dict))
    [problem] = inquiry.verify()["problems"]
    assert f"record {seq} ({kind}) was altered, or needs a newer version" in problem
    uncovered = questions.affected(inquiry, Period())["evidence"]["uncovered"]
    assert any(gap["responses_may_be_missing"] and not (gap["since"] or gap["until"]) for gap in uncovered)


def test_a_close_that_is_retried_is_logged_once(database):
    with control.change(database, "test") as change:
        heads = [open_chain(change), open_chain(change)]
        for head in heads * 2:
            change.close_chain(head)
        closed = [entry.detail.chain for entry in control.entries(change.connection, ChainClosed)]
    assert closed == [head.chain for head in heads]
