"""Reads the `[[models]]` tables of a settings file, each of which overrides some settings for one model."""

import difflib
import json
from typing import Any

from tenure.engine.audit.records.lookalikes import lookalike
from tenure.gateway.tenancy.readings import float_or_text, listed
from tenure.ops.settings.spellings import by_setting

# These say which model is meant, so outside a table they could only be a mistake.
IDENTIFYING = "model", "revision", "served_model_name"
_OVERRIDABLE = (
    *("context_window", "prefill_pool_tokens", "decode_pool_tokens", "page_size", "prefix_cache_seconds"),
    *("prefill_pool_states", "decode_pool_states", "adapter_pages"),
    *("device", "dtype", "quantize", "speculate", "draft_model"),
    *("kernels", "instruction_set", "threads", "tensor_parallel"),
    *("max_requests", "max_batch", "min_batch", "chunk_tokens", "recheck_share", "generation_config"),
    *("input_price", "cached_input_price", "output_price"),
    *("prefill_workers", "decode_workers", "prefill_tensor_parallel", "decode_tensor_parallel"),
)
_KEYS = "model", "revision", "name", "aliases", *_OVERRIDABLE


def place(number: int) -> str:
    return f"[[models]] number {number}"


def as_settings(tables: object) -> tuple[dict[str, Any], ...]:
    """Each table's `name` and `aliases` become its `served_model_name`. Raises ValueError for a mistake."""
    if isinstance(tables, str):  # from TENURE_MODELS
        tables = json.loads(tables, parse_float=float_or_text)
    if not isinstance(tables, list | tuple) or not all(isinstance(table, dict) for table in tables):
        raise ValueError("Write a [[models]] table in the settings file for each model, with two pairs of brackets")
    read = tuple(_read(table, place(number)) for number, table in enumerate(tables, 1))
    names = [name for table in read for name in table["served_model_name"]]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"The name {repeated!r} is used twice in [[models]]. Give each model a `name` of its own")
    for number, table in enumerate(read):
        earlier = [name for other in read[:number] for name in other["served_model_name"]]
        for name in table["served_model_name"]:
            if taken := lookalike(name, earlier):
                raise ValueError(
                    f"{name!r} and {taken!r} in [[models]] count as one name, since they differ only in case or in "
                    "look-alike letters. Give each model a `name` of its own"
                )
    return read


def _read(given: dict[str, Any], where: str) -> dict[str, Any]:
    table = by_setting(given, where)
    if "served_model_name" in table:
        if "name" in table:
            raise ValueError(f"{where} sets both name and served_model_name, which mean the same. Remove one")
        table["name"] = table.pop("served_model_name")
    for key in sorted(table.keys() - set(_KEYS)):
        close = difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}?" if close else "A setting of the whole server goes above the first table"
        raise ValueError(f"{where} sets {key}, which is not a setting of a model. {hint}")
    if "model" not in table:
        raise ValueError(f"{where} needs a `model`, which is a hub name or a folder")
    own = listed(table.pop("name")) if "name" in table else [table["model"]]
    aliases = listed(table.pop("aliases", []))
    if not own or aliases is None or not isinstance(own[0], str) or not own[0].strip():
        raise ValueError(f"In {where}, the model, its name and each of its aliases must be text in quotes")
    return table | {"served_model_name": tuple(dict.fromkeys(name.strip() for name in (*own, *aliases)))}
