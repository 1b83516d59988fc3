"""The `quantization_config` of a checkpoint. A scheme that is not described here is refused by its settings' names."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
)
from pydantic_core import PydanticCustomError

from tenure.engine.models.files import SCHEME_FILES, ModelFiles
from tenure.kernels.shapes import MXFP4, NVFP4, WHOLE, Encoding, Storage

_LOWER_CASE = BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)
_GroupSize = Annotated[PositiveInt, BeforeValidator(lambda size: WHOLE if size == -1 else size)]


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, validate_default=True)


def _unsupported(advice: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported", "{advice}", {"advice": advice})


class Fp8Scheme(_Settings):
    """Only the weights are FP8. Activations keep the precision of --dtype, so their scales are never needed."""

    quant_method: Literal["fp8"]
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)  # without it, a matrix has one scale

    @property
    def storage(self) -> Storage:
        return Storage("e4m3", self.weight_block_size or (WHOLE, WHOLE))


class Mxfp4Scheme(_Settings):
    """As gpt-oss stores its experts."""

    quant_method: Literal["mxfp4"]

    @property
    def storage(self) -> Storage:
        return MXFP4._replace(only_experts=True)


class AwqScheme(_Settings):
    quant_method: Literal["awq"]
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: _GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: Literal[True] = True
    version: Annotated[Literal["gemm"], _LOWER_CASE] = Field(
        "gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format")
    )
    backend: Annotated[str | None, _LOWER_CASE] = None

    @field_validator("backend")
    @classmethod
    def _packs_as_autoawq_does(cls, backend: str | None) -> str | None:
        if backend == "llm-awq":
            raise _unsupported("Only AutoAWQ's GEMM packing is supported")
        return backend

    @property
    def storage(self) -> Storage:
        return Storage("uint4", (1, self.group_size), integer_products=True)


class GptqScheme(_Settings):
    """`sym` and `desc_act` need no reading, since the zero points and each depth's group are always stored."""

    quant_method: Literal["gptq"]
    bits: Literal[4, 8]
    group_size: _GroupSize = 128
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], _LOWER_CASE] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32", "torch.int32"] | None = None
    adapter: None = None
    rotation: None = None
    dynamic: dict[str, dict[str, Any] | bool] | None = None  # settings for the modules that match each pattern

    @field_validator("dynamic")
    @classmethod
    def _only_leaves_out(cls, patterns: dict[str, Any] | None, earlier: ValidationInfo) -> dict[str, Any] | None:
        changes = [own for pattern, own in (patterns or {}).items() if own and not pattern.startswith("-:")]
        for name in ("bits", "group_size"):
            given = {own[name] for own in changes if isinstance(own, dict) and isinstance(own.get(name), int)}
            if {WHOLE if value == -1 else value for value in given} - {earlier.data.get(name)}:
                raise _unsupported("All modules that are quantised must have the same bits and group_size")
        return patterns

    @property
    def storage(self) -> Storage:
        return Storage(
            "uint4" if self.bits == 4 else "uint8", (1, self.group_size), self.bits == 4, self.checkpoint_format
        )


_FP8 = Storage("e4m3", (WHOLE, WHOLE))
_ALGORITHMS = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": Storage("e4m3", (1, WHOLE)),
    "FP8_PB_WO": Storage("e4m3", (128, 128)),
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"], NVFP4),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], MXFP4),
}


class ModelOptLayer(_Settings):
    quant_algo: Literal["FP8", "NVFP4", "W4A16_NVFP4"]


class ModelOptScheme(_Settings):
    quant_method: Literal["modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"]
    quant_algo: str
    group_size: NonNegativeInt | None = None
    quantized_layers: dict[str, ModelOptLayer] | None = None  # under MIXED_PRECISION

    @field_validator("quant_algo")
    @classmethod
    def _is_known(cls, algorithm: str) -> str:
        if algorithm.upper() not in _ALGORITHMS:
            raise _unsupported(f"Tenure supports only {', '.join(_ALGORITHMS)}")
        return algorithm.upper()

    @property
    def storage(self) -> Storage:
        if self.quant_algo == "FP8_PB_WO" and (side := self.group_size):
            return Storage("e4m3", (side, side))
        return _ALGORITHMS[self.quant_algo]

    def storage_of(self, *, is_fp8: bool) -> Storage:
        """That of one matrix."""
        return _FP8 if is_fp8 and self.quant_algo == "MIXED_PRECISION" else self.storage


class WeightSettings(_Settings):
    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"]
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    symmetric: bool = True
    actorder: Literal["weight", "static", "group", "dynamic"] | bool | None = None
    dynamic: Literal[False] = False
    sub_block_structure: None = None
    scale_dtype: (
        Literal["torch.float32", "torch.float16", "torch.bfloat16", "torch.float8_e4m3fn", "torch.uint8"] | None
    ) = None

    @field_validator("strategy")
    @classmethod
    def _suits_the_numbers(cls, strategy: str, earlier: ValidationInfo) -> str:
        if _is_fp4(earlier) and not strategy.endswith("group"):
            raise _unsupported("Floats of four bits must be in groups, as in MXFP4 and NVFP4")
        if strategy == "tensor_group" and not _is_fp4(earlier):
            raise _unsupported("That strategy is supported only for NVFP4")
        return strategy

    @field_validator("group_size")
    @classmethod
    def _is_that_of_fp4(cls, size: int | None, earlier: ValidationInfo) -> int | None:
        if _is_fp4(earlier) and size != (MXFP4 if earlier.data.get("strategy") == "group" else NVFP4).block[1]:
            raise _unsupported("MXFP4 has groups of 32, and NVFP4, whose strategy is 'tensor_group', has groups of 16")
        return size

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
        is_int4 = (earlier.data.get("type"), earlier.data.get("num_bits")) == ("int", 4)
        if not symmetric and (not is_int4 or earlier.data.get("strategy") in ("tensor", "block")):
            raise _unsupported("Zero points are supported only for integers of four bits, by group or by channel")
        return symmetric

    @property
    def block(self) -> tuple[int, int]:
        by_strategy = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, self.group_size or WHOLE)}
        return by_strategy.get(self.strategy) or self.block_structure or (WHOLE, WHOLE)


def _is_fp4(earlier: ValidationInfo) -> bool:
    return (earlier.data.get("type"), earlier.data.get("num_bits")) == ("float", 4)


class ActivationSettings(_Settings):
    """A checkpoint's own activation scales are never used: one for a whole batch would break G8. Tenure either keeps
    the precision of --dtype, or gives each group of each token a scale, and both are finer. So is its KV than a
    quantised KV cache that a checkpoint declares.
    """

    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8, 16] = 8


class SchemeGroup(_Settings):
    weights: WeightSettings
    input_activations: ActivationSettings | None = None
    output_activations: None = None


class CompressedTensorsScheme(_Settings):
    quant_method: Literal["compressed-tensors"]
    config_groups: dict[str, SchemeGroup] = Field(min_length=1)
    format: Literal[
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "mxfp4-pack-quantized",
        "nvfp4-pack-quantized",
    ]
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
        if (weights.type, weights.num_bits) == ("float", 4):
            return MXFP4 if weights.strategy == "group" else NVFP4
        # A number less its zero point needs five bits, and so a byte.
        small = weights.num_bits == 4 and weights.symmetric
        encoding: Encoding = "e4m3" if weights.type == "float" else "int4" if small else "int8"
        is_w8a8 = encoding == "int8" and weights.block[1] == WHOLE and activations == ActivationSettings()
        return Storage(encoding, weights.block, is_w8a8)


Scheme = Fp8Scheme | Mxfp4Scheme | AwqScheme | GptqScheme | ModelOptScheme | CompressedTensorsScheme
_SCHEMES: dict[str, type[Scheme]] = {
    method: kind for kind in get_args(Scheme) for method in get_args(kind.model_fields["quant_method"].annotation)
}


class _Method(_Settings):
    quant_method: Annotated[str, _LOWER_CASE]

    @field_validator("quant_method")
    @classmethod
    def _is_known(cls, method: str) -> str:
        if method not in _SCHEMES:
            raise _unsupported("Tenure supports only fp8, mxfp4, awq, gptq, modelopt and compressed-tensors")
        return method


def read_scheme(settings: Any) -> Scheme | None:
    if settings is None:
        return None
    if isinstance(settings, dict) and isinstance(inner := settings.get("quantization"), dict):
        settings = inner  # as ModelOpt's own file has them
    if isinstance(settings, dict) and "quant_algo" in settings:
        if settings["quant_algo"] is None:  # only its KV cache is quantised
            return None
        settings = {"quant_method": "modelopt"} | settings
    method = _Method.model_validate(settings).quant_method
    return _SCHEMES[method].model_validate(settings | {"quant_method": method})


def scheme_beside_config(files: ModelFiles) -> tuple[str, dict[str, Any]] | None:
    """Some libraries save the scheme in a file of their own. This gives that file's name and its settings."""
    for name, method in SCHEME_FILES.items():
        if (settings := files.read_json(name, required=False)) and not _is_unquantised(files):
            return name, {"quant_method": method} | settings
    return None


def _is_unquantised(files: ModelFiles) -> bool:
    """Merging an adapter into 16 bits can leave a scheme's file beside the weights."""
    names = files.tensor_headers()
    return bool(names) and not any(name.endswith((".qweight", ".weight_scale", ".weight_scale_inv")) for name in names)
