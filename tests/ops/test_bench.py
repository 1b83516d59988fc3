"""That the benchmarks run and report. What they measure is never judged here."""

import importlib.util

import pytest

from tenure.ops.bench import embeddings, hybrids, overhead, proofs
from tenure.ops.bench.peer import RANDOM
from tenure.ops.bench.race import Race
from tenure.ops.bench.random_files import write_random_checkpoint
from tenure.ops.settings import Settings

HAS_PEER = all(map(importlib.util.find_spec, ("llama_cpp", "gguf")))
SMALL = {"vocab_size": 40_960, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
SHRUNK = {name: config | SMALL for name, config in hybrids.PUBLISHED.items()}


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
    assert [figure["value"] > 0 for figure in figures] == [True] * 8


@pytest.mark.long
def test_the_proofs_that_are_timed_verify(tiny_model, tmp_path, monkeypatch):
    for name, value in {"_CROWD_SECONDS": 0.1, "_RESPONSES": 48_000, "_LEAVES": 16_000, "_TENANTS": 300}.items():
        monkeypatch.setattr(proofs, name, value)
    figures = proofs.proofs(Settings(model=str(tiny_model), data_dir=tmp_path))
    assert [figure.value > 0 for figure in figures] == [True] * 7


@pytest.mark.long
def test_the_hosts_time_and_the_cost_of_ranks_are_measured(tenure):
    figures = {figure["name"]: figure["value"] for figure in tenure.json("bench", "host", "ranks")["figures"]}
    assert figures["host, 16,384 tokens each: planning ahead"] > 0
    assert figures["8 ranks, 256 rows: bytes"] > 15_000


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("model", SHRUNK)
def test_a_random_hybrid_is_served_in_both_precisions_and_then_deleted(model, tmp_path):
    figures = hybrids.hybrids(Settings(data_dir=tmp_path / "hybrids"), {model: SHRUNK[model]})
    targets = {figure.name: figure.at_least for figure in figures if figure.value > 0}
    raced = [f"{model} {precision}{work}" for precision in ("", "int4 ") for work in ("solo", "crowd", "prefill")]
    assert targets.keys() >= set(raced)
    assert [targets.get(f"{name}, ratio") for name in raced] == [1 if HAS_PEER else None] * 6
    assert (f"{model} logits, from llama.cpp's" in targets) == HAS_PEER
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
@pytest.mark.skipif(not HAS_PEER, reason="needs the bench extra")
@pytest.mark.parametrize("model", SHRUNK)
def test_there_is_no_race_if_llama_cpp_has_another_rope(model, tmp_path):
    from tenure.engine.models.files import ModelFiles
    from tenure.ops.bench.gguf_export import export

    write_random_checkpoint(SHRUNK[model], tmp_path / RANDOM)
    race = Race(Settings(model=str(tmp_path / RANDOM), dtype="bfloat16", data_dir=tmp_path))
    assert [figure.met for figure in race.run({None: ["agreement"]})] == [True]

    write_random_checkpoint(SHRUNK[model] | {"rope_scaling": {"rope_theta": 10}}, tmp_path / "other")
    export(ModelFiles.locate(str(tmp_path / "other")), tmp_path / "bfloat16.gguf")
    with pytest.raises(OSError, match="run different models"):
        list(race.run({None: ["agreement"]}))


@pytest.mark.long
def test_embeddings_are_timed_beside_a_peer_that_gives_the_same_vectors(tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "_TEXTS", 4)
    monkeypatch.setattr(embeddings, "_REQUEST_TEXTS", 3)
    figures = {figure.name: figure.value for figure in embeddings.embeddings(Settings(data_dir=tmp_path, threads=1))}
    assert figures["embeddings, ratio to sentence-transformers"] > 0
    assert max(value for name, value in figures.items() if "difference" in name) < 1e-5


@pytest.mark.long
def test_adapters_are_timed_against_their_base_model(tenure, tiny_model):
    figures = tenure.json("bench", "adapters", "--model", tiny_model)["figures"]
    assert [figure["value"] > 0 for figure in figures] == [True] * 6
