"""The settings that every family's config.json has, under their own names. Each file in `families` adds its own."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.functional_validators import PlainValidator

from tenure.engine.models.architecture import Architecture, Layer
from tenure.engine.models.exact import ln, sqrt
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Dense
from tenure.engine.models.parts.part import Block, Part
from tenure.engine.models.pooling import Pooling
from tenure.engine.models.rope import Rope
from tenure.engine.models.saved_modules import SavedModules
from tenure.engine.models.schemes import Scheme, read_scheme
from tenure.engine.tensor_names import unwrapped_name
from tenure.kernels.shapes import Heads

Even = Annotated[int, Field(gt=0, multiple_of=2)]
Problem = tuple[str, str]  # a setting's name, and advice

_STACKED_EXPERTS = re.compile(r"(\.experts\.(?:gate_up|up|down)_proj)(?=$|_scale_inv$)")  # these lack the usual ending

_UNPREFIXED = re.compile(r"^(?!(model|backbone|lm_head)\.)")  # a model without a head has no prefix to its names


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"]
    rope_theta: float = Field(10_000, gt=1)
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    factor: PositiveFloat = 1
    original_max_position_embeddings: PositiveInt
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_slow: PositiveFloat = 1
    beta_fast: PositiveFloat = 32
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat = 0
    mscale_all_dim: NonNegativeFloat = 0
    finetuned: bool = False  # says how it was trained, and changes nothing
    # These two come from YaRN's first implementation. transformers ignores them, and so does Tenure.
    attn_factor: float = 1
    extrapolation_factor: float = 1

    @property
    def is_partial(self) -> bool:
        return self.partial_rotary_factor != 1 and self.rope_type != "proportional"

    def rope(self, head_size: int) -> Rope:
        size = int(head_size * self.partial_rotary_factor)
        if self.rope_type == "proportional":  # its pairs and frequencies are those of the whole head
            return Rope(head_size, self.rope_theta, "linear", self.factor, still_pairs=head_size // 2 - size // 2)
        common = size, self.rope_theta, self.rope_type, self.factor, self.original_max_position_embeddings
        if self.rope_type != "yarn":
            return Rope(*common, self.low_freq_factor, self.high_freq_factor)
        magnitude = self.gain(1)
        if self.mscale and self.mscale_all_dim:
            magnitude = self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return Rope(*common, self.beta_slow, self.beta_fast, self.truncate, self.attention_factor or magnitude)

    def gain(self, strength: float) -> float:
        """YaRN enlarges queries and keys by this, since attention over more positions is otherwise too even."""
        return 1 if self.rope_type == "default" else 1 + 0.1 * strength * ln(max(self.factor, 1))


class Config(BaseModel):
    """A family is a subclass that names the parts of its layers. By default, they are Llama's.

    Each default is what transformers assumes where config.json is silent. A setting that a family does not declare
    is not read, just as transformers would not read it.
    """

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    class_name: ClassVar[str]
    rope_defaults: ClassVar[dict[str, Any]] = {}  # only a family that lists partial_rotary_factor has partial rope
    usual_rope: ClassVar[dict[str, Any]] = {}  # where config.json has neither rope_parameters nor rope_scaling
    # For a setting, the names that config.json may give it. The first that is there counts.
    spellings: ClassVar[dict[str, tuple[str, ...]]] = {
        "n_routed_experts": ("num_experts", "num_local_experts", "n_routed_experts"),
        "dtype": ("dtype", "torch_dtype"),
    }
    renamed: ClassVar[dict[str, str]] = {}  # patterns in the names of tensors, and what the family's parts call them

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=10_000)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    hidden_act: Literal["silu"] = "silu"
    is_causal: Literal[True] = True
    rope_parameters: RopeConfig
    quantization_config: Annotated[Scheme | None, PlainValidator(read_scheme)] = None
    dtype: str | None = None

    _pooling: Pooling | None = None  # it comes from other files than config.json

    @classmethod
    def class_names(cls, *, has_pooling: bool) -> list[str]:
        """What `architectures` may say. A decoder without its head is served only for embeddings."""
        stem = cls.class_name.removesuffix("ForCausalLM")
        return [cls.class_name, *[f"{stem}Model", f"{stem}TextModel"] * has_pooling]

    def read_pooling(self, saved: SavedModules) -> Pooling | None:
        return saved.embedder(is_encoder=False) if saved.has_pooling else None

    def with_pooling(self, saved: SavedModules) -> Self:
        config = self.model_copy()
        config._pooling = self.read_pooling(saved)
        return config

    @property
    def architecture(self) -> Architecture:
        rope = self.rope_parameters
        stretched = int(rope.factor * rope.original_max_position_embeddings) if rope.rope_type == "yarn" else 0
        positions, pooling = max(self.max_position_embeddings, stretched), self._pooling
        return Architecture(
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            positions=min(positions, pooling.longest_input or positions) if pooling else positions,
            epsilon=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            storage=self.quantization_config.storage if self.quantization_config else None,
            pooling=pooling,
        )

    def layer(self, number: int) -> Layer:
        mixer = Block("input_layernorm", (self.mixer(number),))
        return mixer, Block("post_attention_layernorm", self.feed_forward(number))

    def mixer(self, number: int) -> Part:
        return self.attention(number)

    def attention(self, number: int) -> Attention:
        query, biased = self.num_attention_heads, self.attention_bias
        heads = Heads(query, self.num_key_value_heads or query, self.head_dim or self.hidden_size // query)
        scale = 1 / sqrt(heads.size or 1)  # a size of 0 is refused later, by name
        return Attention(heads, scale, self.rope_parameters.rope(heads.size), qkv_bias=biased, output_bias=biased)

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        """Their results are added up."""
        return (Dense(self.intermediate_size),)

    @property
    def next_token_layers(self) -> int:
        """They follow the others, and only draft tokens."""
        return 0

    @property
    def unused_modules(self) -> list[str]:
        """A checkpoint may have tensors under these names, which no answer depends on."""
        return [f"model.layers.{self.num_hidden_layers + number}" for number in range(self.next_token_layers)]

    def contradictions(self) -> Iterator[Problem]:
        """The family's own settings that are each valid, but that do not fit together."""
        yield from ()

    def tensor_name(self, stored: str) -> str:
        """The name by which the parts ask for a tensor of the checkpoint."""
        name = _STACKED_EXPERTS.sub(r"\1.weight", unwrapped_name(stored))
        if self._pooling:
            name = _UNPREFIXED.sub("model.", name)
        for pattern, own in self.renamed.items():
            name = re.sub(pattern, own, name)
        return name

    @classmethod
    def with_present_names(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Gives each setting one name, before any is checked."""
        given = {own: fields[name] for own in cls.spellings if (name := cls.spelling(own, fields)) in fields}
        positions = fields.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        is_silent = not (fields.get("rope_parameters") or fields.get("rope_scaling"))
        usual = {"rope_parameters": cls.usual_rope} if is_silent and cls.usual_rope else {}
        rope = rope_settings(cls.rope_defaults | fields | usual, positions)
        return (
            fields | given | {"rope_parameters": rope, "quantization_config": fields.get("quantization_config") or None}
        )

    @classmethod
    def spelling(cls, setting: str, fields: dict[str, Any]) -> str:
        return next((name for name in cls.spellings.get(setting, ()) if fields.get(name) is not None), setting)


def rope_settings(fields: dict[str, Any], positions: object) -> dict[str, Any]:
    """Before transformers 5, rope's settings lay in several places."""
    rope = {name: fields.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    for group in (fields.get("rope_parameters"), fields.get("rope_scaling")):
        given = group if isinstance(group, dict) else {"rope_type": group}
        rope |= {"rope_type" if name == "type" else name: value for name, value in given.items() if value is not None}
    assumed = {"rope_type": "default", "original_max_position_embeddings": positions}
    original = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") == "yarn" and isinstance(positions, int) and isinstance(original, int) and original > 0:
        assumed["factor"] = positions / original
    return assumed | {name: value for name, value in rope.items() if value is not None}
