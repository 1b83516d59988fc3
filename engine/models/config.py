"""A Llama checkpoint's config.json. What is not implemented is refused by name, never ignored."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError, model_validator

from tenure.engine.models.checkpoint import Checkpoint, ModelError


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default"] = "default"
    type: Literal["default"] = "default"
    rope_theta: PositiveFloat = 10_000
    partial_rotary_factor: Literal[1] = 1


class LlamaConfig(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model_type: Literal["llama"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    dtype: str | None = None

    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    sliding_window: None = None
    quantization_config: None = None

    @model_validator(mode="before")
    @classmethod
    def _read_older_names(cls, fields: dict[str, Any]) -> dict[str, Any]:
        rope = {name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields}
        rope |= fields.get("rope_scaling") or fields.get("rope_parameters") or {}
        return fields | {"rope_parameters": rope, "dtype": fields.get("dtype") or fields.get("torch_dtype")}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "LlamaConfig":
        try:
            return cls.model_validate(checkpoint.read_json("config.json"))
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            problem = "is missing" if first["type"] == "missing" else f"is {first['input']!r}. {first['msg']}"
            raise ModelError(f"Cannot serve {checkpoint.name}: in config.json, {field} {problem}.") from error

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads
