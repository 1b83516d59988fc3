"""The `quantization_config` of a checkpoint. A scheme that is not described here is refused by its settings' names."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from tenure.kernels.shapes import WHOLE, Encoding, Storage


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, validate_default=True)


def _unsupported(advice: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported", "{advice}", {"advice": advice})


class Fp8Scheme(_Settings):
    """Only the weights are FP8. Activations keep the precision of --dtype, so a dynamic scale is never needed."""

    quant_method: Literal["fp8"]
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] = (128, 128)

    @property
    def storage(self) -> Storage:
        return Storage("e4m3", self.weight_block_size)


class WeightSettings(_Settings):
    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    strategy: Literal["tensor", "channel", "group", "block"]
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    symmetric: bool = True
    actorder: Literal["weight", "static", False] | None = None  # these two leave the stored columns in their order
    dynamic: Literal[False] = False
    sub_block_structure: None = None
    scale_dtype: Literal["torch.float32", "torch.float16", "torch.bfloat16"] | None = None

    @field_validator("num_bits")
    @classmethod
    def _is_no_fp4(cls, bits: int, earlier: ValidationInfo) -> int:
        if earlier.data.get("type") == "float" and bits == 4:
            raise _unsupported("Floats of four bits, as in NVFP4 and MXFP4, are not supported")
        return bits

    @field_validator("group_size", "block_structure")
    @classmethod
    def _is_given_if_needed(cls, size: Any, earlier: ValidationInfo) -> Any:
        strategy = earlier.data.get("strategy")
        if (earlier.field_name or "").startswith(f"{strategy}_") and (not size or (strategy == "group" and size < 0)):
            raise _unsupported(f"The strategy {strategy!r} needs a size")
        return size

    @field_validator("symmetric")
    @classmethod
    def _fits_a_byte(cls, symmetric: bool, earlier: ValidationInfo) -> bool:
        if not symmetric and (earlier.data.get("num_bits") != 4 or earlier.data.get("strategy") in ("tensor", "block")):
            raise _unsupported("Zero points are supported only for integers of four bits, by group or by channel")
        return symmetric

    @property
    def block(self) -> tuple[int, int]:
        by_strategy = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, self.group_size or WHOLE)}
        return by_strategy.get(self.strategy) or self.block_structure or (WHOLE, WHOLE)


class ActivationSettings(_Settings):
    """A checkpoint's own activation scales are never used: one for a whole batch would break G8. Tenure either keeps
    the precision of --dtype, or gives each group of each token a scale, and both are finer.
    """

    type: Literal["int", "float"] = "int"
    num_bits: Literal[8, 16] = 8


class SchemeGroup(_Settings):
    weights: WeightSettings
    input_activations: ActivationSettings | None = None
    output_activations: None = None


class CompressedTensorsScheme(_Settings):
    quant_method: Literal["compressed-tensors"]
    config_groups: dict[str, SchemeGroup] = Field(min_length=1)
    format: Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
    kv_cache_scheme: None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: None = None
    transform_config: dict[str, Any] | None = None

    @field_validator("config_groups")
    @classmethod
    def _are_alike(cls, groups: dict[str, SchemeGroup]) -> dict[str, SchemeGroup]:
        if len(set(groups.values())) > 1:
            raise _unsupported("All groups must be quantised alike")
        return groups

    @field_validator("sparsity_config", "transform_config")
    @classmethod
    def _changes_nothing(cls, settings: dict[str, Any] | None) -> dict[str, Any] | None:
        if settings and settings.get("format") != "dense":
            raise _unsupported("Sparse storage and transforms are not supported")
        return settings

    @property
    def group(self) -> SchemeGroup:
        return next(iter(self.config_groups.values()))

    @property
    def storage(self) -> Storage:
        weights, activations = self.group.weights, self.group.input_activations
        # A number less its zero point needs five bits, and so a byte.
        small = weights.num_bits == 4 and weights.symmetric
        encoding: Encoding = "e4m3" if weights.type == "float" else "int4" if small else "int8"
        is_w8a8 = encoding == "int8" and weights.block[1] == WHOLE and activations == ActivationSettings()
        return Storage(encoding, weights.block, is_w8a8)


class _Method(_Settings):
    quant_method: Literal["fp8", "compressed-tensors"]


Scheme = Fp8Scheme | CompressedTensorsScheme


def read_scheme(settings: object) -> Scheme | None:
    if settings is None:
        return None
    is_fp8 = _Method.model_validate(settings).quant_method == "fp8"
    return (Fp8Scheme if is_fp8 else CompressedTensorsScheme).model_validate(settings)
