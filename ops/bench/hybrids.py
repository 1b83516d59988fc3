"""The race with llama.cpp on models that keep a state, with random weights in their published shapes."""

import shutil
from collections.abc import Iterator, Mapping
from typing import Any

from tenure.ops.bench.figure import Figure
from tenure.ops.bench.peer import RANDOM
from tenure.ops.bench.race import Race
from tenure.ops.bench.random_files import write_random_checkpoint
from tenure.ops.settings import Settings

PUBLISHED: dict[str, dict[str, Any]] = {  # each shape, as config.json gives it
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]},
        "tie_word_embeddings": True,
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
}
_WINDOW = {"max_position_embeddings": 8192}  # a longer one only slows the start
_WORKLOADS = "solo", "crowd", "prefill"


def hybrids(settings: Settings, configs: Mapping[str, dict[str, Any]] = PUBLISHED) -> Iterator[Figure]:
    """Speculation is off, since random weights say nothing about drafts."""
    folder = settings.data_dir / RANDOM
    model = {"model": str(folder), "revision": None, "dtype": "bfloat16", "speculate": "off", "draft_model": None}
    for name, config in configs.items():
        write_random_checkpoint(config | _WINDOW, folder)
        race = Race(settings.model_copy(update=model), enough_seconds=10)
        for figure in race.run({None: ["agreement", *_WORKLOADS], "int4": _WORKLOADS}):
            yield figure._replace(name=f"{name} {figure.name}")
        shutil.rmtree(settings.data_dir)  # the disk holds one model at a time
