"""No setting is silently taken for another value, or ignored."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from tenure.gateway.tenancy.declared import BadTenantsFile, parse_declared
from tenure.ops.cli import app
from tenure.ops.loading.offload import require_a_cache_to_offload, tier_sizes
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.settings.sources import load_settings, read_toml, stray_variables

EVERY_FLAG = dict.fromkeys(Settings.model_fields)
SMALL = {"model_type": "llama", "vocab_size": 1000, "hidden_size": 64, "intermediate_size": 64}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 8192}


@pytest.fixture
def toml(tmp_path):
    def write(text):
        (tmp_path / "file.toml").write_text(text)
        return tmp_path / "file.toml"

    return write


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.mark.parametrize("value", ["true", "false"])
def test_no_setting_takes_a_boolean_for_a_number(toml, value):
    for name in EVERY_FLAG.keys() - {"speculate", "generation_config", "quantize"}:
        with pytest.raises(BadSettings, match=name):
            load_settings(EVERY_FLAG, toml(f"{name} = {value}"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('max_requests = "1.000"', "two readings, 1 and 1000"),
        ("context_window = 128.000", "two readings, 128 and 128000"),
        ("log_disk_gb = 1.500", "Write 1.5 or 1500"),
        ("offload_memory = 4", "It has no unit. Write 4GB, or 4MB"),
        ('offload_disk = "1.500GB"', "two readings"),
        ('offload_disk = "1,5GB"', "should be a size"),
        ('offload_disk = "-1GB"', "should be a size"),
        ("[[models]]\nmodel = 'a'\noffload_memory = '4GB'", "not a setting of a model"),
        ('input_price = "€15.000"', "two readings"),
        ('max_requests = "0,500"', "valid integer"),
        ('data_dir = ""', "It is empty"),
        ("page_size = 8\npage-size = 16", "page_size twice"),
        ("[[models]]\nmodel = 'a'\nrecheck_share = true", "not true or false"),
        ("[[models]]\nmodel = 'a'\nmax_batch = 1.000", "two readings"),
        ("[[models]]\nmodel = 'a'\nMODEL = 'b'", "model twice"),
        ("[[models]]\nmodel = 'a'\nname = 'b'\nserved_model_name = 'c'", "both name and served_model_name"),
    ],
)
def test_a_setting_that_could_be_misread_is_refused(toml, text, words):
    with pytest.raises(BadSettings, match=words):
        load_settings(EVERY_FLAG, toml(text)).each_model()


@pytest.mark.parametrize(
    ("text", "name", "meant"),
    [
        ("input_price = 1.125", "input_price", 1.125),
        ("input_price = 0.050", "input_price", 0.05),
        ("recheck_share = 1.000", "recheck_share", 1),
        ("generation_config = false", "generation_config", "off"),
        ("[[models]]\nmodel = 'a'\ngeneration-config = 'OFF'", "generation_config", "off"),
        ("served_model_name = ['a, b', 'c']", "names", ("a", "b", "c")),
        ("[[models]]\nmodel = 'x,y'\naliases = ['b, c']", "names", ("x,y", "b", "c")),
        ("cors_origins = ['http://a.test,http://b.test']", "cors_origins", ("http://a.test", "http://b.test")),
    ],
)
def test_a_setting_with_one_reading_gets_it(toml, text, name, meant):
    assert getattr(load_settings(EVERY_FLAG, toml(text)).each_model()[None], name) == meant


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("4GB", 4e9),
        ("4g", 4e9),
        (" 1.5 GiB", 1.5 * 2**30),
        ("512Mi", 2**29),
        ("1,000MB", 1e9),
        (2**32, 2**32),
        ("off", 0),
    ],
)
def test_a_tiers_size_is_read_as_it_is_usually_written(typed, meant):
    assert tier_sizes(Settings(offload_memory=typed)).get("host", 0) == meant


def test_a_folder_alone_gets_a_tenth_of_its_disk_and_needs_a_cache_to_offload(tmp_path):
    settings = Settings(offload_dir=tmp_path / "new" / "folder", prefix_cache_seconds=0)
    assert tier_sizes(settings) == {"disk": pytest.approx(shutil.disk_usage(tmp_path).free / 10, rel=0.2)}
    with pytest.raises(BadSettings, match="--prefix-cache-seconds 0"):
        require_a_cache_to_offload(settings)


def test_variables_are_read_as_env_files_give_them_and_unknown_ones_are_reported(monkeypatch):
    variables = {"DATA_DIR": '"/data"\r', "SERVED_MODEL_NAME": '["a", "b"]', "MAX_MODEL_LEN": "9", "DATADIR": "/data"}
    of_kubernetes = {"SERVICE_HOST": "10.0.0.1", "ADMIN_SERVICE_PORT": "1", "PORT_8000_TCP_ADDR": "10.0.0.1"}
    for name, value in (variables | of_kubernetes).items():
        monkeypatch.setenv(f"TENURE_{name}", value)
    settings = load_settings(EVERY_FLAG, None)
    assert (str(settings.data_dir), settings.names) == ("/data", ("a", "b"))
    assert [warning.split()[0] for warning in stray_variables()] == ["TENURE_DATADIR", "TENURE_MAX_MODEL_LEN"]
    assert "Did you mean TENURE_DATA_DIR?" in run("plan", "--memory", "lots").stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('monthly_tokens = "1.000"', "two readings"),
        ("monthly_tokens = 1.000", "two readings"),
        ('monthly_budget = "€1.234"', "Write 1.2340 or 1234"),
        ("rpm = true", "whole number"),
        ('models = ["all", "small"]', "not both"),
    ],
)
def test_a_tenants_file_that_could_be_misread_is_refused(toml, line, words):
    with pytest.raises(BadTenantsFile, match=words):
        parse_declared(read_toml(toml(f"[tenants.acme]\n{line}")))


@pytest.mark.parametrize("models", ['["small, large"]', '"small; large"', """'["small", "large"]'"""])
def test_a_tenants_models_are_two_names(toml, models):
    declared = parse_declared(read_toml(toml(f"[tenants.acme]\nmodels = {models}")))
    assert declared.tenants["acme"]["models"] == ["large", "small"]


def test_a_flag_for_a_list_may_be_repeated(tmp_path, monkeypatch):
    run("tenants", "create", "acme", "--models", "a", "--models", "b", "--data-dir", tmp_path)
    [tenant] = json.loads(run("tenants", "list", "--json", "--data-dir", tmp_path).stdout)["tenants"]
    given = []
    monkeypatch.setattr("tenure.ops.process.lifetime.serve_until_signalled", lambda own, *_: given.append(own.names))
    run("serve", "--served-model-name", "a", "--served-model-name", "b,c")
    assert (tenant["models"], given) == (["a", "b"], [("a", "b", "c")])


async def test_the_admin_routes_misread_nothing(server):
    for path, body, words in [
        ("/admin/tenants", {"name": "new", "monthly_tokens": "1.000"}, "two readings"),
        ("/admin/roster", {"pool": "decode", "pool_tokens": True}, "not true or false"),
        ("/admin/roster", {"pool": "decode", "pool_tokens": "64.000"}, "two readings"),
        ("/admin/models/enable", {"modle": "small"}, "modle"),
    ]:
        reply = await server.ask("POST", path, **body)
        assert (reply.status, words in reply.error["message"]) == (400, True)


@pytest.fixture
def two_models(tmp_path, toml):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    table = f"[[models]]\nmodel = '{tmp_path}'\nname = '{{}}'\ndevice = 'cpu'\ndtype = 'float32'\n"
    pools = "prefill_pool_tokens = 4096\ndecode_pool_tokens = 4096\n"  # at 1,024 bytes a token, 8.4 MB
    return "--config", toml(pools + table.format("small") + table.format("large") + "page_size = 64")


def test_plan_takes_each_model_in_the_memory_that_the_earlier_ones_leave(two_models):
    roomy, tight = (run("plan", *two_models, "--memory", size, "--json") for size in ("22MB", "12MB"))
    assert (roomy.exit_code, tight.exit_code) == (0, 1)
    plans = json.loads(tight.stdout)["models"]
    assert [(plan["name"], plan["largest_window"]) for plan in plans] == [("small", 4096), ("large", 0)]
    alone = run("plan", *two_models, "--memory", "12MB", "--model", "large")
    assert (alone.exit_code, "large: " in alone.stdout, "small: " in alone.stdout) == (0, True, False)


@pytest.mark.parametrize("size", ["1,5GB", "1.000", "8 x 80GB"])
def test_plan_does_not_read_half_of_a_size(two_models, size):
    assert f"--memory is '{size}'" in str(run("plan", *two_models, "--memory", size).exception)


@pytest.mark.parametrize(("command", "start"), [("bench", "bench._figures"), ("drill", "drill._scratch")])
def test_bench_and_drill_run_the_first_model_or_the_chosen_one(two_models, tmp_path, monkeypatch, command, start):
    given = []

    def stop(settings, *_):
        given.append((settings.model, settings.page_size))
        raise SystemExit

    monkeypatch.setattr(f"tenure.ops.commands.{start}", stop)
    assert "Using small" in run(command, *two_models).stderr
    for model in ("large", "other/model"):
        run(command, *two_models, "--model", model)
    assert given == [(str(tmp_path), 32), (str(tmp_path), 64), ("other/model", 32)]
