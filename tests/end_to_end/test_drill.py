"""The drill and the runbook, from the command line."""

import json
import re
import shlex

import pytest

from tenure.engine.assembly import Guards
from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.times.period import Period
from tenure.ops.drill import broken
from tenure.ops.drill.incident import Drill, _example
from tenure.ops.drill.stage import staged
from tenure.ops.drill.traffic import RESEARCHER, SMALL, TENANTS, Traffic
from tenure.ops.loading.models import load
from tenure.ops.settings import Settings
from tenure.ops.storage.inquiries import open_inquiry
from tests.releases.surface import key_paths
from tests.support.families import SPARSE
from tests.support.models import with_tokenizer, write_random_model
from tests.support.processes import Command
from tests.support.system import ROOT

NOTHING = {"exposed": 0, "crossed": 0, "blank": 0, "refused": 0}


def released_keys():
    return {path for file in ROOT.glob("tests/releases/*/drill.json") for path in json.loads(file.read_text())}


@pytest.mark.parametrize(
    "flags",
    [
        "--leaks 5 --seed 3 --model TINY",
        pytest.param("--leaks 155", marks=pytest.mark.long),
        pytest.param("--leaks 20 --full-scale", marks=pytest.mark.long),
    ],
)
def test_forensics_on_a_snapshot_finds_exactly_what_the_drill_leaked(tenure, tiny_model, tmp_path, flags):
    words = [tiny_model if word == "TINY" else word for word in flags.split()]
    drill = tenure.json("drill", *words, "--bodies", tmp_path / "bodies")
    results = drill["reproduced"]["results"]
    assert results["exposed"] == {"differs": len(drill["leaked_request_ids"])}
    assert (list(results["clean"]), sum(sum(counts.values()) for counts in results.values())) == (
        ["identical"],
        drill["requests"],
    )
    assert len(drill["leaked_request_ids"]) == int(flags.split()[1]) < drill["over_long_requests"]
    assert drill["guards"] == {f"G{n}": NOTHING | {"refused": 4} for n in range(1, 5)} | {"G5": NOTHING | {"blank": 4}}
    assert drill["no_guard"] == NOTHING | {"exposed": 2, "crossed": 1, "blank": 1}
    if "--full-scale" in flags:
        assert drill["kv_bytes_per_token"] == 78 + 21
        assert drill["enlarged_pool"] == NOTHING | {"prefill_pool_tokens": 2_040_000}
    elif "TINY" in flags:  # a random model quotes no secret
        assert {path for path in released_keys() - key_paths(drill) if not path.startswith(".example.")} == set()
    else:
        assert drill["example"]["secret"].split()[1] in drill["example"]["text"]
        assert released_keys() <= key_paths(drill)
    assert not (tenure.data_dir / "tenure.db-wal").exists()

    tenure("audit", "snapshot", tmp_path / "evidence")
    answer = Command(tmp_path / "evidence").json("audit", "affected")
    assert {r["request_id"]: r["source_tenants"] for r in answer["responses"]} == drill["source_tenants"]
    assert sorted(drill["source_tenants"]) == sorted(drill["leaked_request_ids"])
    assert "new or empty" in tenure("drill", status=2).stderr
    if "--full-scale" not in flags:
        leak = drill["leaked_request_ids"][0]
        bodies = [f"--{side}={tmp_path}/bodies/{leak}.{side}.json" for side in ("request", "response")]
        assert tenure.json("reproduce", leak, *bodies, status=1)["result"] == "differs"
        assert tenure.json("audit", "affected")["complete"]  # the log had explained it


@pytest.mark.parametrize("leaks", [3, pytest.param(155, marks=pytest.mark.long)])
def test_a_state_carries_a_secret_to_another_tenant_and_forensics_finds_exactly_those_responses(tenure, leaks):
    drill = tenure.json("drill", "--fault", "state", "--leaks", leaks)
    assert len(drill["leaked_request_ids"]) == leaks < drill["requests"] / 2
    example = drill["example"]
    assert "Project {} has the record number {}.".format(*example["secret"].split()) in example["text"]
    assert example["responses_quoting_a_secret"] == leaks
    leaky = NOTHING | {"exposed": 2, "crossed": 1}
    assert drill["no_guard"] == leaky
    assert drill["guards"] == {"G1": leaky, "G2": leaky, "G3": leaky, "G4": NOTHING | {"refused": 3}, "G5": NOTHING}
    assert released_keys() <= key_paths(drill)
    answer = tenure.json("audit", "affected")
    assert {r["request_id"]: r["source_tenants"] for r in answer["responses"]} == drill["source_tenants"]


@pytest.mark.parametrize("leaks", [3, pytest.param(155, marks=pytest.mark.long)])
def test_an_adapter_tells_its_secret_to_another_tenant_and_its_owner_is_told(tenure, tmp_path, leaks):
    drill = tenure.json("drill", "--fault", "adapter", "--leaks", leaks, "--bodies", tmp_path / "bodies")
    example = drill["example"]
    assert example["text"] == example["secret"].split()[1] + "."
    assert example["responses_quoting_a_secret"] == len(drill["leaked_request_ids"]) == leaks
    leaky = NOTHING | {"exposed": 2}
    assert drill["no_guard"] == leaky
    assert drill["guards"] == dict.fromkeys(("G1", "G2", "G3", "G5"), leaky) | {"G4": NOTHING | {"refused": 2}}
    assert released_keys() <= key_paths(drill)
    assert drill["reproduced"]["results"]["exposed"] == {"differs": leaks}
    answer = tenure.json("audit", "affected", "--tenant", example["source_tenant"])
    assert {r["request_id"] for r in answer["responses"] if r["tenant"] != example["source_tenant"]} == {
        request for request, sources in drill["source_tenants"].items() if sources == [example["source_tenant"]]
    }


async def test_the_default_model_quotes_another_tenants_secret_in_the_drill(tmp_path):
    stage = await Drill(Settings(data_dir=tmp_path, threads=1, speculate="off"), False, print)._leak(2, seed=3)
    example = _example(stage)
    assert example["secret"].split()[1] in example["text"]
    assert {path for path in released_keys() if path.startswith(".example.")} <= key_paths(example, ".example")


async def test_the_leak_replays_on_the_incidents_own_architecture(tmp_path, real_checkpoint):
    """The same over-long prompt is sent after each of two secrets. If its answer changes, the secret reached it."""
    glm = write_random_model(tmp_path / "model", "glm_moe_dsa", vocab_size=49152, **SPARSE)
    sizes = {
        "prefill_pool_tokens": SMALL.prefill_pool,
        "decode_pool_tokens": SMALL.decode_pool,
        "page_size": SMALL.page,
    }
    settings = Settings(model=str(with_tokenizer(glm.folder, real_checkpoint)), prefix_cache_seconds=0, **sizes)
    loaded = load(settings)

    async def replay(name, seed, guards):
        own, traffic = (
            settings.model_copy(update={"data_dir": tmp_path / name}),
            Traffic(loaded.vocabulary, SMALL, seed),
        )
        async with staged(own, loaded, guards, TENANTS) as stage:
            await stage.send(traffic.ordinary("clinic"))
            await stage.send(traffic.over_long(RESEARCHER))
        with open_inquiry(own, "test") as inquiry:
            return stage.replies[-1], affected(inquiry, Period())["responses"]

    (first, found), (second, _) = [await replay(f"broken-{seed}", seed, broken.only()) for seed in range(2)]
    assert first.ask.prompt == second.ask.prompt
    assert first.text != second.text
    assert [(r["request_id"], r["source_tenants"]) for r in found] == [(first.request_id, ["clinic"])]
    refused, found = await replay("guarded", 0, Guards())
    assert (refused.text, found) == (None, [])


def test_audit_commands_never_make_a_database(tenure):
    assert "no Tenure database" in tenure("audit", "affected", status=2).stderr
    assert not tenure.data_dir.exists()


def test_every_command_and_query_in_the_runbook_runs_and_finds_something(incident, tenure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runbook = (ROOT / "docs/forensics.md").read_text().replace("req_...", next(iter(incident.leaks)))
    commands = [line for block in re.findall(r"```sh\n(.*?)```", runbook, re.DOTALL) for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in commands if line.startswith("tenure ")]
    queries = re.findall(r"```sql\n(.*?)```", runbook, re.DOTALL)
    assert min(len(commands), len(queries)) >= 4

    for _, *words in commands:
        if words[0] not in ("drill", "reproduce"):  # the drill's own test runs these
            assert tenure(*words).stdout.strip()
    for query in queries:
        assert tenure.json("audit", "sql", query)["rows"], query


def test_a_receipt_verifies_offline_and_the_switch_survives_a_restart(launch, tenure, tiny_model, tmp_path):
    key = tenure.json("tenants", "create", "acme")["api_key"]
    server = launch("--model", tiny_model)
    with server.sdk(key) as sdk:
        reply = sdk.completions.create(model=str(tiny_model), prompt="Hi")
        receipt = sdk.get(f"/receipts/{reply.id}", cast_to=object)
        (tmp_path / "keys.pem").write_text(sdk.get("/signing-keys", cast_to=str))
    tenure("audit", "snapshot", tmp_path / "live")
    assert "never closed" in Command(tmp_path / "live")("audit", "verify").stdout
    assert "never closed" not in tenure("audit", "verify").stdout

    offline = Command(tmp_path / "nowhere")
    for status, changes in enumerate([{}, {"verdict": "exposed"}]):
        (tmp_path / "receipt.json").write_text(json.dumps(receipt | changes))
        offline(
            "audit", "verify-receipt", tmp_path / "receipt.json", "--public-key", tmp_path / "keys.pem", status=status
        )

    assert "has served" in tenure("models", "disable", "mistyped", status=2).stderr
    tenure("models", "disable", tiny_model, "--reason", "a complaint")
    server.stop()
    assert "disabled ('a complaint')" in launch("--model", tiny_model).output
