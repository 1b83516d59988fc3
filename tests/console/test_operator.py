"""A day's operations in a browser, by keyboard alone."""

import functools
import json
import re
import signal
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tenure.gateway.tenancy import accounts
from tests.support.browser import (
    HOSTILE,
    PHONE,
    act,
    alert,
    downloaded,
    expect_error_beside,
    inspect,
    press,
    sign_in,
    tab_to,
    type_into,
)
from tests.support.registry import adapter_folder

TABS = ["Overview", "Models", "Incident", "Responses", "Log", "Usage", "Tenants", "Admins"]


def open_as(page, deployment, role, address=""):
    page.goto(deployment.console + address)
    sign_in(page, deployment.keys[role])
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def take_key(page):
    key = page.locator(".secret").inner_text()
    press(page, "I have saved the key")
    expect(page.locator("dialog")).to_have_count(0)
    return key


@pytest.mark.parametrize("database_url", ["sqlite", pytest.param("postgresql", marks=pytest.mark.long)], indirect=True)
def test_an_operator_runs_a_tenant_from_a_phone(deploy, database_url, page):
    deployment = deploy(database_url=database_url)
    page.set_viewport_size(PHONE)
    open_as(page, deployment, "operator", "#/tenants")
    expect(page.get_by_text("There are no tenants yet")).to_be_visible()

    press(page, "Create tenant"), press(page, "Create tenant")
    expect_error_beside(page, "Name", "Fill in", kept="")
    type_into(page, "Name", HOSTILE), type_into(page, "Tokens a month", "lots"), press(page, "Create tenant")
    expect_error_beside(page, "Tokens a month", "monthly_tokens is 'lots'", kept="lots")
    type_into(page, "Tokens a month", "1k"), press(page, "Create tenant")

    # Nothing but its own button takes the new key off the screen.
    key = page.locator(".secret").inner_text()
    for stray in ("Escape", "Escape", "Escape"):
        page.keyboard.press(stray)
    page.mouse.click(2, 2)
    page.evaluate("location.hash = '#/usage'"), page.go_back()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(page, "Copy the key")
    expect(page.get_by_text("Copied.")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == key == take_key(page)
    expect(page.locator("main:focus, button:focus")).to_have_count(1)
    assert deployment.complete(key).status_code == 200

    press(page, "Overview", "link")
    expect(page.locator(".pages i.cached")).to_have_count(3)
    expect(page.locator(".legend", has_text=HOSTILE)).to_be_visible()
    press(page, "Usage", "link")
    expect(page.get_by_role("row").filter(has_text=HOSTILE)).to_contain_text("99")
    assert downloaded(page, "Export CSV").read_text().splitlines()[1].startswith("\"'=<img")
    press(page, "Tenants", "link")
    expect(page.get_by_role("row").filter(has_text=HOSTILE)).to_contain_text("10% of 1K")
    press(page, HOSTILE, "link")

    # A key that is rotated twice shows its grace period, and passes it on to neither successor.
    key_id = page.locator("td code").inner_text()
    act(page, f"Rotate {key_id}", "Rotate")
    second = take_key(page)
    expect(page.get_by_role("button", name=f"Rotate {key_id}")).to_be_focused()
    expect(page.get_by_role("row").filter(has_text="grace period")).to_contain_text(key_id)
    press(page, f"Rotate {key_id}")
    expect(page.get_by_text("This key was already replaced")).to_be_visible()
    type_into(page, "The old key works for", "soon"), press(page, "Rotate")
    expect_error_beside(page, "The old key works for", "is not a time", kept="soon")
    type_into(page, "The old key works for", "1h"), press(page, "Rotate")
    take_key(page)
    assert [key["expires_at"] is None for key in deployment.ask("GET", "/admin/keys")["keys"]] == [False, True, True]

    act(page, f"Revoke {key_id}", "Revoke")
    expect(page.get_by_text("revoked", exact=True)).to_be_visible()
    expect(page.locator("section", has_text="Create key")).to_be_focused()
    assert deployment.complete(key).status_code == 401
    act(page, "Suspend")
    expect(page.get_by_role("button", name="Resume")).to_be_focused()
    assert deployment.complete(second).status_code == 403
    act(page, "Close account", **{"Type its name to confirm": HOSTILE})
    expect(page.get_by_text("closed", exact=True)).to_be_visible()
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)

    press(page, "Log", "link")
    act(page, "Place a hold", Name=HOSTILE, **{"From (UTC)": "7d"})
    act(page, f"Release {HOSTILE}", "Release")
    expect(page.get_by_text("There are no holds")).to_be_visible()
    press(page, "Run")
    expect(page.get_by_role("row").filter(has_text="hold_released")).to_contain_text("the operator (key_")

    for role, tabs in (("auditor", TABS[:6]), ("monitor", TABS[:2])):
        press(page, "Sign out")
        sign_in(page, deployment.keys[role])
        expect(page.locator("nav a")).to_have_text(tabs)
        expect(page.get_by_role("button", name=re.compile("Kill switch|Place a hold"))).to_have_count(0)
    expect(alert(page, "needs the auditor role")).to_be_visible()


def test_a_stale_edit_is_refused_and_shows_what_changed(deploy, page):
    deployment = deploy()
    deployment.change(accounts.create_tenant, "acme", {"rpm": 10})
    open_as(page, deployment, "operator", "#/tenant/acme")
    press(page, "Change settings")
    type_into(page, "Tokens a minute", "5k")
    deployment.change(functools.partial(accounts.update_tenant, models=["tiny"]), "acme", {"rpm": 77})
    expect(page.get_by_text("77", exact=True)).to_be_visible()  # the page behind the dialog has refreshed
    expect(page.get_by_label("Tokens a minute")).to_be_focused()

    page.set_viewport_size(PHONE)
    page.keyboard.press("Enter")
    expect(alert(page, "The last change was by test")).to_be_in_viewport()
    page.keyboard.press("Enter")  # an impatient second press must not save over what the other person did
    changes = ["Requests a minute: from 10 to 77", "Models: from all to tiny"]
    expect(page.get_by_role("dialog").get_by_role("listitem")).to_have_text(changes)
    assert deployment.ask("GET", "/admin/tenants/acme")["tpm"] is None
    inspect(page, "stale-edit")
    press(page, "Save")
    expect(page.get_by_text("5,000", exact=True)).to_be_visible()
    saved = deployment.ask("GET", "/admin/tenants/acme")
    assert (saved["rpm"], saved["tpm"], saved["models"]) == (77, 5000, ["tiny"])

    # An open dialog keeps its meaning when someone else has just done the same.
    press(page, "Suspend")
    deployment.change(accounts.set_suspended, "acme", True)
    expect(page.get_by_text("suspended", exact=True)).to_be_visible()
    press(page, "Suspend")
    expect(page.locator("dialog")).to_have_count(0)
    assert deployment.ask("GET", "/admin/tenants/acme")["suspended_at"]

    press(page, "Tenants", "link"), press(page, "Set defaults")
    deployment.change(accounts.set_defaults, {"rpm": 3})
    type_into(page, "Requests a minute", "4"), press(page, "Save")
    expect(page.get_by_role("listitem")).to_have_text(["Requests a minute: from the default to 3"])
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Set defaults")).to_be_focused()


@pytest.mark.parametrize("step", [9, pytest.param(1, marks=pytest.mark.long)])
def test_many_tenants_are_searched_sorted_and_paged(deploy, page, step):
    numbers = range(1999, -1, -step)[::-1]

    def add_tenants(change):
        for number in numbers:
            accounts.add_tenant(change, f"Café {number}", {"rpm": number + 1})

    deployment = deploy()
    deployment.change(add_tenants)
    open_as(page, deployment, "operator", "#/tenants")
    names = page.locator("tbody a")
    expect(page.get_by_text(f"25 of {len(numbers):,}")).to_be_visible()
    inspect(page, "tenants")

    press(page, "Requests a minute")
    expect(names.first).to_have_text("Café 1999")
    press(page, "Tenant"), press(page, "Next")
    expect(names).to_have_text([f"Café {number}" for number in numbers[25:50]])
    type_into(page, "Search tenants", "cafe 117")
    expect(names).to_have_text(found := [f"Café {number}" for number in numbers if "117" in str(number)])
    press(page, "Café 1117", "link")
    expect(page.get_by_text("1,118")).to_be_visible()
    page.go_back()
    expect(names).to_have_count(len(found))


def test_every_page_shows_a_thrown_switch_and_a_silent_server(deploy, tiny_model, tmp_path, page):
    model = json.dumps(str(tiny_model))
    models = [f"[[models]]\nmodel = {model}\nname = '{name}'\noutput_price = 9000\n" for name in ("chat", "code")]
    (tmp_path / "tenure.toml").write_text("".join(models))
    deployment = deploy("--config", tmp_path / "tenure.toml")
    page.goto(deployment.console)
    sign_in(page, "tnr_wrong é")
    expect_error_beside(page, "Admin key", "not a valid admin key", kept="tnr_wrong é")
    inspect(page, "sign-in")
    sign_in(page, deployment.keys["operator"])
    expect(page.locator("nav a")).to_have_text(TABS)
    for tab in TABS:
        press(page, tab, "link")
        inspect(page, f"empty-{tab}")

    key = deployment.change(accounts.create_tenant, HOSTILE, {"monthly_budget": 5}).api_key
    press(page, "Kill switch")
    tab_to(page, page.get_by_label("Model", exact=True)), page.keyboard.type("code")
    press(page, "Disable")
    expect_error_beside(page, "Reason", "Fill in", kept="")
    type_into(page, "Reason", HOSTILE)
    inspect(page, "kill-switch")
    press(page, "Disable")
    banner = alert(page, "code is disabled")
    expect(banner).to_contain_text(re.compile(r"By the operator \(key_\w+\), at 20\d\d-.* UTC"))
    assert [deployment.complete(key, model=name).status_code for name in ("chat", "code")] == [200, 503]
    for address in [*map(str.lower, TABS), f"tenant/{quote(HOSTILE, safe='')}", "nowhere"]:
        page.goto(f"{deployment.console}#/{address}")
        expect(banner).to_contain_text(f"Reason: {HOSTILE}")
        if address.startswith(("overview", "usage", "tenant/")):
            inspect(page, address.partition("/")[0])
    press(page, "Enable code")
    deployment.ask("POST", "/admin/models/disable", model="code", reason="A new leak. " * 200)
    expect(banner).to_contain_text("A new leak")
    press(page, "Enable")
    expect(alert(page, "so it stays disabled")).to_be_visible()
    press(page, "Cancel")
    inspect(page, "disabled-twice")
    act(page, "Enable code", "Enable", Reason="It was a false alarm.")
    expect(banner).to_have_count(0)
    assert deployment.complete(key, model="code").status_code == 200

    worker = deployment.ask("POST", "/admin/roster", pool="decode")["name"]
    press(page, "Models", "link")
    act(page, "Add worker", **{"Dedicated to the tenant": HOSTILE, "Pool tokens": "4096"})
    dedicated = page.get_by_role("row").filter(has_text=HOSTILE)
    inspect(page, "roster")
    act(page, f"Drain {dedicated.locator('code').inner_text()}", "Drain")
    expect(dedicated).to_have_count(0)
    assert [row["name"] for row in deployment.ask("GET", "/admin/roster")["workers"]] == [worker]

    press(page, "Admins", "link")
    act(page, "Create admin", Name="pager", Expires="30d")
    inspect(page, "new-key")
    take_key(page)

    # A server that hangs is noticed as well as one that has gone, and the figures come back when it does.
    press(page, "Overview", "link")
    expect(page.get_by_text("Serving", exact=True)).to_have_count(2)
    deployment.server.process.send_signal(signal.SIGSTOP)
    expect(alert(page, "Everything shown is stale")).to_be_visible()
    expect(page.get_by_text("Serving", exact=True)).to_have_count(0)
    inspect(page, "silent")
    deployment.server.process.send_signal(signal.SIGCONT)
    expect(page.get_by_text("Serving", exact=True)).to_have_count(2)
    press(page, "Tenants", "link")
    deployment.server.kill()
    expect(alert(page, "Everything shown is stale")).to_be_visible()


@pytest.mark.long
def test_an_operator_adds_and_removes_an_adapter(deploy, page, tmp_path):
    deployment = deploy()
    key = deployment.change(accounts.create_tenant, "acme").api_key
    open_as(page, deployment, "operator", "#/tenant/acme")
    press(page, "Add adapter"), type_into(page, "Name", HOSTILE)
    files = page.get_by_label("Files", exact=True)
    files.set_input_files(list(adapter_folder(tmp_path, 1, inputs=64).iterdir())), press(page, "Add adapter")
    expect(alert(page, "trained for another model")).to_be_visible()
    inspect(page, "add-adapter")
    files.set_input_files(list(adapter_folder(tmp_path, 1).iterdir())), press(page, "Add adapter")
    expect(page.get_by_role("button", name=f"Remove {HOSTILE}")).to_be_visible()
    inspect(page, "adapters")
    assert deployment.complete(key, model=HOSTILE).json()["model"] == HOSTILE
    act(page, f"Remove {HOSTILE}", "Remove")
    assert deployment.complete(key, model=HOSTILE).status_code == 404
