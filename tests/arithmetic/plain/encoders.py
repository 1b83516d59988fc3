"""The section "Vectors", and the layers of BERT and its kin. A small model's config says how it is pooled."""

import numpy as np

from tests.arithmetic.plain import operations as op
from tests.arithmetic.plain.model import PlainModel
from tests.arithmetic.plain.numbers import erf_gelu, f32, narrow, sigmoid, soft_cap
from tests.arithmetic.plain.settings import sqrt

# A layer's name, and then those of its query, key, value, output, first norm, network and second norm.
BERT = "encoder.layer", "attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"
BERT += "attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"
DISTILBERT = "transformer.layer", *(f"attention.{name}_lin" for name in ("q", "k", "v", "out"))
DISTILBERT += "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"


def names(config):
    return DISTILBERT if config["model_type"] == "distilbert" else BERT


def classifier(config):
    is_bert = config["model_type"] == "bert"
    return ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")


class Pooled(PlainModel):
    """A decoder that gives a vector."""

    def rows(self, tokens, second_text):
        return self.normed(self.last_norm, self.last_layer(tokens))[0]

    def vector(self, tokens, second_text):
        rows, pooling = self.rows(tokens, second_text), self.config.get("pooling")
        if not pooling:
            hidden, score = classifier(self.config)
            return sigmoid(self.unquantised(score, soft_cap(self.unquantised(hidden, rows[:1]), 1)))[0]
        x = {"cls": rows[0], "lasttoken": rows[-1], "mean": sum(rows) / len(rows)}[pooling["mode"]]
        width = len(x)
        return op.rms_norm(x, f32(1 / sqrt(width)), 1e-24 / width) if pooling["normalised"] else x


class Encoder(Pooled):
    def rows(self, tokens, second_text):
        layers, *modules = names(self.config)
        x = self.layer_norm("embeddings.LayerNorm", self.placed(np.array(tokens), second_text))
        for number in range(self.config["num_hidden_layers"]):
            *qkv, output, first_norm, up, down, second_norm = (f"{layers}.{number}.{name}" for name in modules)
            q, k, v = (one.reshape(len(x), self.heads, -1) for one in self.linear(qkv, x))
            k, v = (narrow(one, self.dtype).swapaxes(0, 1)[None] for one in (k, v))
            attended = op.attention(q, k, v, np.full((len(x), 1, len(x)), True), 1 / sqrt(q.shape[-1]), self.dtype)
            x = self.layer_norm(first_norm, *self.linear([output], attended.reshape(x.shape), stream=x))
            x = self.layer_norm(second_norm, *self.linear([down], erf_gelu(*self.linear([up], x)), stream=x))
        return x

    def placed(self, tokens, second_text):
        x, positions = self.held("embeddings.word_embeddings")[tokens], np.arange(len(tokens))
        if (types := self.tensors.get("embeddings.token_type_embeddings.weight")) is not None:
            x = x + types[np.where(positions >= second_text, min(1, len(types) - 1), 0)]
        if (padding := self.config.get("pad_token_id")) is not None:
            positions = np.where(tokens == padding, padding, padding + np.cumsum(tokens != padding))
        return x + self.tensors["embeddings.position_embeddings.weight"][positions]

    def layer_norm(self, name, x):
        return op.layer_norm(x, self.tensors[f"{name}.weight"], self.epsilon, self.tensors[f"{name}.bias"])
