"""What the log's answers say when one tenant's adapter has served another."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tenure.engine.adapters.layers import AdaptableLayers
from tenure.engine.audit.queries import pages, requests
from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.sql import run_sql
from tenure.engine.audit.queries.tenant import reached, report
from tenure.engine.audit.receipts.issuing import statement
from tenure.engine.audit.times.clock import from_iso
from tenure.engine.audit.times.period import Period
from tenure.gateway.reports.notice import markdown
from tenure.ops.commands import answers
from tenure.ops.drill import broken
from tenure.ops.drill.stage import staged
from tenure.ops.drill.traffic import SMALL, TENANTS, AdapterTraffic
from tenure.ops.loading.weightless import load_weightless
from tenure.ops.settings import Settings
from tests.support.archives import archive, ask, every_answer, expire, problems, use_small_segments
from tests.support.entries import entered, registrar_of
from tests.support.incidents import disk_image, small_pools, tamper

SENDERS = ["clinic"] * 12 + ["bank", "clinic", "school"]  # the clinic's adapter is loaded once, and serves them all
EXPOSURES = "SELECT tenant, source_request_id, source_tenant, source_adapter FROM exposures ORDER BY tenant"


def stage_leak(data_dir, database_url=None):
    settings = small_pools(data_dir, database_url)
    shapes = {f"model.layers.3.feed_forward.w{number}": (64, 64) for number in (1, 2, 3)}
    loaded = replace(load_weightless(settings, SMALL.window), adaptable=AdaptableLayers.of(shapes, {}, (), None))
    traffic, guards = AdapterTraffic(loaded.vocabulary, SMALL, 0), broken.only("G5", namespace=broken.OneAdapterName)

    async def run():
        async with staged(settings, loaded, guards, TENANTS, traffic.adapters) as stage:
            for tenant in SENDERS:
                await stage.send(traffic.ordinary(tenant))
        return [reply.request_id for reply in stage.replies]

    digests = {tenant: adapter.digest for tenant, adapter in traffic.adapters.items()}
    return SimpleNamespace(settings=settings, ids=asyncio.run(run()), digests=digests)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return stage_leak(tmp_path_factory.mktemp("leak"))


@pytest.fixture
def leak(original, tmp_path):
    settings = Settings(data_dir=disk_image(original.settings.data_dir, tmp_path / "data"))
    return SimpleNamespace(**vars(original) | {"settings": settings})


@pytest.mark.parametrize("database_url", ["sqlite", pytest.param("postgresql", marks=pytest.mark.long)], indirect=True)
def test_the_owner_of_a_leaked_adapter_is_its_source_and_is_told(tmp_path, database_url):
    leak = stage_leak(tmp_path, database_url)
    settings, digest = leak.settings, leak.digests["clinic"]
    for tenant in (None, "clinic"):
        answer = ask(settings, affected, Period(), tenant=tenant)
        assert [(r["tenant"], r["source_tenants"]) for r in answer["responses"]] == [
            ("bank", ["clinic"]),
            ("school", ["clinic"]),
        ]
    rows = [list(row.values()) for row in ask(settings, run_sql, EXPOSURES)["rows"]]
    assert rows == [["bank", None, "clinic", digest], ["school", None, "clinic", digest]]
    [adapter] = ask(settings, reached, Period(), "clinic")["adapters"]
    assert (adapter["adapter"], [to["tenant"] for to in adapter["recipients"]]) == (digest, ["bank", "school"])

    notices = {tenant: ask(settings, report, Period(), tenant) for tenant in ("clinic", "bank", "law-firm")}
    assert [notice["status"] for notice in notices.values()] == ["affected", "affected", "not_affected"]
    ours, theirs = (markdown(notices[tenant]) + str(notices[tenant]) for tenant in ("clinic", "bank"))
    assert ("**You were affected.**" in ours, digest in ours, "bank" in ours) == (True, True, False)
    assert ("clinic" in theirs, digest in theirs) == (False, False)
    signed = ask(settings, statement, Period(), "clinic", None)
    assert (signed.data_reached_others, signed.disclosed_adapters) == (True, (digest,))
    with registrar_of(settings) as grow:
        grow(), grow()
    began = [from_iso(response["started_at"]) for response in answer["responses"]]
    uses = [[(use.adapter, use.started) for use in entered(settings, name).adapters] for name in ("clinic", "bank")]
    assert (sorted(uses[0]), uses[1]) == ([(digest, time) for time in began], [])
    before = Period(until=from_iso(answer["responses"][0]["started_at"]))
    assert ask(settings, report, before, "clinic")["status"] == "not_affected"


def test_a_request_and_a_page_show_the_adapter_that_was_really_used(leak, capsys):
    told = ask(leak.settings, requests.request, leak.ids[-1])
    [source] = told["sources"]
    assert (told["adapter"], source["source_adapter"]) == (leak.digests["school"], leak.digests["clinic"])
    writer = {"writer": "adapter", "adapter": leak.digests["clinic"], "tenant": "clinic", "slots": 1}
    assert [page["written_by"] for page in told["pages"] if page["cache_group"] == "adapters"] == [[writer]] * 2
    holders = [
        h for h in ask(leak.settings, pages.page, Period(), "decode", 0)["holders"] if h["cache_group"] == "adapters"
    ]
    assert [(h["tenant"], h["shared"]) for h in holders] == [("clinic", False), *((name, True) for name in SENDERS)]
    assert all(holder["scrubbed_at"] for holder in holders)
    answers.show_request(told)
    answers.show_reached(ask(leak.settings, reached, Period(), "clinic"))
    shown = capsys.readouterr().out
    assert ("adapter of clinic" in shown, "bank, school" in shown) == (True, True)


@pytest.mark.long
def test_an_adapter_is_followed_after_the_records_of_its_loading_are_archived_and_have_expired(leak, monkeypatch):
    use_small_segments(monkeypatch, records=100)
    settings = leak.settings
    ask(settings, affected, Period(), rebuild=True)
    before, exposures = every_answer(settings, leak.ids[-2:], ["clinic"]), ask(settings, run_sql, EXPOSURES)["rows"]
    archive(settings, from_iso(ask(settings, requests.request, leak.ids[-4])["started_at"]))
    assert every_answer(settings, leak.ids[-2:], ["clinic"]) == before
    assert expire(settings).segments
    loads = "SELECT * FROM page_events WHERE cache_group = 'adapters' AND kind = 'write'"
    assert ask(settings, run_sql, loads)["rows"] == []
    tamper(
        settings.data_dir,
        "".join(f"DELETE FROM replay_{t};" for t in ("cursors", "verdicts", "exposures", "waypoints")),
    )
    assert (ask(settings, run_sql, EXPOSURES)["rows"], problems(settings)) == (exposures, [])
    assert ask(settings, requests.request, leak.ids[-2])["verdict"] == "clean"


def test_an_owner_that_is_edited_out_of_the_findings_is_not_cleared(leak):
    ask(leak.settings, affected, Period())
    tamper(
        leak.settings.data_dir, "UPDATE replay_exposures SET adapter_tenant = NULL, adapter = NULL;", stealthily=True
    )
    assert ask(leak.settings, statement, Period(), "clinic", None).status != "not_affected"
