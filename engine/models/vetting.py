"""Reads config.json, and refuses by name whatever would change the answer and is not implemented."""

from collections.abc import Iterator
from typing import Any, NoReturn

from pydantic import ValidationError

from tenure.engine.models.architecture import Architecture, Latent
from tenure.engine.models.config import CommonConfig, Config
from tenure.engine.models.families import FAMILIES, Family
from tenure.engine.models.files import ModelError, ModelFiles

Problem = tuple[str, str]  # a setting's name, and advice

_UNIMPLEMENTED = {
    "mlp_bias": "Biases in the feed-forward layers are not supported",
    "dual_chunk_attention_config": "Dual chunk attention is not supported",
    "use_mrope": "Multimodal rope is not supported",
    "llama_4_scaling": "Scaling queries by their position is not supported",
    "shared_expert_intermediate_size": "A shared expert with a gate of its own is not supported",
}
_BITSANDBYTES = (
    "Weights that bitsandbytes rounded, as for QLoRA, are not supported. Merge the adapter into the base model in 16 "
    "bits, as Unsloth's merged_16bit does. To save memory, serve that with --quantize int4"
)
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"  # each family has its own name for one thing
_BY_LAYER = "layer_types", "no_rope_layers", "mlp_layer_types", "indexer_types", "index_topk_pattern"


def read_config(files: ModelFiles) -> Config:
    fields = files.read_json("config.json")

    def refuse(name: str, value: object, advice: str) -> NoReturn:
        if name == "n_routed_experts":
            name = next((own for own in _EXPERT_COUNTS if own in fields), name)
        raise ModelError(f"Cannot serve {files.name}: in config.json, {name} is {value!r}. {advice}.")

    if not (family := FAMILIES.get(str(fields.get("model_type")))):
        refuse("model_type", fields.get("model_type"), f"The supported ones are {', '.join(FAMILIES)}")
    for name, advice in _unimplemented(family, fields):
        refuse(name, fields[name], advice)

    settings = _with_present_names(family.defaults | fields)
    own = {name: value for name, value in settings.items() if name in CommonConfig.model_fields | family.defaults}
    try:
        config = Config.model_validate(own)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(str(part) for part in first["loc"] if "[" not in str(part) and "-" not in str(part))
        refuse(name, None if first["type"] == "missing" else first["input"], _advice(first["type"], first["msg"]))
    for name, advice in _contradictions(config, family, settings):
        refuse(name, settings.get(name, settings["rope_parameters"].get(name)), advice)
    return config


def _unimplemented(family: Family, fields: dict[str, Any]) -> Iterator[Problem]:
    # FSDP renames the class of a model that it shards, and the name gets saved.
    if fields.get("architectures") not in (None, [family.class_name], [f"FSDP{family.class_name}"]):
        yield "architectures", f"Only {family.class_name} is supported"
    if isinstance(scheme := fields.get("quantization_config"), dict) and _is_bitsandbytes(scheme):
        yield "quantization_config", _BITSANDBYTES
    if isinstance(scheme := fields.get("quantization"), dict) and {"bits", "group_size"} <= scheme.keys():
        yield "quantization", "Weights that MLX rounded are not supported. Dequantise them with mlx_lm"
    yield from ((name, advice) for name, advice in _UNIMPLEMENTED.items() if fields.get(name))
    yield from ((name, "This family supports only true") for name in family.always if not fields.get(name, True))
    kinds = fields.get("layer_types")
    usual = "full_attention", "indexed_attention" if "index_topk" in family.defaults else None
    if "layer_types" not in family.defaults and isinstance(kinds, list) and any(kind not in usual for kind in kinds):
        yield "layer_types", "This family's layers all attend alike"


def _is_bitsandbytes(scheme: dict[str, Any]) -> bool:
    return scheme.get("quant_method") == "bitsandbytes" or any(map(scheme.get, ("load_in_4bit", "load_in_8bit")))


def _contradictions(config: Config, family: Family, settings: dict[str, Any]) -> Iterator[Problem]:
    """Settings that are each valid, but that do not fit together. The caller stops at the first."""
    for name in _BY_LAYER:
        if (listed := getattr(config, name)) and len(listed) < config.num_hidden_layers:
            yield name, f"It needs an entry for each of the {config.num_hidden_layers} layers"
    if "sliding_attention" in (config.layer_types or ()) and not (config.use_sliding_window and config.sliding_window):
        yield "layer_types", "A sliding layer needs a sliding_window, and use_sliding_window must not be false"
    model, rope = config.architecture, config.rope_parameters
    window = settings.get("sliding_window")
    if "sliding_window" not in family.defaults and isinstance(window, int) and window < model.positions:
        yield "sliding_window", "This family has no sliding window"
    if rope.rope_type == "yarn" and rope.mscale not in (0, 1) and not rope.mscale_all_dim:
        yield "mscale", "Implementations disagree about what it means without mscale_all_dim"
    yield from _impossible_attention(config, model)
    if model.mixture:
        yield from _impossible_routing(config)


def _impossible_attention(config: Config, model: Architecture) -> Iterator[Problem]:
    attention, query = model.attention, config.num_attention_heads
    if not isinstance(attention, Latent):
        if "kv_lora_rank" in config.model_fields_set:
            yield "kv_lora_rank", "This family's attention needs one"
        if query % attention.kv:
            yield "num_key_value_heads", f"It must divide num_attention_heads, which is {query}"
        if attention.size % 2 or not attention.size:
            yield "head_dim", f"A head must have an even size, and these have {attention.size}"
    elif attention.indexer:
        if not attention.query_rank:
            yield "q_lora_rank", "The indexer's queries are made from that vector, so there must be one"
        if attention.indexer.size < attention.heads.rotated:
            yield "index_head_dim", f"It must be at least qk_rope_head_dim, which is {attention.heads.rotated}"
        if not model.layers[0].has_indexer:
            given = next((name for name in _BY_LAYER[-2:] if getattr(config, name)), "index_skip_topk_offset")
            yield given, "The first layer has no earlier indexer to share, so it needs its own"
    elif "index_topk" in config.model_fields_set:
        yield "index_topk", "This family's attention needs one"


def _impossible_routing(config: Config) -> Iterator[Problem]:
    group, left_over = divmod(config.n_routed_experts, config.n_group)
    if "scoring_func" in config.model_fields_set and not config.scoring_func:
        yield "scoring_func", "Tenure supports only 'sigmoid'"
    if left_over or (group < 2 and config.n_group > 1):
        yield "n_group", f"It must divide the {config.n_routed_experts} experts into groups of two or more"
    if config.topk_group > config.n_group:
        yield "topk_group", f"It must not exceed n_group, which is {config.n_group}"
    if config.num_experts_per_tok > (available := group * config.topk_group):
        yield "num_experts_per_tok", f"There are only {available} experts to choose from"


def _with_present_names(fields: dict[str, Any]) -> dict[str, Any]:
    """Gives each setting one name. Before transformers 5, rope's settings lay in several places."""
    rope = {name: fields.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    for group in (fields.get("rope_parameters"), fields.get("rope_scaling")):
        given = group if isinstance(group, dict) else {"rope_type": group}
        rope |= {"rope_type" if name == "type" else name: value for name, value in given.items() if value is not None}
    positions = fields["max_position_embeddings"]
    assumed = {"rope_type": "default", "original_max_position_embeddings": positions}
    original = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") == "yarn" and isinstance(positions, int) and isinstance(original, int) and original > 0:
        assumed["factor"] = positions / original
    return fields | {
        "rope_parameters": assumed | {name: value for name, value in rope.items() if value is not None},
        "dtype": fields.get("dtype") or fields.get("torch_dtype"),
        "n_routed_experts": next((fields[name] for name in _EXPERT_COUNTS if fields.get(name) is not None), None),
        "quantization_config": fields.get("quantization_config") or None,
    }


def _advice(kind: str, message: str) -> str:
    if kind == "extra_forbidden":
        return "That option is not supported"
    return message.replace("Input should be", "Tenure supports only") if kind == "literal_error" else message


def require_splittable(name: str, model: Architecture, ranks: int) -> None:
    if ranks not in (possible := model.possible_ranks):
        raise ModelError(
            f"{name} cannot be split into {ranks} ranks, because each needs an equal number of its attention heads. "
            f"--tensor-parallel can be {', '.join(map(str, possible))}."
        )
