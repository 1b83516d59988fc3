"""The console's account of the witnesses."""

import pytest
from playwright.sync_api import expect

from tenure.ops.witness.folder import WitnessFolder
from tests.support.browser import press, sign_in
from tests.support.system import free_port


@pytest.mark.long
def test_the_log_page_shows_a_witness_that_is_down(tenure, launch, tiny_model, tmp_path, page):
    key = tenure.json("admins", "create", "auditor", "--role", "auditor")["api_key"]
    absent = WitnessFolder(tmp_path / "witness").key("<b>acme.example</b>").verifier
    server = launch("--model", tiny_model, "--witness", f"{absent}@http://127.0.0.1:{free_port()}")
    page.goto(server.printed("console"))
    sign_in(page, key)
    press(page, "Log", "link")
    expect(page.get_by_role("row").filter(has_text=absent.name)).to_contain_text("It cannot be reached")
    press(page, "Verify the log")
    expect(page.get_by_text(f"{absent.name} not yet")).to_be_visible()
