"""PEFT's adapter_config.json: which modules it adapts, with what rank and scale, and what it asks that is refused."""

import functools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tenure.engine.adapters.stored import AdapterError

_MOST_BYTES = 1 << 24
MERGE = "Merge the adapter into its model with PEFT's merge_and_unload(), and serve that model."

_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that were trained in full",
    "trainable_token_indices": "trained embeddings of tokens",
    "lora_bias": "trained biases",
    "target_parameters": "updates to routed experts or other parameters",
    "alora_invocation_tokens": "aLoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "layer_replication": "replicated layers",
}
# These matter only in training, or to a method that another key turns on.
_WITHOUT_EFFECT = {f"{name}_config" for name in ("megatron", "runtime", "loftq", "eva", "corda", "astra", "lora_ga")}
_WITHOUT_EFFECT |= {"quantization_config", "use_cache", "use_gradient_checkpointing"}
# PEFT ignores a key that it does not know. So does Tenure, unless it is named as PEFT names those of LoRA's variants.
_VARIANT = re.compile(r"use_\w+|\w+_config")
_KEEP_THE_BASE = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"  # the values of `init_lora_weights`

_Names = str | list[str] | None
_Rank = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]


class PeftConfig(msgspec.Struct, frozen=True, dict=True):
    """The defaults are PEFT's."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: _Names = None
    exclude_modules: _Names = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: _Names = None

    @classmethod
    def read(cls, path: Path) -> "PeftConfig":
        try:
            with path.open("rb") as file:
                given = json.loads(file.read(_MOST_BYTES))  # it knows a byte order mark
            if not isinstance(given, dict):
                raise ValueError("it holds no JSON object")
            fields = {name: value for name, value in given.items() if value is not None}
            _require_plain_lora(fields)
            return msgspec.convert(fields, cls, strict=False)
        except AdapterError:
            raise
        except (ValueError, RecursionError) as error:
            raise AdapterError(f"{path} is not a config of PEFT's: {error}.") from error

    @property
    def patterns(self) -> list[str]:
        given = self.target_modules, self.exclude_modules, self.layers_pattern, self.rank_pattern, self.alpha_pattern
        return [pattern for names in given for pattern in ([names] if isinstance(names, str) else names or ())]

    def rank_of(self, module: str) -> int:
        """`module` is the name that it had in training, here and below."""
        return int(_first_match(self._ranks, module, self.r))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _first_match(self._alphas, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Without `target_modules`, PEFT picks by the model's family, and so saved only what it would pick again."""
        targets = self.target_modules
        if self.exclude_modules and _is_among(self.exclude_modules, module):
            return False
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return True
        if isinstance(targets, str) or module in targets:
            return _is_among(targets, module)
        return _is_among(targets, module) and self._is_in_a_chosen_layer(module)

    @functools.cached_property
    def _ranks(self) -> list[tuple[re.Pattern[str], float]]:
        """Some tools write a pattern for every layer, which are more than `re` keeps."""
        return _compiled(self.rank_pattern)

    @functools.cached_property
    def _alphas(self) -> list[tuple[re.Pattern[str], float]]:
        return _compiled(self.alpha_pattern)

    def _is_in_a_chosen_layer(self, module: str) -> bool:
        chosen, names = self.layers_to_transform, self.layers_pattern or r"[^.]*"
        if chosen is None or chosen == []:
            return True
        patterns = [names] if isinstance(names, str) else names
        found = (re.match(rf"(?:^|.*?\.){pattern}\.(?P<layer>\d+)\.", module) for pattern in patterns)
        layer = next((int(match["layer"]) for match in found if match), None)
        return layer in ([chosen] if isinstance(chosen, int) else chosen)


def _require_plain_lora(fields: dict[str, Any]) -> None:
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise AdapterError(f"The adapter's peft_type is {kind}, and only LORA is supported.")
    if (task := fields.get("task_type", "CAUSAL_LM")) in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise AdapterError(f"The adapter's task_type is {task}, and only models that generate text take adapters.")
    if (bias := fields.get("bias", "none")) != "none":
        raise AdapterError(f"The adapter's bias is {bias!r}, and trained biases are not supported. {MERGE}")
    start = fields.get("init_lora_weights", True)
    if (start.lower() if isinstance(start, str) else start) not in _KEEP_THE_BASE:
        raise AdapterError(
            f"The adapter's init_lora_weights is {start!r}, which changes the base model's weights. Save it with "
            "PEFT's path_initial_model_for_weight_conversion, which makes a plain LoRA of it, or merge it."
        )
    for name, value in fields.items():
        is_known = name in _WITHOUT_EFFECT or name in PeftConfig.__struct_fields__
        if value and not is_known and (name in _REFUSED or _VARIANT.fullmatch(name)):
            what = _REFUSED.get(name, "that variant of LoRA")
            raise AdapterError(f"The adapter's config sets {name}, and Tenure does not support {what}. {MERGE}")


def _compiled(patterns: Mapping[str, float]) -> list[tuple[re.Pattern[str], float]]:
    return [(re.compile(rf"(.*\.)?({pattern})$"), value) for pattern, value in patterns.items()]


def _first_match(patterns: list[tuple[re.Pattern[str], float]], module: str, default: float) -> float:
    return next((value for pattern, value in patterns if pattern.match(module)), default)


def _is_among(names: str | list[str], module: str) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(module == name or module.endswith(f".{name}") for name in names)
