"""Encoders: BERT, RoBERTa and their kin. Each block adds to the residual stream, and a LayerNorm of the sum follows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from tenure.engine.models.architecture import Architecture, Layer
from tenure.engine.models.config import Config, Problem
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Dense, Projections
from tenure.engine.models.parts.part import Block
from tenure.engine.models.parts.places import Places
from tenure.engine.models.pooling import Linear, Pooling
from tenure.engine.models.saved_modules import SavedModules
from tenure.kernels.shapes import ERF_GELU, GELU, SILU, TANH

_ACTIVATIONS = {"gelu": ERF_GELU, "gelu_new": GELU, "gelu_pytorch_tanh": GELU, "silu": SILU}
_CLASSIFIES = "ForSequenceClassification"
_NETWORK = Projections("up_proj", None)


class Bert(Config):
    class_name = "BertModel"
    renamed: ClassVar = {
        r"^model\.(bert|roberta|distilbert)\.": "model.",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"embeddings\.word_embeddings": "embed_tokens",
        r"(encoder|transformer)\.layer\.": "layers.",
        r"attention\.(?:self\.)?([qkv])(?:uery|ey|alue|_lin)": r"self_attn.\1_proj",
        r"attention\.(output\.dense|out_lin)": "self_attn.o_proj",
        r"attention\.output\.LayerNorm": "sa_layer_norm",
        r"intermediate\.dense|ffn\.lin1": "mlp.up_proj",
        r"output\.dense|ffn\.lin2": "mlp.down_proj",
        r"output\.LayerNorm": "output_layer_norm",
    }
    classifier: ClassVar[tuple[str, str] | None] = "model.pooler.dense", "model.classifier"

    architectures: list[str] | None = None
    id2label: dict[str, object] | None = None
    num_labels: int = 2
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: NonNegativeInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "silu"] = "gelu"  # type: ignore[assignment]
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    is_causal: Literal[False] = False  # type: ignore[assignment]
    add_cross_attention: Literal[False] = False
    attention_bias: Literal[True] = True

    @property
    def places(self) -> Places:
        return Places(self.max_position_embeddings, self.type_vocab_size)

    @property
    def architecture(self) -> Architecture:
        usual, places = super().architecture, self.places
        positions = places.positions - (0 if places.padding is None else places.padding + 1)
        return replace(
            usual,
            positions=min(usual.positions, positions),
            epsilon=self.layer_norm_eps,
            layer_inputs=places,
            last_norm="",
        )

    def layer(self, number: int) -> Layer:
        network = Dense(
            self.intermediate_size, projections=_NETWORK, activation=_ACTIVATIONS[self.hidden_act], biased=True
        )
        return (
            Block(None, (self.attention(number),), norm_of_sum="sa_layer_norm"),
            Block(None, (network,), norm_of_sum="output_layer_norm"),
        )

    def attention(self, number: int) -> Attention:
        return replace(super().attention(number), rope=None, bidirectional=True, overwrites_kv=number > 0)

    @classmethod
    def class_names(cls, *, has_pooling: bool) -> list[str]:
        heads = ["Model", "ForMaskedLM", "ForPreTraining", *[_CLASSIFIES] * bool(cls.classifier or has_pooling)]
        return [cls.class_name.removesuffix("Model") + head for head in heads]

    def read_pooling(self, saved: SavedModules) -> Pooling:
        if saved.has_pooling or not (
            self.classifier and self.architectures and self.architectures[0].endswith(_CLASSIFIES)
        ):
            return saved.embedder(is_encoder=True)
        return saved.reranker(hidden=Linear(self.classifier[0], self.hidden_size, TANH), score=self.classifier[1])

    @property
    def unused_modules(self) -> list[str]:
        heads = "model.pooler", "model.cls", "model.vocab_transform", "model.vocab_layer_norm", "model.vocab_projector"
        return [*heads, "lm_head", "model.classifier", "model.pre_classifier"]

    def contradictions(self) -> Iterator[Problem]:
        if self.hidden_size % self.num_attention_heads:
            yield "num_attention_heads", f"It must divide hidden_size, which is {self.hidden_size}"
        labels = len(self.id2label) if self.id2label else self.num_labels
        if self._pooling and self._pooling.task == "rerank" and labels != 1:
            yield "id2label", f"A reranker must have one label, and this classifier has {labels}"
        if self.architecture.positions < 2:
            yield "max_position_embeddings", "It leaves no room for a text"


class Roberta(Bert):
    class_name = "RobertaModel"
    classifier = "model.classifier.dense", "model.classifier.out_proj"

    pad_token_id: NonNegativeInt = 1

    @property
    def places(self) -> Places:
        return replace(super().places, padding=self.pad_token_id)


class XlmRoberta(Roberta):
    class_name = "XLMRobertaModel"


class Camembert(Roberta):
    class_name = "CamembertModel"


class DistilBert(Bert):
    class_name = "DistilBertModel"
    classifier = None  # it has a ReLU, which the kernels lack
    spellings: ClassVar = Config.spellings | {
        "hidden_size": ("dim",),
        "intermediate_size": ("hidden_dim",),
        "num_hidden_layers": ("n_layers",),
        "num_attention_heads": ("n_heads",),
        "hidden_act": ("activation",),
    }

    @property
    def places(self) -> Places:
        return Places(self.max_position_embeddings, types=0)
