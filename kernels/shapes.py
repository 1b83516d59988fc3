"""The sizes that operations are described by. This needs no torch, so a model can be sized up without loading it."""

from typing import Literal, NamedTuple

# e4m3 is the usual kind of FP8. Unsigned integers have zero points. The numbers of MXFP4 and NVFP4 are both e2m1.
Encoding = Literal["e4m3", "int8", "int4", "uint8", "uint4", "mxfp4", "nvfp4"]
FOUR_BITS = "int4", "uint4", "mxfp4", "nvfp4"
Precision = Literal["int8", "int4"]

GROUP = 64  # numbers of depth that share a scale in a product of integers
STATE_COLUMNS = 32  # a scan's state has room for a multiple of this many values
WHOLE = 1 << 24  # as the side of a block, it covers any matrix


def own_kv_heads(heads: int, rank: int, ranks: int) -> range:
    """With more ranks than KV heads, neighbouring ranks each keep a copy of one."""
    first = rank * heads // ranks
    return range(first, first + max(1, heads // ranks))


def is_first_to_hold(heads: int, rank: int, ranks: int) -> bool:
    return rank * heads % ranks == 0


class Heads(NamedTuple):
    """Grouped-query attention: each of `kv` key and value heads serves several query heads."""

    query: int
    kv: int
    size: int


class LatentHeads(NamedTuple):
    """Latent attention (MLA). A token keeps one vector for all heads: `rank` numbers, and then `rotated` more."""

    query: int
    rank: int
    rotated: int


class Indexer(NamedTuple):
    """Sparse attention (DSA): it scores every earlier token, and attention reads only the best `top_k`."""

    heads: int
    size: int
    top_k: int


class Recurrence(NamedTuple):
    """Heads that each keep a matrix of keys by values. Each of `key_heads` queries and keys serves several of them."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    delta_rule: bool  # the gated delta rule, or else Mamba-2

    @property
    def state_width(self) -> int:
        return self.heads * self.key_size * -(-self.value_size // STATE_COLUMNS) * STATE_COLUMNS


class Activation(NamedTuple):
    """`gelu` is the form with tanh, and `erf_gelu` the exact one. `soft_cap` is `limit * tanh(x / limit)`.

    `clamped_silu` is gpt-oss's: `g * sigmoid(slope * g)` with g at most `limit`. What it gates is kept within the limit
    too, and then has 1 added.
    """

    function: Literal["silu", "identity", "sigmoid", "gelu", "relu_squared", "clamped_silu", "soft_cap", "erf_gelu"]
    limit: float = 0
    slope: float = 1


SILU, IDENTITY, SIGMOID = Activation("silu"), Activation("identity"), Activation("sigmoid")
GELU, ERF_GELU, TANH = Activation("gelu"), Activation("erf_gelu"), Activation("soft_cap", 1)


class Routing(NamedTuple):
    """How a token's experts are chosen and weighted. Every tie goes to the lowest index (G8)."""

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True  # the chosen experts' weights are made to add up to 1
    scale: float = 1  # and then multiplied by this
    groups: int = 1  # the experts are in this many equal groups
    chosen_groups: int = 1  # and are chosen only from the groups whose two best scores add up to most
    epsilon: float = 1e-20  # is added to the sum that `normalise` divides by


class Storage(NamedTuple):
    """How a quantised checkpoint stores its matrices: as small numbers, with a scale for each block."""

    encoding: Encoding
    block: tuple[int, int]  # columns and depth
    integer_products: bool = False  # its numbers may meet activations of eight bits, as in W8A8
    variant: str | None = None  # tells apart two formats that have the same tensors, and read them differently
    only_experts: bool = False

    @property
    def name(self) -> str:
        """For people."""
        return self.encoding.replace("e4m3", "fp8").removeprefix("u")

    @property
    def weight_bytes(self) -> float:
        """Of a weight in memory, with its part of a scale."""
        scale_bytes = 2 if self.encoding == "mxfp4" else 4
        return (0.5 if self.encoding in FOUR_BITS else 1) + scale_bytes / (self.block[0] * self.block[1])


MXFP4, NVFP4 = Storage("mxfp4", (1, 32), integer_products=True), Storage("nvfp4", (1, 16), integer_products=True)
