"""Operations as real models have them, for the start-up test to follow. It reads only their shapes and options."""

import torch

from tenure.kernels import interface as op
from tenure.kernels.interface import Buffer
from tenure.kernels.shapes import IDENTITY, SILU, Activation, Heads, Indexer, LatentHeads, Recurrence, Routing, Storage
from tenure.kernels.trial import try_kernels
from tenure.kernels.trial_model import TrialModel
from tenure.kernels.weights import stored_as

FP8 = Storage("e4m3", (128, 128))
LORA = [op.Lora(0, 0, range(2), range(2))]
GELU, SIGMOID = Activation("gelu"), Activation("sigmoid")


class Needs:
    """Each method adds the operations of one part of a model."""

    def __init__(self, dtype=torch.bfloat16, storage=None, quantize=None):
        self.dtype, self.storage, self.quantize, self.ops = dtype, storage, quantize, []
        self.wide, self.narrow, self.vector = Buffer(2), Buffer(2, dtype), torch.empty(2)

    def try_on(self, kernels, page_size=32):
        try_kernels(kernels, self.trial(), page_size, self.quantize, self.storage)

    def trial(self):
        model = TrialModel(self.dtype)
        list(model.following([op.Embed(self.vector, self.wide), *self.ops]))
        return model

    def matrix(self, *shape):
        values = torch.ones(shape or (2, 2), dtype=self.dtype)
        return stored_as(values, self.storage) if self.storage else values

    def more(self, *ops):
        self.ops += ops
        return self

    def products(self, activation=SILU):
        return self.more(
            op.Product(self.narrow, self.matrix(), self.wide, add=True, bias=self.vector, lora=LORA),
            op.GatedProduct(self.narrow, self.matrix(), self.matrix(), Buffer(2, self.dtype), activation, LORA),
        )

    def attention(
        self, heads, *, window=None, pairs=None, norms=2, sinks=False, scales=False, shared=False, wide=False
    ):
        stored = heads._replace(kv=0) if shared else heads
        qkv, width = Buffer((heads.query + 2 * stored.kv) * heads.size), heads.query * heads.size
        rotations, weights = torch.empty(1, 2, pairs or heads.size // 2), torch.empty(norms, heads.size)
        out = Buffer(width) if wide else Buffer(width, self.dtype)
        return self.more(
            op.StoreKv(qkv, rotations, stored, 0, weights if norms else None, query_scales=self._if(scales)),
            op.Attend(qkv, heads, 0, 1, out, window, sinks=self._if(sinks)),
        )

    def latent(self, heads, indexer=None):
        (count, rank, rest), chosen = heads, indexer and Buffer(indexer.top_k, torch.int32)
        queries, rotated, vector = Buffer(count * rank), Buffer(count * rest), Buffer(rank + rest)
        rotations, weights = torch.empty(1, 2, rest // 2), torch.empty(rank)
        self.more(
            op.HeadProduct(self.narrow, self.matrix(count, rank, 2), queries, LORA),
            op.Rotate(rotated, rotations, count, 0, interleaved=True),
            op.Normalise(vector, weights, 0),
            op.Rotate(vector, rotations, 1, rank, interleaved=False),
            op.StoreRow(vector, 0),
        )
        if indexer:
            key, weights = Buffer(indexer.size), torch.empty(indexer.size)
            self.more(op.Normalise(key, weights, 0, bias=weights), op.StoreRow(key, 0))
            self.more(op.ChooseKeys(Buffer(indexer.heads * indexer.size), Buffer(indexer.heads), indexer, 0, chosen))
        return self.more(op.AttendLatent(queries, rotated, heads, 0, 1, chosen, Buffer(count * rank, self.dtype)))

    def experts(self, routing, *, gated=True, biases=False, scales=False, **more):
        matrices = self.matrix(), self.matrix() if gated else None, self.matrix()
        more |= {"biases": op.ExpertBiases(*[self.vector] * 3) if biases else None}
        more |= {"scales": torch.empty(routing.experts) if scales else None}
        bias = self._if(routing.scoring == "sigmoid")
        return self.more(op.Experts(self.narrow, self.wide, routing, bias, *matrices, Buffer(2), **more))

    def convolution(self, width, taps=4, activation=SILU):
        weight = torch.empty(taps, width)
        return self.more(op.Convolve(Buffer(width), weight, weight[0], Buffer(width), 1, 0, activation))

    def scan(self, shape):
        values, gates = shape.heads * shape.value_size, Buffer(shape.heads * (1 + shape.delta_rule))
        x, out = Buffer(2 * shape.key_heads * shape.key_size + values), Buffer(values)
        return self.convolution(x.width).more(
            op.Scan(x, gates, shape, self.vector, out, 1, 0),
            op.RmsNorm(out, self.vector, 0, Buffer(values), parts=shape.heads),
        )

    def small_operations(self):
        return self.more(
            op.RmsNorm(Buffer(2), self.vector, 0, self.wide, add=True),
            op.Activate(self.wide, SIGMOID, self.narrow, times=Buffer(2)),
            op.Activate(Buffer(1), SIGMOID, self.wide, times=Buffer(2), add=True),
            op.Activate(self.wide, Activation("soft_cap", 30), self.wide),
            op.Copy(Buffer(2), range(1), self.wide),
        )

    def _if(self, is_wanted):
        return self.vector if is_wanted else None


# What is particular to some published models, at their own sizes.
PUBLISHED = {
    "GLM-5.3": lambda needs: needs.latent(LatentHeads(64, 512, 64), Indexer(32, 128, 2048)).experts(
        Routing(256, 8, "sigmoid", scale=2.5)
    ),
    "DeepSeek-V3": lambda needs: needs.latent(LatentHeads(128, 512, 64)).experts(
        Routing(256, 8, "sigmoid", True, 2.5, 8, 4)
    ),
    "Granite 3.1": lambda needs: needs.attention(Heads(16, 8, 64), norms=0).products().experts(Routing(32, 8)),
    "Qwen3.5": lambda needs: (
        needs.attention(Heads(32, 2, 256), pairs=32, wide=True).scan(Recurrence(32, 16, 128, 128, True))
    ).small_operations(),
    "gpt-oss": lambda needs: (
        needs.attention(Heads(64, 8, 64), norms=0, sinks=True)
        .attention(Heads(64, 8, 64), window=128, norms=0, sinks=True)
        .experts(Routing(32, 4), biases=True, activation=Activation("clamped_silu", 7, 1.702))
    ),
    "Gemma 4": lambda needs: (
        needs.attention(Heads(32, 16, 256), window=1024, norms=3)
        .attention(Heads(32, 4, 512), norms=3)
        .attention(Heads(32, 4, 512), shared=True)
        .products(GELU)
        .experts(Routing(128, 8), scales=True, activation=GELU, add=False)
    ),
    "Nemotron-H": lambda needs: (
        needs.attention(Heads(32, 2, 128), norms=0)
        .scan(Recurrence(64, 8, 128, 64, False))
        .experts(Routing(128, 6, "sigmoid", scale=2.5), gated=False, activation=Activation("relu_squared"))
    ),
    "LFM2": lambda needs: needs.attention(Heads(32, 8, 64)).convolution(2048, 3, IDENTITY),
    "Ministral 3": lambda needs: needs.attention(Heads(32, 8, 128), norms=0, scales=True),
}


def published(name, *given, **more):
    return PUBLISHED[name](Needs(*given, **more))
