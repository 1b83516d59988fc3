import pytest

from tenure.ops.cluster.worker import for_this_host
from tenure.ops.loading.models import load
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.settings.sources import load_settings
from tests.support.models import NATIVE

pytestmark = pytest.mark.skipif(not NATIVE, reason="the native kernels were not built")


def test_each_that_the_processor_has_can_be_named_in_any_case():
    for name in NATIVE:
        assert load_settings({"instruction_set": name.upper().replace("-", "_")}, None).instruction_set == name
    assert load_settings({"instruction_set": "auto"}, None).instruction_set is None


def test_the_model_runs_on_the_one_that_is_named(tiny_model):
    pools = {"prefill_pool_tokens": 64, "decode_pool_tokens": 64}
    loaded = load(Settings(model=str(tiny_model), instruction_set="baseline", speculate="off", chunk_tokens=8, **pools))
    assert loaded.kernels.startswith("native (baseline,")


def test_one_that_cannot_run_is_refused_with_those_that_can(monkeypatch):
    monkeypatch.setenv("TENURE_INSTRUCTION_SET", "mmx")
    with pytest.raises(BadSettings, match=f"TENURE_INSTRUCTION_SET is 'mmx'. .* can run {', '.join(NATIVE)}\\."):
        load_settings({"instruction_set": None}, None)


@pytest.mark.parametrize(("name", "value"), [("device", "cuda"), ("kernels", "triton"), ("kernels", "reference")])
def test_it_is_refused_with_other_kernels_than_the_native_ones(tiny_model, name, value):
    with pytest.raises(BadSettings, match=f"cannot go with --{name} {value}.* can run {', '.join(NATIVE)}"):
        load(Settings(model=str(tiny_model), instruction_set="baseline", **{name: value}))


@pytest.mark.parametrize(
    ("of_gateway", "of_node", "taken"),
    [
        ("baseline", "auto", "baseline"),
        ("another-processors", "auto", None),
        ("another-processors", "baseline", "baseline"),
    ],
)
def test_a_worker_takes_its_nodes_or_else_the_gateways_if_it_can_run_that(monkeypatch, of_gateway, of_node, taken):
    monkeypatch.setenv("TENURE_INSTRUCTION_SET", of_node)
    sent = Settings(ray="127.0.0.1:6379").model_copy(update={"instruction_set": of_gateway})
    assert for_this_host(sent).instruction_set == taken
