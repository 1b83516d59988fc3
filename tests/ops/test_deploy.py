"""The files in ops/deploy, under Prometheus's own programs."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import openai
import pytest
import yaml

from tenure.ops.witness.folder import WitnessFolder
from tests.support.system import free_port, require, wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "ops/deploy"
RULES = {rule["alert"]: rule for rule in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]}

# For each alert: a series, its values while all is well and once it is not, and the labels that the alert then has.
WINDOW, ENABLED = ("tenure_window_tokens{}", "8192x200"), ("tenure_disabled{}", "0x200")
BUCKET = "gen_ai_server_time_to_first_token_seconds_bucket"
STEP, CLEAN = "0x99 1x100", ('tenure_verdicts_total{verdict="clean"}', "0+9x200")
CASES = {
    "TenureLeak": ('tenure_verdicts_total{verdict="exposed"}', STEP, [CLEAN]),
    "TenureCanaryMismatch": ('tenure_canary_results_total{result="mismatched"}', STEP, []),
    "TenureRecheckDiffered": ('tenure_rechecks_total{result="differed"}', STEP, []),
    "TenureRechecksSkipped": (
        'tenure_rechecks_total{result="skipped"}', "0x99 0+9x100",
        [('tenure_rechecks_total{result="matched"}', "0+1x200")],
    ),
    "TenureDisabled": ("tenure_disabled{}", STEP, []),
    "TenureDown": ("up{}", "1x99 0x100", []),
    "TenureNotReady": ("tenure_ready{}", "1x99 0x100", [ENABLED]),
    "TenureLogStalled": ("tenure_log_lag_seconds{}", "0.05x99 60+60x100", []),
    "TenurePoolBelowWindow": ('tenure_pool_tokens{worker="prefill-0"}', "8192x99 8160x100", [WINDOW]),
    "TenureLogForked": ("tenure_log_forked{}", STEP, []),
    "TenureWitnessFailing": ('tenure_witness_failing{witness="w"}', STEP, []),
    "TenureTreeFailing": ("tenure_log_tree_failing{}", STEP, []),
    "TenureGuardTripped": ('tenure_guard_trips_total{guard="G3"}', STEP, []),
    "TenureUnknownVerdicts": ('tenure_verdicts_total{verdict="unknown"}', STEP, []),
    "TenureReplayBehind": ("tenure_replay_lag_seconds{}", "1x99 90x100", []),
    "TenureCanaryUnanswered": ('tenure_canary_results_total{result="unanswered"}', STEP, []),
    "TenurePagesQuarantined": ('tenure_pages{state="quarantined",worker="decode-0"}', "0x95 4x3 4x100", []),
    "TenureLogDiskFilling": ("tenure_log_days_until_full{}", "300x79 9x120", []),
    "TenureOverloaded": ('tenure_refusals_total{code="overloaded"}', "0x99 0+5x100", []),
    "TenureSlowFirstToken": (
        BUCKET + '{le="5.0"}',
        "0+10x99 990x100",
        [(BUCKET + '{le="10.0"}', "0+10x200"), (BUCKET + '{le="+Inf"}', "0+10x200")],
    ),
}  # fmt: skip


def program(name):
    return require(shutil.which(name), name)


def test_each_alert_is_quiet_until_its_trouble_begins_and_has_a_remedy(tmp_path):
    tests = []
    for name, rule in RULES.items():
        series, values, others = CASES[name]
        inputs = [(s.replace("{", '{job="tenure",instance="a",'), v) for s, v in [(series, values), *others]]
        firing = 'count(ALERTS{alertstate="firing"}) by (alertname)'
        tests.append(
            {
                "interval": "1m",
                "input_series": [{"series": s, "values": v} for s, v in inputs],
                "promql_expr_test": [
                    {"expr": firing, "eval_time": "99m", "exp_samples": []},
                    {
                        "expr": firing,
                        "eval_time": "150m",
                        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}],
                    },
                ],
            }
        )
        assert f"`{rule['alert']}`" in (ROOT / "docs/operations.md").read_text()
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": tests}))
    result = subprocess.run(
        [program("promtool"), "test", "rules", tmp_path / "tests.yml"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_prometheus_has_data_for_every_panel_and_alert(tenure, launch, tiny_model, tmp_path):
    keys = [tenure.json("tenants", "create", *words)["api_key"] for words in (['a "b" \\c'], ["tight", "--rpm", "1"])]
    (tmp_path / "tenure.key").write_text(tenure.json("admins", "create", "prometheus", "--role", "monitor")["api_key"])
    absent = f"{WitnessFolder(tmp_path / 'witness').key().verifier}@http://127.0.0.1:{free_port()}"
    server, port = launch("--model", tiny_model, "--witness", absent), free_port()
    config = (DEPLOY / "prometheus.yml").read_text().replace("15s", "250ms")
    (tmp_path / "prometheus.yml").write_text(
        config.replace("127.0.0.1:8001", server.printed("admin").partition("//")[2])
    )
    shutil.copy(DEPLOY / "alerts.yml", tmp_path)

    queries = {
        target["expr"]
        .replace("$__rate_interval", "1m")
        .replace("$__range", "1h")
        .replace("$instance", ".*")
        .replace("$tenant", ".*")
        for file in (DEPLOY / "grafana").iterdir()
        for panel in json.loads(file.read_text())["panels"]
        for target in panel["targets"]
    }
    assert len(queries) > 30
    queries |= {
        name for rule in RULES.values() for name in re.findall(r"(?:tenure|gen_ai)_\w+(?:{.*?})?", rule["expr"])
    }

    def ask(query):
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            return [series for series in json.load(reply)["data"]["result"] if series["value"][1] != "NaN"]

    def all_answered():
        for key in keys:
            with suppress(openai.RateLimitError):
                server.sdk(key).completions.create(
                    model=str(tiny_model), prompt=[5] * 70, max_tokens=4, extra_body={"ignore_eos": True}
                )
        with suppress(OSError):
            queries.difference_update([query for query in queries if ask(query)])
        return not queries

    flags = [
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/tsdb",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with subprocess.Popen([program("prometheus"), *flags], stderr=subprocess.DEVNULL) as prometheus:
        try:
            with suppress(AssertionError):
                wait_for(all_answered, seconds=60)
            assert not queries
            assert ask('ALERTS{alertname!="TenureWitnessFailing"}') == []  # the witness is absent, so that one is due
            assert 'a "b" \\c' in {series["metric"]["tenant"] for series in ask("tenure_tokens_total")}
        finally:
            prometheus.kill()


@pytest.mark.parametrize("pipeline", ["traces", "metrics"])
def test_the_collector_defines_each_part_of_its_pipelines(pipeline):
    config = yaml.safe_load((DEPLOY / "collector.yaml").read_text())
    parts = config["service"]["pipelines"][pipeline]
    assert {kind: list(config[kind]) for kind in ("receivers", "processors", "exporters")} == parts
