"""A whole incident in a browser, by keyboard alone."""

import csv
import http.server
import json
import re
import tarfile
import threading

import pytest
from playwright.sync_api import expect

from tenure.engine.audit.log import control
from tenure.engine.audit.queries.requests import find
from tenure.engine.audit.records.actions import ReproductionDiffered
from tenure.engine.audit.replay.state import Verdict
from tenure.engine.audit.times.period import Period
from tenure.gateway.tenancy import accounts
from tenure.ops.storage.opening import open_database
from tests.support.archives import archive, ask
from tests.support.browser import alert, downloaded, expect_error_beside, inspect, press, sign_in, tab_to, type_into
from tests.support.incidents import small_pools, stage_incident, tamper
from tests.support.processes import Command

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def count(page):
    return page.locator(".finding .tile strong")


def listed(page):
    return page.locator("tbody").get_by_role("link", name=re.compile("req_"))


@pytest.fixture
def staged(tmp_path, database_url):
    return stage_incident(tmp_path / "data", database_url, waves=20)


@pytest.mark.parametrize("database_url", [pytest.param("sqlite", marks=pytest.mark.long), "postgresql"], indirect=True)
def test_an_auditor_follows_the_runbook_on_a_running_server(staged, deploy, database_url, tmp_path, page):
    deployment = deploy(database_url=database_url)
    page.goto(deployment.console + "#/incident")
    sign_in(page, deployment.keys["auditor"])
    expect(alert(page, "tiny is disabled")).to_contain_text(re.compile("By watchdog, .* was judged"))
    expect(page.get_by_role("button", name="Enable")).to_have_count(0)

    # Count, and export.
    with page.expect_response(re.compile("rebuild=true")):
        press(page, "Replay the whole log")
    expect(count(page)).to_have_text(str(len(staged.leaks)))
    expect(page.locator(".finding")).to_contain_text(re.compile("Period asked.*Evidence covers.*Complete"))
    with downloaded(page, "Export CSV").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["request_id"]: json.loads(row["source_tenants"]) for row in rows} == staged.leaks
    assert all(row["complete"] == "True" and row["covers_through"] > row["ended_at"] for row in rows)
    exported = json.loads(downloaded(page, "Export JSON").read_text())
    assert {row["request_id"] for row in exported["responses"]} == staged.leaks.keys()
    assert exported["evidence"]["covers"]["through"]

    # Notify.
    [source, *_] = next(iter(staged.leaks.values()))
    press(page, f"Notice for {source}", "link")
    expect(count(page)).to_have_text("Affected")
    assert "You were affected" in downloaded(page, "Download the notice").read_text()

    # Preserve.
    press(page, "Log", "link"), press(page, "Verify the log")
    expect(page.get_by_text("records verify")).to_be_visible()
    expect(page.get_by_text("By nobody.")).to_be_visible()
    with tarfile.open(downloaded(page, "Download a snapshot")) as packed:
        packed.extractall(tmp_path, filter="data")
    assert Command(tmp_path / "evidence").json("audit", "affected")["affected_responses"] == len(staged.leaks)

    # Find a response from what a customer knows of it.
    deployment.ask("POST", "/admin/models/enable")
    expect(alert(page, "tiny is disabled")).to_have_count(0)
    (key_id, key), (_, other_key) = (deployment.change(accounts.create_key, source) for _ in range(2))
    by_user = deployment.complete(other_key, user="zoë@example.com").json()["id"]
    by_key = deployment.complete(key).json()["id"]
    by_trace = deployment.complete(other_key, {"traceparent": TRACEPARENT}).json()["id"]
    press(page, "Responses", "link")
    type_into(page, "From (UTC)", "2 hours ago"), type_into(page, "Tenant", "nobody"), press(page, "Find")
    expect_error_beside(page, "Tenant", "no tenant 'nobody'", kept="nobody")
    type_into(page, "Tenant", f" {source} "), press(page, "24 hours")
    expect(page).to_have_url(re.compile(rf"since=24h&tenant={source}$"))
    for label, text, found in (
        ("End user", "zoë@example.com", by_user),
        ("Key id", key_id, by_key),
        ("Trace id", TRACEPARENT, by_trace),
    ):
        type_into(page, label, text), page.keyboard.press("Enter")
        expect(listed(page)).to_have_text([found])
        expect(page.get_by_label(label)).to_be_focused()
        type_into(page, label, "")


def test_a_stored_incident_leads_from_its_count_to_each_response_and_page(incident, stored, page):
    assert archive(incident.settings).segments
    page.goto(stored())
    expect(count(page)).to_have_text(str(len(incident.leaks)))
    assert "key=" not in page.url
    expect(page.locator("nav a")).to_have_text(["Incident", "Responses", "Log", "Usage"])
    cells = page.locator(".matrix td").all_inner_texts()
    assert sum(int(cell or 0) for cell in cells) == sum(map(len, incident.leaks.values()))
    inspect(page, "incident")

    # Each count leads to exactly the responses that it counted, also for one tenant's side of the incident.
    type_into(page, "Tenant", "bank"), page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("tenant=bank"))
    expect(alert(page, "Only the responses of bank")).to_be_visible()
    expect(page.locator(".finding a").first).to_contain_text("exposed")
    for counted, verdict in map(str.split, page.locator(".finding a").all_inner_texts()):
        press(page, f"{counted} {verdict}", "link")
        expect(page.get_by_role("region", name="Matching responses").locator("strong")).to_have_text(counted)
        expect(page.locator("tbody .badge", has_text=verdict)).to_have_count(min(25, int(counted)))
        page.go_back()

    request_id, [source, *_] = next(iter(incident.leaks.items()))
    press(page, "Responses", "link")
    inspect(page, "responses")
    type_into(page, "Response id", request_id), page.keyboard.press("Enter")
    expect(page.locator("section", has_text="Whose data it read")).to_contain_text(source)
    inspect(page, "response")
    page.get_by_role("row").filter(has_text="foreign").get_by_role("link", name="decode-0 page").first.click()
    expect(page.get_by_role("row").filter(has_text="this one")).to_contain_text("not scrubbed")
    inspect(page, "page")

    page.evaluate("hash => location.hash = hash", f"#/notice?tenant={source}")
    expect(count(page)).to_have_text("Affected")
    inspect(page, "notice")
    press(page, "Log", "link")
    expect(page.get_by_text("archived", exact=True).first).to_be_visible()
    type_into(page, "Query", "SELEKT 1"), press(page, "Run")
    expect_error_beside(page, "Query", "The query failed", kept="SELEKT 1")
    type_into(page, "Query", "SELECT verdict, count(*) AS responses FROM responses GROUP BY 1"), press(page, "Run")
    expect(page.get_by_role("cell", name="exposed")).to_be_visible()
    inspect(page, "log")
    assert downloaded(page, "Export CSV").read_text().startswith("verdict,responses")

    page.evaluate("location.hash = '#/response/%'")
    expect(alert(page, "There is no request '%'")).to_be_visible()
    press(page, "Incident", "link")
    expect(count(page)).to_have_text(str(len(incident.leaks)))


def test_a_request_whose_data_reached_others_is_never_green(incident, stored, page):
    requests = ask(incident.settings, find, Period())["requests"]
    source = next(row for row in reversed(requests) if row["verdict"] == "clean" and row["reached_responses"])
    page.goto(stored())
    page.evaluate("hash => location.hash = hash", f"#/responses?tenant={source['tenant']}&verdict=clean")
    expect(alert(page, "of these requests was read by other responses")).to_be_visible()
    row = page.get_by_role("row").filter(has_text=source["request_id"])
    expect(row).to_contain_text(f"read by {source['reached_responses']} other")
    expect(row.locator(".good")).to_have_count(0)
    press(page, source["request_id"], "link")
    expect(page.locator("main .notice").first).to_contain_text("This request's data reached")
    expect(page.locator(".good", has_text="clean")).to_have_count(0)
    inspect(page, "source")


def test_a_period_is_read_as_the_command_line_reads_it(incident, tenure, stored, page):
    page.goto(stored())
    type_into(page, "Until (UTC)", "08/09"), page.keyboard.press("Enter")
    expect_error_beside(page, "Until (UTC)", "is not a time", kept="08/09")
    expect(count(page)).to_have_count(0)

    typed = "25 Dec 2020 5:37 pm +01:00"
    type_into(page, "From (UTC)", typed)
    tab_to(page, page.get_by_role("button", name="Pick a date: until")), page.keyboard.press("Enter")
    page.locator("input[type=date]").last.fill("2021-01-01")  # the browser's own calendar is out of a test's reach
    page.keyboard.press("Escape")
    expect(page.get_by_label("Until (UTC)")).to_have_value("2021-01-01")
    press(page, "Show")
    understood = tenure.json("audit", "affected", "--since", typed, "--until", "2021-01-01", status=1)["evidence"]
    assert (understood["since"], understood["until"]) == ("2020-12-25T16:37:00.000Z", "2021-01-02T00:00:00.000Z")
    expect(page.locator(".finding")).to_contain_text("From 2020-12-25 16:37:00.000 to 2021-01-02 00:00:00.000")
    expect(page.get_by_text("The log had not begun")).to_be_visible()
    expect(page.locator(".good")).to_have_count(0)
    inspect(page, "uncovered")


def test_a_new_tab_is_signed_in_and_another_site_on_the_same_host_gets_no_key(incident, stored, page):
    link, heard = stored(), []
    console, _, key = link.partition("#key=")
    page.goto(link)
    with page.context.expect_page() as opening:
        listed(page).first.click(button="middle")
    tab = opening.value
    expect(tab.get_by_text("Whose data it read")).to_be_visible()

    class Neighbour(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(str(self.headers))
            self.send_error(404)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour:
        threading.Thread(target=neighbour.serve_forever, daemon=True).start()
        other = page.context.new_page()
        other.goto(f"http://127.0.0.1:{neighbour.server_port}")
        neighbour.shutdown()
    other.evaluate("""() => {
        const channel = new BroadcastChannel("tenure-admin-key");
        channel.onmessage = (event) => (window.overheard = event.data);
        channel.postMessage({ wanted: true });
    }""")
    third = page.context.new_page()
    third.goto(console)
    expect(count(third)).to_be_visible()
    assert other.evaluate("window.overheard") is None
    assert key not in json.dumps([heard, page.context.storage_state()])

    press(tab, "Sign out")
    for each in (page, tab, third):
        expect(each.get_by_role("heading", name="Sign in")).to_be_visible()
        assert each.evaluate("sessionStorage.length") == 0


@pytest.fixture
def crossed(tmp_path):
    stage_incident(tmp_path / "data", waves=4)


def test_crossed_responses_lead_the_page_and_nothing_reads_as_an_all_clear(crossed, stored, tmp_path, page):
    page.goto(stored())
    expect(alert(page, "1 of 4 responses were crossed")).to_be_visible()
    expect(page.get_by_text("No response was affected")).to_have_count(0)
    [crossed] = ask(small_pools(tmp_path / "data"), find, Period(), verdict=Verdict.CROSSED)["requests"]
    expect(page.get_by_role("link", name=f"Notice for {crossed['tenant']}")).to_be_visible()
    press(page, "1 crossed", "link")
    expect(listed(page)).to_have_count(1)


def test_a_response_that_differed_says_so_on_every_page(crossed, stored, tmp_path, page):
    settings = small_pools(tmp_path / "data")
    one = ask(settings, find, Period(), verdict=Verdict.CLEAN)["requests"][0]
    with open_database(settings, create=False) as database, control.change(database, "test") as change:
        change.record(ReproductionDiffered(one["request_id"], one["boot"]))
    page.goto(stored())
    page.evaluate("hash => location.hash = hash", f"#/notice?tenant={one['tenant']}")
    expect(alert(page, "These responses differed")).to_contain_text(one["request_id"])
    press(page, "Responses", "link")
    expect(page.get_by_role("row").filter(has_text="differed")).to_contain_text(one["request_id"])
    press(page, one["request_id"], "link")
    expect(alert(page, "This response differed")).to_be_visible()
    expect(page.get_by_text("clean", exact=True)).to_have_count(0)


def test_a_damaged_log_never_looks_like_an_all_clear(incident, stored, page):
    tamper(incident.settings.data_dir, "DELETE FROM audit_pages;")
    page.goto(stored())
    expect(alert(page, "lower bound")).to_be_visible()
    expect(page.locator(".good")).to_have_count(0)
    inspect(page, "damaged")
    page.get_by_role("link", name=re.compile(r"\d+ unknown")).click()
    expect(listed(page)).to_have_count(25)
    press(page, "Log", "link"), press(page, "Verify the log")
    expect(alert(page, "The log does not verify")).to_be_visible()
