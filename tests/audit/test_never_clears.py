"""Whatever is done to the evidence, no answer clears a tenant for a time in which it was affected (A8)."""

import random
import shutil
from collections import Counter

import pytest

from tenure.engine.audit.queries import pages, requests
from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.tenant import reached, report
from tenure.engine.audit.retention.snapshot import take_snapshot
from tenure.engine.audit.times.clock import from_iso
from tenure.engine.audit.times.period import Period
from tenure.gateway.reports import notice
from tenure.ops.drill.traffic import TENANTS
from tenure.ops.settings import Settings
from tenure.ops.storage.inquiries import open_inquiry
from tests.support import damage
from tests.support.archives import archive, expire, use_small_segments
from tests.support.history import History
from tests.support.incidents import disk_image, tamper


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    history = History(tmp_path_factory.mktemp("history"))
    (history.folder / "snapshot").mkdir()
    with opened(history.folder / "data") as inquiry:
        take_snapshot(inquiry, history.folder / "snapshot")
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_small_segments(monkeypatch, 200)
        archived = disk_image(history.folder / "data", history.folder / "archived")
        assert archive(Settings(data_dir=archived), history.end - (history.end - history.start) // 8).segments
        expired = disk_image(archived, history.folder / "expired")
        assert expire(Settings(data_dir=expired), (history.start + history.end) // 2).segments
    return history


def opened(folder):
    return open_inquiry(Settings(data_dir=folder), "test")


def random_period(history, chance, margin=0):
    """Its bounds are often a request's own first or last millisecond, or the one beside that."""
    edges = [time for request in history.requests.values() for time in (request.started, request.ended)]
    times = {min(history.end, chance.choice(edges) + chance.randint(0, 1)) for _ in range(2)}
    times |= {history.start - margin, history.end + margin}
    since, until = sorted(chance.sample(sorted(times), 2))
    return Period(chance.choice([None, since, since]), chance.choice([None, until, until]))


def leaks(history, period, tenant):
    return {request.id for request in history.incidents(period, tenant) if request.verdict == "exposed"}


def check_nobody_is_cleared_falsely(history, inquiry, period, tenant):
    """Returns the status of the tenant's notice."""
    answer = report(inquiry, period, tenant)
    cleared = [Period(from_iso(part["from"]), from_iso(part["through"]) + 1) for part in answer["cleared"]]
    for part in cleared:
        assert history.incidents(part, tenant) == [], answer
    if answer["status"] == "not_affected":  # then all that was asked about is cleared, and a missing bound is named
        [part] = cleared
        assert (period.since or part.since, period.until or part.until) == part
        assert answer["cleared"][0]["through"] in notice.markdown(answer).split("\n\n")[1]
    assert ("not affected" in notice.markdown(answer)) == (answer["status"] == "not_affected")

    for whom in (None, tenant):
        count = affected(inquiry, period, tenant=whom)
        evidence, found = count["evidence"], {response["request_id"] for response in count["responses"]}
        assert found or not (count["complete"] and evidence["uncovered"])
        if count["complete"] and not evidence["uncovered"]:
            asked = Period(period.since, period.until or from_iso(evidence["covers"]["through"]) + 1)
            assert leaks(history, asked, whom) <= found <= leaks(history, period, whom), count
    disclosure = reached(inquiry, period, tenant)
    if disclosure["complete"] and not disclosure["requests"]:
        asked = Period(period.since, period.until or from_iso(disclosure["evidence"]["covers"]["through"]) + 1)
        assert {r.tenant for r in history.incidents(asked, tenant)} <= {tenant}, disclosure
    return answer["status"]


@pytest.mark.parametrize(
    "seeds",
    [range(12), *(pytest.param(range(n, n + 372), marks=pytest.mark.long) for n in range(12, 1500, 372))],
    ids=str,
)
def test_no_damage_makes_an_answer_clear_a_tenant_who_was_affected(history, tmp_path, seeds):
    statuses = Counter(affected=0, not_affected=0, undetermined=0)
    for seed in range(seeds.start, seeds.stop + 100):  # how soon anyone is cleared depends on the history's timing
        if seed not in seeds and min(statuses.values()) > 0:
            break
        chance, folder = random.Random(seed), tmp_path / "damaged"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(history.folder / chance.choice(["data", "snapshot", "archived", "expired"]), folder)
        (folder / "serve.lock").touch()  # it says that no server runs here, so none is waited for
        harms = chance.choices(damage.KINDS, k=chance.choice([1, 1, 2, 3]))
        try:
            for harm in harms:
                harm(folder, history, chance)
            with opened(folder) as inquiry:
                for _ in range(3):
                    period, tenant = random_period(history, chance, chance.choice([0, 9999])), chance.choice(TENANTS)
                    statuses[check_nobody_is_cleared_falsely(history, inquiry, period, tenant)] += 1
        except BaseException as error:
            error.add_note(f"Seed {seed}: {', '.join(harm.__name__ for harm in harms)}")
            raise
    assert min(statuses.values()) > 0


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ("audit_requests", "started"),
        ("audit_outcomes", "time"),
        ("audit_deliveries", "time"),
        ("audit_pages", "time"),
        ("audit_workers", "page_size"),
        ("audit_links", "last_seq"),
    ],
)
def test_text_in_place_of_a_number_leaves_every_question_with_an_incomplete_answer(history, tmp_path, table, column):
    folder, ever = shutil.copytree(history.folder / "data", tmp_path / "data"), Period()
    tamper(folder, f"UPDATE {table} SET {column} = 'x' WHERE chain > 0;")
    with opened(folder) as inquiry:
        answers = [
            affected(inquiry, ever),
            requests.find(inquiry, ever),
            page := pages.page(inquiry, ever, "decode", 0),
            *(requests.request(inquiry, request.id) for request in history.incidents(ever)[:2]),
            *(ask(inquiry, ever, tenant) for ask in (report, reached) for tenant in TENANTS[1::2]),
        ]
    assert not any(answer["complete"] for answer in answers)
    assert page["holders"]
    assert not any(holder["clean_when_taken"] for holder in page["holders"])


def test_a_leak_whose_outcome_was_removed_is_not_counted_after_its_boot(history, tmp_path):
    folder = shutil.copytree(history.folder / "data", tmp_path / "data")
    first, *_, last = sorted(history.incidents(Period()), key=lambda request: request.started)
    tamper(folder, "DELETE FROM audit_outcomes WHERE chain = (SELECT min(chain) FROM audit_outcomes);")
    with opened(folder) as inquiry:
        later, earlier = Period(last.started), Period(first.ended, first.ended + 1)
        assert {row["request_id"] for row in affected(inquiry, later)["responses"]} == leaks(history, later, None)
        assert not affected(inquiry, earlier)["complete"]


@pytest.mark.parametrize("source", ["data", "snapshot", "archived"])
def test_an_undamaged_log_gives_the_exact_answer_for_any_period_inside_it(history, tmp_path, source):
    chance, statuses = random.Random(source), Counter()
    with opened(shutil.copytree(history.folder / source, tmp_path / source)) as inquiry:
        for number in range(300):  # how many periods hold no leak depends on how the history's requests overlapped
            if number >= 30 and min(statuses["affected"], statuses["not_affected"]) > 5:
                break
            period, tenant = random_period(history, chance), chance.choice(TENANTS)
            for whom in (None, tenant):
                answer = affected(inquiry, period, tenant=whom)
                assert (answer["complete"], answer["evidence"]["uncovered"]) == (True, [])
                assert {response["request_id"] for response in answer["responses"]} == leaks(history, period, whom)
            status = report(inquiry, period, tenant)["status"]
            assert status == ("affected" if history.incidents(period, tenant) else "not_affected")
            statuses[status] += 1
    assert min(statuses["affected"], statuses["not_affected"]) > 5
