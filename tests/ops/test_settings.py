import pytest

from tenure.engine.audit.records.facts import Rule
from tenure.engine.guards.launch import LaunchGate, LaunchRefused
from tenure.engine.kv.groups import CacheGroup
from tenure.ops import host
from tenure.ops.loading.sizing import GPU, pool_pages
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.settings.sources import load_settings


@pytest.fixture
def config(tmp_path):
    return tmp_path / "tenure.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_beat_variables_and_variables_beat_the_file(config, monkeypatch, encoding):
    config.write_text("port = 1\r\nadmin-port = 1\r\npage_size = 1\r\n", encoding)
    monkeypatch.setenv("TENURE_PORT", "2")
    monkeypatch.setenv("TENURE_ADMIN_PORT", "2")
    settings = load_settings({"port": "3", "admin_port": None}, config)
    assert (settings.port, settings.admin_port, settings.page_size) == (3, 2, 1)


def test_a_wrong_setting_is_named_with_its_value_and_where_it_came_from(config, monkeypatch):
    with pytest.raises(BadSettings, match=r"--dtype is 'int8'.*'bfloat16'"):
        load_settings({"dtype": "int8"}, None)
    config.write_text("port = 70000")
    with pytest.raises(BadSettings, match=r"port in .*tenure.toml is 70000.*65535"):
        load_settings({"port": None}, config)
    config.write_text("contex_window = 5")
    with pytest.raises(BadSettings, match="Did you mean context_window"):
        load_settings({}, config)
    monkeypatch.setenv("TENURE_PAGE_SIZE", "many")
    with pytest.raises(BadSettings, match="TENURE_PAGE_SIZE is 'many'"):
        load_settings({"page_size": None}, None)


def one_group(token_bytes, page_size):
    return [CacheGroup("full_attention", Rule.ALL, token_bytes, page_size)]


def megabytes(free, **given):
    """Pages here are a megabyte each."""
    return pool_pages(Settings(page_size=10, **given), 100_000, one_group(100_000, 10), free * 10**6)


def test_a_gpus_pools_take_what_the_trial_step_left_and_the_gate_judges_them():
    """An 8B model, with 60 GB left and with 20."""
    roomy, tight = (pool_pages(Settings(), 131_072, one_group(131_072, 32), free * 10**9, GPU) for free in (60, 20))
    assert 50e9 < sum(roomy.values()) * 32 * 131_072 < 57e9
    assert LaunchGate().choose_window(None, 131_072, {pool: 32 * n for pool, n in roomy.items()}) == 131_072
    with pytest.raises(LaunchRefused, match="prefill pool holds only"):
        LaunchGate().choose_window(131_072, 131_072, {pool: 32 * n for pool, n in tight.items()})


def test_pools_take_a_share_of_free_memory_and_at_most_two_gigabytes():
    assert megabytes(free=1000) == {"prefill": 300, "decode": 300}
    assert megabytes(free=64_000) == {"prefill": 1000, "decode": 1000}
    assert megabytes(free=64_000, prefill_pool_tokens=1009) == {"prefill": 100, "decode": 1900}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"free": 100, "decode_pool_tokens": 2000}, "need 200 MB.* only 100 MB"),
        ({"free": 100, "decode_pool_tokens": 9}, "less than one page"),
        ({"free": 1}, "no room"),
    ],
)
def test_pools_that_cannot_be_had_are_refused(options, problem):
    with pytest.raises(BadSettings, match=problem):
        megabytes(**options)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/app/memory.current": "600",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "700",
            "sys/fs/cgroup/pod/memory.stat": "anon 600\ninactive_file 100\n",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["cgroups v2", "cgroups v1"],
)
def test_a_containers_limits_are_respected(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (host.free_memory(tmp_path), host.usable_cores(tmp_path)) == (400, 1)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("log_level", "INFO", "info"),
        ("log_level", " Warn", "warning"),
        ("log_level", "debug", "info"),
        ("log_format", "JSON", "json"),
        ("dtype", "BF16", "bfloat16"),
        ("dtype", "half", "float16"),
        ("device", "GPU", "cuda"),
        ("quantize", "none", None),
        ("speculate", False, "off"),
        ("context_window", "32k", 32_000),
        ("context_window", "32K", 32_768),
        ("context_window", "auto", None),
        ("decode_pool_tokens", "1,048,576", 1 << 20),
        ("prefix_cache_seconds", "5m", 300),
        ("recheck_share", "5%", 0.05),
        ("log_disk_gb", "2 TB", 2000),
        ("host", "[::1]", "::1"),
        ("cors_origins", '["https://a.test/", "*"]', ("https://a.test", "*")),
        ("cors_origins", "http://[::1]", ("http://[::1]",)),
    ],
)
def test_ordinary_spellings_work_as_flags_and_as_variables(monkeypatch, name, typed, meant):
    assert getattr(load_settings({name: typed}, None), name) == meant
    monkeypatch.setenv(f"TENURE_{name.upper()}", str(typed))
    assert getattr(load_settings({name: None}, None), name) == meant


@pytest.mark.parametrize(
    ("name", "typed"), [("cors_origins", "a.test"), ("context_window", "8,19"), ("drain_seconds", "5 mo")]
)
def test_a_value_that_cannot_be_read_is_refused_as_it_was_typed(name, typed):
    with pytest.raises(BadSettings, match=f"is '{typed}'"):
        load_settings({name: typed}, None)


def test_kubernetes_variables_and_other_commands_mistakes_stop_nothing(tenure, config, monkeypatch):
    config.write_text("port = 9")
    monkeypatch.setenv("TENURE_PORT", "tcp://10.0.0.1:8000")
    assert load_settings({"port": None}, config).port == 9
    variables = {"TENURE_PORT": "tcp://10.0.0.1:8000", "TENURE_SERVICE_HOST": "10.0.0.1", "TENURE_PAGE_SIZE": "many"}
    assert tenure.json("admins", "create", "Ann", "--role", "Operator", **variables)["api_key"]
    assert "TENURE_PAGE_SIZE" in tenure("serve", "--log_level", "INFO", status=2, **variables).stderr
