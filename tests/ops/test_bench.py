"""That the benchmarks run and report. What they measure is never judged here."""


def test_a_workload_is_timed_in_a_scratch_directory(tenure, tiny_model):
    figure = tenure.json("bench", "solo", "--model", tiny_model)["figures"][0]
    assert (figure["name"], figure["unit"], figure["value"] > 0) == ("solo", "tokens/s", True)
    assert list(tenure.data_dir.iterdir()) == []
    assert "There is no benchmark" in tenure("bench", "sollo", status=2).stderr


def test_every_part_of_the_overhead_is_timed(tenure, tiny_model):
    figures = tenure.json("bench", "overhead", "--model", tiny_model)["figures"]
    assert [figure["value"] > 0 for figure in figures] == [True] * 5
