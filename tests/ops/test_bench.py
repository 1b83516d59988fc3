"""That the benchmarks run and report. What they measure is never judged here."""

import pytest

from tenure.ops.bench import overhead


def test_every_function_that_the_overhead_times_by_its_name_exists():
    places = [place for part in overhead._PARTS.values() for place in part]
    assert [(owner, name) for owner, names in places for name in names.split() if not hasattr(owner, name)] == []


@pytest.mark.long
def test_a_workload_is_timed_in_a_scratch_directory(tenure, tiny_model):
    figure = tenure.json("bench", "solo", "--model", tiny_model)["figures"][0]
    assert (figure["name"], figure["unit"], figure["value"] > 0) == ("solo", "tokens/s", True)
    assert list(tenure.data_dir.iterdir()) == []
    assert "There is no benchmark" in tenure("bench", "sollo", status=2).stderr


@pytest.mark.long
def test_a_quantised_row_has_real_prompts_its_quality_and_the_hardwares_limit(tenure, tiny_model):
    figures = tenure.json("bench", "editing", "quality", "--quantize", "int4", "--model", tiny_model)["figures"]
    assert [figure["name"] for figure in figures if figure["value"] > 0] == [
        "int4 editing",
        "int4 editing, share of the limit",
        "int4 quality",
    ]


@pytest.mark.long
def test_every_part_of_the_overhead_is_timed(tenure, tiny_model):
    figures = tenure.json("bench", "overhead", "--model", tiny_model)["figures"]
    assert [figure["value"] > 0 for figure in figures] == [True] * 7


@pytest.mark.long
def test_the_hosts_time_and_the_cost_of_ranks_are_measured(tenure):
    figures = {figure["name"]: figure["value"] for figure in tenure.json("bench", "host", "ranks")["figures"]}
    assert figures["host, 16,384 tokens each: planning ahead"] > 0
    assert figures["8 ranks, 256 rows: bytes"] > 15_000
