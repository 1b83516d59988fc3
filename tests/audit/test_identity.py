"""Identity is not a name (A10)."""

import tarfile

import pytest

from tenure.engine.audit.records.lookalikes import lookalike
from tenure.engine.audit.times.clock import iso
from tenure.ops.settings.model_tables import as_settings
from tests.support.deployment import command
from tests.support.system import ROOT


@pytest.mark.parametrize("new_name", ["bank", "BANK"])
def test_a_name_that_was_used_again_clears_no_time_before_its_new_holder(deploy, new_name):
    tenure = deploy()
    leak = tenure.leak("clinic", "bank")
    tenure("tenants", "erase", "bank")
    (tenure.root / "tenants.toml").write_text(f"[tenants.{new_name}]\n[tenants.florist]\n")
    tenure("tenants", "apply", tenure.root / "tenants.toml")
    tenure("models", "enable")
    tenure.serve(new_name)

    report = tenure.json("audit", "report", new_name, status=1)
    assert (report["status"], report["name_had_earlier_holder"]) == ("undetermined", True)
    assert [part["from"] for part in report["cleared"]] == [report["name_held_since"]] > [iso(leak.until)]
    assert "had an earlier holder" in tenure("audit", "report", new_name, status=1).printed
    assert tenure.cleared(new_name, "--since", report["name_held_since"])[0] == "not_affected"
    assert tenure.cleared(new_name, "--until", iso(leak.until)) == ("undetermined", [])
    for question in (["reached", new_name], ["affected", "--tenant", new_name]):
        assert not tenure.json("audit", *question, status=1)["complete"]

    florist = tenure.json("audit", "report", "florist")
    assert (florist["status"], florist["name_had_earlier_holder"]) == ("not_affected", False)

    tenure("audit", "snapshot", tenure.root / "snapshot")  # it has no key with which to compare names
    report = command("audit", "report", new_name, "--json", "--data-dir", tenure.root / "snapshot").json
    assert (report["name_had_earlier_holder"], report["cleared"][0]["from"]) == (None, report["name_held_since"])


@pytest.mark.parametrize(
    ("name", "other", "is_same"),
    [
        *(
            ("bank", other, True)
            for other in ("Bank", "b\u0430nk", "\u0392\u0391\u039d\u039a", "\uff42ank", "ba\ufe0fnk")
        ),
        ("Bill", "BiII", True),
        ("modern", "modem", True),
        ("Zo\u00eb", "Zoe\u0308", True),
        ("Stra\u00dfe", "STRASSE", True),
        ("law firm", "law  firm", True),
        ("Zo\u00eb", "Zoe", False),
        ("ali", "all", False),
        ("team-1", "team-2", False),
        ("law-firm", "law_firm", False),
    ],
)
def test_names_that_a_reader_could_confuse_are_one_name(name, other, is_same):
    assert (lookalike(name, [other]) is not None, lookalike(other, [name]) is not None) == (is_same, is_same)


def test_such_a_name_is_refused_wherever_a_name_is_given(deploy):
    tenure = deploy()
    assert "same name as 'bank'" in tenure("tenants", "create", "Bank", status=1).errors
    for text in ("[tenants.Bank]", "[tenants.florist]\n[tenants.Florist]"):
        (tenure.root / "tenants.toml").write_text(text)
        assert "same name" in tenure("tenants", "apply", tenure.root / "tenants.toml", "--dry-run", status=2).errors
    with pytest.raises(ValueError, match="count as one name"):
        as_settings([{"model": "a", "name": "chat"}, {"model": "b", "name": "Chat"}])


def test_an_erased_tenant_that_format_1_logged_by_name_is_affected_or_refused(deploy):
    tenure = deploy()
    with tarfile.open(ROOT / "tests/releases/format_1/served.tar.xz") as archive:
        archive.extractall(tenure.root / "old", filter="data")
    tenure.folder = tenure.root / "old/data"
    tenure.leak("acme", "Zoë's shop")
    tenure.serve()
    pseudonym = tenure.json("tenants", "erase", "acme")["pseudonym"]
    assert "was erased" in tenure("audit", "report", "acme", status=2).errors
    assert not tenure.json("audit", "reached", "acme", status=1)["complete"]
    assert tenure.cleared(pseudonym) == ("affected", [])
    assert "was erased" in tenure("audit", "report", pseudonym, "--until", "2026-01-01", status=2).errors


def is_served(tenure, **model):
    reason = tenure.start(**model).service.models.find().switch.reason
    tenure.stop()
    return not reason


def test_a_kill_switch_follows_the_weights_through_any_rename(deploy):
    tenure = deploy()
    assert "No server here has served 'chat'" in tenure("models", "disable", "chat", status=2).errors
    tenure.serve(name="chat")
    tenure("models", "disable", "chat")
    assert not is_served(tenure, name="assistant")
    assert is_served(tenure, name="other", weights="second")
    tenure("models", "enable", "other")
    assert not is_served(tenure, name="third name")
    tenure("models", "enable", "assistant")
    assert is_served(tenure, name="chat")


def test_a_running_model_is_stopped_by_its_old_name_and_by_no_name_that_matches_nothing(deploy):
    tenure = deploy()
    tenure.serve(name="chat")
    service = tenure.start(name="assistant").service
    assert "Name one of ['assistant', 'chat']" in tenure("models", "disable", "Chat", status=2).errors
    tenure("models", "disable", "chat")
    tenure.server.call(service.controls.reloaded())
    assert service.models.find().switch.reason


def test_enabling_other_weights_under_the_same_name_does_not_enable_the_first(deploy):
    tenure = deploy()
    tenure.serve(name="chat")
    tenure("models", "disable", "chat")
    assert not is_served(tenure, name="chat", weights="second")
    assert not is_served(tenure, name="renamed", weights="second")
    tenure("models", "enable", "chat")
    assert [is_served(tenure, name="chat", weights=weights) for weights in ("second", "first")] == [True, False]


def test_a_question_about_a_model_includes_its_earlier_names(deploy):
    tenure = deploy()
    tenure.leak("clinic", "bank")
    tenure.serve("clinic", name="assistant")
    tenure.serve("clinic", name="other", weights="second")
    counts = [tenure.json("audit", "affected", "--model", name) for name in ("assistant", "other")]
    assert [(each["affected_responses"], each["responses_checked"]) for each in counts] == [(1, 3), (0, 1)]
