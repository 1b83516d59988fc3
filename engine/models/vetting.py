"""Reads config.json, and refuses by name whatever would change the answer and is not implemented."""

from collections.abc import Iterator
from typing import Any, NoReturn

from pydantic import ValidationError

from tenure.engine.models.architecture import Architecture
from tenure.engine.models.config import Config, Problem
from tenure.engine.models.families import FAMILIES, WRAPPERS
from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Mixture
from tenure.engine.models.parts.part import STATE
from tenure.engine.models.saved_modules import SavedModules
from tenure.engine.models.schemes import scheme_beside_config
from tenure.kernels.shapes import Routing

# Each of these is refused in a family that does not declare it.
_UNIMPLEMENTED = {
    "mlp_bias": "Biases in the feed-forward layers are not supported",
    "dual_chunk_attention_config": "Dual chunk attention is not supported",
    "use_mrope": "Multimodal rope is not supported",
    "per_layer_config": "This family's layers all have the same settings",
    "llama_4_scaling": "Scaling queries by their position is not supported",
    "shared_expert_intermediate_size": "A shared expert with a gate of its own is not supported",
}
_BITSANDBYTES = (
    "Weights that bitsandbytes rounded, as for QLoRA, are not supported. Merge the adapter into the base model in 16 "
    "bits, as Unsloth's merged_16bit does. To save memory, serve that with --quantize int4"
)
_OTHER_CLASSES = (
    "A decoder gives embeddings if it has sentence-transformers' modules.json. Decoders and DistilBERT cannot rerank"
)
_REMOTE_CODE = (
    "Tenure runs no code from a model's repository, and that code may attend or pool in its own way. "
    "If transformers' own class gives the same vectors, remove auto_map"
)
_BY_LAYER = "layer_types", "no_rope_layers", "mlp_layer_types", "indexer_types", "index_topk_pattern"


def read_config(files: ModelFiles) -> Config:
    fields, saved = files.read_json("config.json"), SavedModules(files)
    if fields.get("quantization_config") or not (beside := scheme_beside_config(files)):
        return vetted(files.name, fields, saved)
    return vetted(files.name, fields | {"quantization_config": beside[1]}, saved, scheme_file=beside[0])


def vetted(
    model: str, fields: dict[str, Any], saved: SavedModules | None = None, scheme_file: str | None = None
) -> Config:
    """`fields` is what a config.json holds. Its quantization_config may have come from another file."""

    def refuse(name: str, value: object, advice: str) -> NoReturn:
        file = "config.json"
        if scheme_file and name.startswith("quantization_config."):
            file, name = scheme_file, name.partition(".")[2]
        raise ModelError(f"Cannot serve {model}: in {file}, {name} is {value!r}. {advice}.")

    if wrapper := WRAPPERS.get(str(fields.get("model_type"))):
        if not isinstance(fields.get("text_config"), dict):
            refuse("text_config", fields.get("text_config"), "It must hold the settings of the language model")
        fields = wrapper.language_model(fields)
    if not (family := FAMILIES.get(str(fields.get("model_type")))):
        supported = dict.fromkeys(name.removesuffix("_text") for name in (*FAMILIES, *WRAPPERS))
        refuse("model_type", fields.get("model_type"), f"The supported ones are {', '.join(supported)}")
    class_names = family.class_names(has_pooling=bool(saved and saved.has_pooling))
    for name, advice in _unimplemented(family, [wrapper.class_name, *class_names] if wrapper else class_names, fields):
        refuse(name, fields[name], advice)

    settings = family.with_present_names(fields)
    try:
        config = family.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(str(part) for part in first["loc"] if "[" not in str(part) and "-" not in str(part))
        value = None if first["type"] == "missing" else first["input"]
        setting, *inside = name.split(".")
        refuse(".".join([family.spelling(setting, fields), *inside]), value, _advice(first["type"], first["msg"]))
    config = config.with_pooling(saved) if saved else config
    for name, advice in _contradictions(config, settings):
        values = dict(config.rope_parameters) | dict(config) | settings
        refuse(family.spelling(name, fields), values.get(name), advice)
    return config


def _unimplemented(family: type[Config], class_names: list[str], fields: dict[str, Any]) -> Iterator[Problem]:
    # FSDP renames the class of a model that it shards, and the name gets saved.
    known = [[prefix + name] for name in class_names for prefix in ("", "FSDP")]
    if fields.get("architectures") not in (None, *known):
        yield "architectures", f"Only {' or '.join(class_names)} is supported. {_OTHER_CLASSES}"
    if isinstance(scheme := fields.get("quantization_config"), dict) and _is_bitsandbytes(scheme):
        yield "quantization_config", _BITSANDBYTES
    if isinstance(scheme := fields.get("quantization"), dict) and {"bits", "group_size"} <= scheme.keys():
        yield "quantization", "Weights that MLX rounded are not supported. Dequantise them with mlx_lm"
    unread = {name: value for name, value in fields.items() if name not in family.model_fields}
    yield from ((name, advice) for name, advice in _UNIMPLEMENTED.items() if unread.get(name))
    if isinstance(kinds := unread.get("layer_types"), list) and any(kind != "full_attention" for kind in kinds):
        yield "layer_types", "This family's layers all attend alike"


def _is_bitsandbytes(scheme: dict[str, Any]) -> bool:
    return scheme.get("quant_method") == "bitsandbytes" or any(map(scheme.get, ("load_in_4bit", "load_in_8bit")))


def _contradictions(config: Config, settings: dict[str, Any]) -> Iterator[Problem]:
    """Settings that are each valid, but that do not fit together. The caller stops at the first."""
    for name in _BY_LAYER:
        if (listed := getattr(config, name, None)) and len(listed) < config.num_hidden_layers:
            yield name, f"It needs an entry for each of the {config.num_hidden_layers} layers"
    yield from config.contradictions()
    model, rope, window = config.architecture, config.rope_parameters, settings.get("sliding_window")
    if model.pooling and any(name.startswith("AutoModel") for name in settings.get("auto_map") or ()):
        yield "auto_map", _REMOTE_CODE
    if not model.caches.keys() - {STATE}:
        yield "layer_types", "At least one layer must be an attention layer"
    if not hasattr(config, "sliding_window") and isinstance(window, int) and window < model.positions:
        yield "sliding_window", "This family has no sliding window"
    if rope.is_partial and "partial_rotary_factor" not in config.rope_defaults:
        yield "partial_rotary_factor", "This family supports only 1"
    if rope.rope_type == "yarn" and rope.mscale not in (0, 1) and not rope.mscale_all_dim:
        yield "mscale", "Implementations disagree about what it means without mscale_all_dim"
    for attention in model.each(Attention):
        yield from _impossible_attention(attention)
    for mixture in model.each(Mixture):
        yield from _impossible_routing(mixture.routing)


def _impossible_attention(attention: Attention) -> Iterator[Problem]:
    (query, kv, size), rope = attention.heads, attention.rope
    if query % kv:
        yield "num_key_value_heads", f"It must divide num_attention_heads, which is {query}"
    if size % 2 or not size:
        yield "head_dim", f"A head must have an even size, and these have {size}"
    if rope and (rope.size % 2 or not rope.size):
        yield "partial_rotary_factor", f"Rope must turn an even number of a head's {size} numbers, and not {rope.size}"


def _impossible_routing(routing: Routing) -> Iterator[Problem]:
    group, left_over = divmod(routing.experts, routing.groups)
    if left_over or (group < 2 and routing.groups > 1):
        yield "n_group", f"It must divide the {routing.experts} experts into groups of two or more"
    if routing.chosen_groups > routing.groups:
        yield "topk_group", f"It must not exceed n_group, which is {routing.groups}"
    if routing.chosen > (available := group * routing.chosen_groups):
        yield "num_experts_per_tok", f"There are only {available} experts to choose from"


def _advice(kind: str, message: str) -> str:
    if kind == "extra_forbidden":
        return "That option is not supported"
    return message.replace("Input should be", "Tenure supports only") if kind == "literal_error" else message


def require_generating(name: str, model: Architecture, purpose: str) -> None:
    if model.pooling:
        raise ModelError(f"{name} gives vectors or scores, and {purpose} needs a model that generates text.")


def require_splittable(name: str, model: Architecture, ranks: int) -> None:
    if ranks not in (possible := model.possible_ranks):
        raise ModelError(
            f"{name} cannot be split into {ranks} ranks, because each needs an equal number of its attention heads. "
            f"--tensor-parallel can be {', '.join(map(str, possible))}."
        )
