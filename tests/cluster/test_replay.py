"""Replay across chains, on logs written by hand. Pages have four slots."""

import pytest
from msgspec.structs import asdict

from tenure.engine.audit.archive.reader import Archive
from tenure.engine.audit.evidence.checkpoints import CheckpointFolder, CheckpointWriter
from tenure.engine.audit.evidence.secret_keys import Signer
from tenure.engine.audit.log import control
from tenure.engine.audit.log.store import log_id, read_head, write_link
from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.inquiry import Inquiry
from tenure.engine.audit.records.actions import Member
from tenure.engine.audit.records.facts import (
    AfterFact,
    DeliveryFact,
    Head,
    Kind,
    OutcomeFact,
    PageFact,
    PoolFact,
    Record,
    RequestFact,
)
from tenure.engine.audit.replay.integrity import CursorSigner
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.period import Period
from tests.support.databases import open_chain

GATEWAY, DECODE, PREFILL = 1, 2, 3
CLOCKS = {GATEWAY: 5000, DECODE: 10**12, PREFILL: 0}
VICTIM, READER = 11, 12


def page(kind, worker, request, slots=4, **more):
    return PageFact(int(kind), worker, request, 0, 0, request, 0, 1, request, 0, slots, 0, **more)


def links(sent):
    """The victim's page is not scrubbed, and `sent` of the reader's four slots are transferred into it."""
    gateway, decode, prefill = (
        [],
        [[PoolFact(DECODE, "d", "decode", 1, 4, "f")]],
        [[PoolFact(PREFILL, "p", "prefill", 1, 4, "f", "a")]],
    )

    def after(chain, own):
        return AfterFact(chain, sum(map(len, own)))

    for key, tenant, slots in ((VICTIM, "a", 4), (READER, "b", sent)):
        gateway.append([RequestFact(key, f"req_{key}", 0, tenant, "key", None, None, "m", 4)])
        decode.append([after(GATEWAY, gateway), page(Kind.ALLOCATE, DECODE, key)])
        gateway.append([after(DECODE, decode)])
        computed = [page(kind, PREFILL, key) for kind in (Kind.ALLOCATE, Kind.WRITE, Kind.READ)]
        prefill.append(
            [
                after(GATEWAY, gateway),
                *computed,
                page(Kind.SEND, PREFILL, key, slots, transfer=key),
                page(Kind.RELEASE, PREFILL, key),
            ]
        )
        received = page(Kind.RECEIVE, DECODE, key, slots, transfer=key, source=0)
        decode.append(
            [after(PREFILL, prefill), received, page(Kind.READ, DECODE, key), page(Kind.RELEASE, DECODE, key)]
        )
        gateway.append([after(DECODE, decode), DeliveryFact(key, key, 0, 0), OutcomeFact(key, "completed", None, 1, 1)])
    return {GATEWAY: gateway, DECODE: decode, PREFILL: prefill}


@pytest.fixture
def inquiry(any_database, tmp_path):
    with control.change(any_database, "test") as change:
        open_chain(change, cluster="one")
        for pool in ("decode", "prefill"):
            open_chain(change, cluster="one", worker=asdict(Member(pool, pool, None, "localhost", 0, 0, 0, 0, {})))
    folder = CheckpointFolder(tmp_path)
    return Inquiry(
        any_database, folder, Archive(tmp_path / "archive", folder.public_keys), "test", CursorSigner(None, dict)
    )


def stop_and_sign(inquiry):
    """As the gateway does when it shuts down. The workers outlive it."""
    signer = Signer(inquiry.checkpoints.path / "signing.key", inquiry.checkpoints.key_folder)
    signer.rotate()
    with control.change(inquiry.database, "test") as change:
        change.close_chain(read_head(change.connection, GATEWAY))
        heads, log = [read_head(change.connection, chain) for chain in (0, *CLOCKS)], log_id(change.connection)
    CheckpointWriter(inquiry.checkpoints, signer, log, GATEWAY, inquiry.checkpoints.path / "spare").write(
        now_ms(), heads
    )


def commit(inquiry, chain, batches):
    with inquiry.database.write() as connection:
        head = read_head(connection, chain)
        for facts in batches:
            head = write_link(
                connection, head, [Record(head.seq + n, CLOCKS[chain], f) for n, f in enumerate(facts, 1)]
            )
    return head


@pytest.mark.parametrize(("sent", "leaked"), [(4, []), (1, ["req_12"])])
@pytest.mark.parametrize("order", [(1, 2, 3), (3, 2, 1), (2, 1, 3)])
def test_verdicts_depend_on_no_clock_and_not_on_which_commits_are_seen_first(inquiry, order, sent, leaked):
    for chain in order:
        commit(inquiry, chain, links(sent)[chain])
        answer = affected(inquiry, Period())
        if chain != order[-1]:
            assert (answer["complete"], answer["verdicts"]["clean"], answer["verdicts"]["unknown"]) == (False, 0, 0)

    stop_and_sign(inquiry)
    answer = affected(inquiry, Period())
    assert (answer["complete"], [response["request_id"] for response in answer["responses"]]) == (True, leaked)
    assert (answer["verdicts"]["clean"], answer["source_tenants"]) == (2 - len(leaked), ["a"] * len(leaked))
    assert inquiry.verify()["problems"] == []


def test_a_workers_missing_facts_make_verdicts_unknown_and_never_clean(inquiry):
    log = links(4)
    for chain in (GATEWAY, DECODE):
        commit(inquiry, chain, log[chain])
    with control.change(inquiry.database, "test") as change:
        change.close_chain(Head(PREFILL), fenced=True)
    stop_and_sign(inquiry)
    answer = affected(inquiry, Period())
    assert (answer["complete"], answer["verdicts"]["unknown"]) == (False, 2)
    assert "of chain 3, which is missing" in inquiry.verify()["problems"][0]
