"""What a model asks of a back end.

A model describes its forward pass once, as a list of operations over named buffers. A back end
compiles the list into a program, so a whole step costs one call however many layers there are.

Every back end keeps one promise (G8): the result for a row depends on that row's own sequence
alone, bit for bit, whatever else is in the batch and however the sequence was cut into spans.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tenure.kernels.integers import Integers
from tenure.kernels.pool import Memory
from tenure.kernels.ranks import ALONE, Ranks
from tenure.kernels.shapes import IDENTITY, SILU, Activation, Heads, Indexer, LatentHeads, Recurrence, Routing
from tenure.kernels.weights import Weight

Matrix = Weight | Integers
Take = Literal["own", "first", "mean"]  # a row's own numbers, or its span's first row, or the mean of its span's rows
LORA_RANK = 16  # of one page of an adapter


@dataclass(frozen=True, eq=False)
class Buffer:
    """A row of activations for each token: float32, or at least the weights' precision where a product reads it."""

    width: int
    dtype: torch.dtype = torch.float32


class Embed(NamedTuple):
    table: Tensor  # [vocabulary, out.width]
    out: Buffer
    scale: float = 1


class EmbedPlaces(NamedTuple):
    """In place: adds the row of each token's type, and then that of its position. See `Span.second_text`.

    With `padding`, positions are RoBERTa's. A token of that number takes that row, and is not counted in its span.
    The others take the rows that follow it.
    """

    out: Buffer
    positions: Tensor  # float32 [positions, out.width]
    types: Tensor | None = None  # float32 [2, out.width]
    padding: int | None = None


class RmsNorm(NamedTuple):
    """Normalises each of a row's `parts` by itself. With `add`, the result is added to `out`."""

    x: Buffer
    weight: Tensor  # [x.width]
    epsilon: float
    out: Buffer
    parts: int = 1
    add: bool = False


class Activate(NamedTuple):
    """`out = activation(x) * times * scale`, or `out += ...` with `add`. A float32 `out` may be one of the inputs."""

    x: Buffer  # as wide as `out`, or one number that serves the whole row
    activation: Activation
    out: Buffer
    times: Buffer | None = None
    scale: float = 1
    add: bool = False


class Copy(NamedTuple):
    """Copies some of a row's columns into another float32 buffer, from its column `at` on."""

    x: Buffer
    columns: range
    out: Buffer
    at: int = 0


class Lora(NamedTuple):
    """Where an adapter's page has its update to some of a product's columns. A page is a list of vectors, each of
    LORA_RANK numbers in the model's dtype.

    For each of a row's pages whose flag is not zero, `x[inputs] @ vectors[a:]` is rounded to that dtype. Its product
    with `vectors[b[i]]` is then added to the sum of column `at + i`, before any bias or activation.
    """

    flag: int  # counted in numbers, and not in vectors
    a: int  # the first input's vector. Those of the others follow it.
    inputs: range
    b: Sequence[int]
    at: int = 0


def whole_blocks(vectors: int) -> int:
    """A and B each take a whole number of blocks in a page. A block is LORA_RANK vectors."""
    return -(-vectors // LORA_RANK) * LORA_RANK


class Product(NamedTuple):
    """`out = x @ weight.T + bias`, or `out += ...` with `add`."""

    x: Buffer
    weight: Matrix  # [out.width, x.width]
    out: Buffer
    add: bool = False
    bias: Tensor | None = None  # [out.width]
    least_bits: int = 4  # that quantising at load must leave a weight. With 16 it is left alone.
    repeated: int = 0  # how many of its last columns an earlier rank computes too
    lora: Sequence[Lora] = ()  # between them, they have each column once and in order


class GatedProduct(NamedTuple):
    """`out = activation(x @ gate.T) * (x @ up.T)`."""

    x: Buffer
    gate: Matrix  # [out.width, x.width]
    up: Matrix  # [out.width, x.width]
    out: Buffer
    activation: Activation = SILU
    lora: Sequence[Lora] = ()  # the columns of `up` are counted after those of `gate`


class HeadProduct(NamedTuple):
    """Each head's part of `x` times that head's own matrix."""

    x: Buffer
    weight: Weight  # [heads, out.width / heads, x.width / heads]
    out: Buffer
    lora: Sequence[Lora] = ()


class ExpertBiases(NamedTuple):
    gate: Tensor  # [experts, inner]
    up: Tensor  # [experts, inner]
    down: Tensor  # [experts, out.width]


class Experts(NamedTuple):
    """Adds to `out` the weighted results of each row's chosen experts, best first. No expert has a capacity limit."""

    x: Buffer
    logits: Buffer  # the router's, one for each expert
    routing: Routing
    bias: Tensor | None  # [experts]: it is added to the scores for the choice, and not for the weights
    gate: Matrix  # [experts, inner, x.width]
    up: Matrix | None  # [experts, inner, x.width]. Without it, the activation gates nothing.
    down: Matrix  # [experts, out.width, inner]
    out: Buffer
    ranks: Ranks = ALONE  # `gate` and `up` have only this rank's part of `inner`, which is gathered before `down`
    activation: Activation = SILU
    biases: ExpertBiases | None = None
    scales: Tensor | None = None  # [experts]: a chosen expert's weight is multiplied by its own
    add: bool = True  # or else `out` is replaced


class StoreKv(NamedTuple):
    """Rotates the queries in place, and writes the rotated keys and the values to each token's slot.

    A layer that attends to another layer's KV has no key or value heads here, and so only prepares its queries.
    """

    out: Buffer  # query heads, then key heads, then value heads
    rotations: Tensor | None  # [positions, 2 (cos, sin), pairs], for a head's first numbers, or None without rope
    heads: Heads
    layer: int  # among those of its cache group
    norms: Tensor | None = None  # [2 (queries, keys) or 3 (and values), heads.size]: RMS norms, before rope
    epsilon: float = 0
    group: int = 0
    query_scales: Tensor | None = None  # [positions]: a query is multiplied by its position's, after rope


class Attend(NamedTuple):
    """Causal attention of each token over its sequence's pages, up to and including its own slot."""

    qkv: Buffer  # only its queries are read, which come first
    heads: Heads
    layer: int
    scale: float  # of the scores
    out: Buffer
    sliding_window: int | None = None  # how many positions a token sees, counting its own. No other is loaded.
    group: int = 0
    sinks: Tensor | None = None  # [heads.query]: the score of one more key in each softmax, whose value is zero
    bidirectional: bool = False  # it reaches to the last token of the span, which must therefore be a whole prompt


class Convolve(NamedTuple):
    """A causal convolution over each channel's last few tokens. Its state is their inputs, without the newest."""

    x: Buffer
    weight: Tensor  # [taps, x.width], oldest first
    bias: Tensor | None  # [x.width]
    out: Buffer
    group: int
    offset: int  # where its `(taps - 1) * x.width` numbers lie in the sequence's state
    activation: Activation = IDENTITY


class Scan(NamedTuple):
    """The gated delta rule, or Mamba-2, whose C, B and x are the query, the key and the value.

    With `step = softplus(gate + bias)`, a head's state S first decays by `exp(-rate * step)`. Mamba-2 then adds
    `outer(key, value) * step`. The delta rule normalises queries and keys to length 1, and adds
    `outer(key, value - key @ S) * sigmoid(second gate)`. The result is `(query * scale) @ S + skip * value`.
    """

    x: Buffer  # query heads, then key heads, then value heads
    gates: Buffer  # one for each head, and under the delta rule then a second one for each
    shape: Recurrence
    constants: Tensor  # [3 (rate, bias, skip), heads]
    out: Buffer  # [heads, value size]
    group: int
    offset: int  # where its `shape.state_width` numbers lie in the sequence's state
    scale: float = 1
    step_limits: tuple[float, float] = (0, math.inf)


class Normalise(NamedTuple):
    """In place, on as many of a row's first numbers as there are weights: a LayerNorm with `bias`, or else RMS."""

    out: Buffer
    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


class Rotate(NamedTuple):
    """In place: applies rope to a part of each head, from its number `first` on."""

    out: Buffer
    rotations: Tensor  # [positions, 2 (cos, sin), pairs]
    heads: int
    first: int
    interleaved: bool  # a pair is two neighbours, and not one number from each half of the part


class StoreRow(NamedTuple):
    """Writes the row into its token's slot, from number `offset` on, in a pool that has one vector for each token."""

    out: Buffer
    offset: int


class ChooseKeys(NamedTuple):
    """Gives each row the positions up to its own that score best, in ascending order. Ties go to the lowest (G8).

    A position's score is the sum over heads of `weights * relu(queries @ key)`, where its key is stored at `offset`.
    """

    queries: Buffer
    weights: Buffer
    indexer: Indexer
    offset: int
    out: Buffer  # int32 [indexer.top_k]. A row near the start of its sequence fills only a part.


class AttendLatent(NamedTuple):
    """Causal attention over the latent vectors at `offset`. All of a vector is the key, and its rank is the value."""

    queries: Buffer  # [heads, rank]
    rotated: Buffer  # [heads, rotated]: the rest of each query
    heads: LatentHeads
    offset: int
    scale: float
    chosen: Buffer | None  # from ChooseKeys. With it, no other position is read.
    out: Buffer  # [heads, rank]


class Pick(NamedTuple):
    """Keeps the rows whose logits are wanted. Later operations run on those rows only."""

    x: Buffer
    out: Buffer
    take: Take = "own"


class Gather(NamedTuple):
    """Fills `out` with the columns of every rank. `x` has this rank's."""

    x: Buffer
    ranks: Ranks
    out: Buffer


Adaptable = Product | GatedProduct | HeadProduct
Op = (
    Embed | EmbedPlaces | RmsNorm | Activate | Copy | Product | GatedProduct | HeadProduct | Experts | Pick | Gather
    | StoreKv | Attend | Convolve | Scan
    | Normalise | Rotate | StoreRow | ChooseKeys | AttendLatent
)  # fmt: skip


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int  # position of the first token
    tables: Sequence[Sequence[int]]  # its pages in each cache group. Only a PageList can begin after position 0.
    outputs: int  # how many of the last tokens need logits
    tentative: int = 0  # how many of the last tokens the states do not take in, until `Program.settle` says so
    adapter: Sequence[int] = ()  # the pages of its LoRA adapter, in order
    second_text: int | None = None  # the position from which an encoder gives its tokens the second type

    def rest(self, kept: int) -> "Span":
        """Its tentative tokens, of which the first `kept` stand. Their products are made, so it needs no adapter."""
        settled = len(self.tokens) - self.tentative
        tokens, start = self.tokens[settled:], self.start + settled
        return self._replace(tokens=tokens, start=start, outputs=0, tentative=self.tentative - kept, adapter=())


class Draw(NamedTuple):
    """How to choose one token. The filters apply in this order, and keep every token tied at their edge."""

    temperature: float  # 0 takes the likeliest token
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    uniform: float  # in [0, 1): the only source of randomness


class Penalties(NamedTuple):
    """What changes one row's logits before a token is chosen. No token is twice in one list."""

    repetition: float
    frequency: float
    presence: float
    seen: "array[int]"  # the tokens that the three penalties apply to
    counts: "array[int]"  # how often the output has each of those
    biased: "array[int]"
    biases: "array[float]"


class Logprobs(NamedTuple):
    chosen: float
    best: tuple[tuple[int, float], ...]  # tokens and their log-probabilities, best first


class KvLayout(NamedTuple):
    """What one token's KV looks like in one cache group: `planes` vectors of `width` numbers."""

    planes: tuple[int, ...]
    width: int
    dtype: torch.dtype
    is_lazy: bool = False  # on a CPU, a page of such a pool takes up memory only once it has been written

    @property
    def token_bytes(self) -> int:
        return math.prod(self.planes) * self.width * self.dtype.itemsize

    @property
    def heads(self) -> int:
        """The parts that ranks can divide among them. A latent vector is one part, which every rank needs."""
        return self.planes[-1] if self.planes else 1

    def of_one(self, ranks: int) -> "KvLayout":
        return self._replace(planes=(*self.planes[:-1], max(1, self.heads // ranks))) if self.planes else self


class Pages(Memory, Protocol):
    page_size: int
    kv: Tensor


class Program(Protocol):
    def run(self, spans: Sequence[Span], pools: Sequence[Tensor], adapters: Tensor | None = None) -> Tensor:
        """Runs one step, and returns the last operation's buffer, which the next step overwrites.

        Each cache group's pool is [pages, layers, 2 (keys, values), kv heads, slots, head size].
        For latent attention it is [pages, slots, width], with all of a token's layers in one vector.
        A pool of states is float32 [pages, 1, width], and is never the first. A sequence starts from what its page
        holds, which must be zeros at position 0.
        A span may have more tables than there are pools, for a draft model.
        The pool of adapters is [pages, 1, numbers], and is only read.
        """

    def settle(self, spans: Sequence[Span], kept: Sequence[int], pools: Sequence[Tensor]) -> None:
        """Follows `run` of the same spans. Each one's states take in the first `kept` of its tentative tokens."""

    def memory_of(self, buffer: Buffer) -> Tensor:
        """A float32 buffer's rows. They can be read after a step, or filled before one."""


class Kernels(Protocol):
    name: str  # for people
    instruction_set: str | None  # only the native kernels have one
    device: torch.device
    dtypes: Sequence[torch.dtype]

    @property
    def arithmetic(self) -> str:
        """Differs between two back ends if, and only if, their results could differ by a bit."""

    @property
    def build(self) -> str:
        """Names the very code that runs, for an investigation."""

    def memory(self, pages: int, page_size: int, layout: KvLayout) -> Pages: ...

    def arrange_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's vectors, with their numbers in this back end's order. Both fill whole blocks."""

    def compile(self, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> Program: ...

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        """One token for each row, or None where the row is no distribution, as when it holds a NaN."""

    def penalise(self, logits: Tensor, penalties: Penalties) -> None:
        """Changes one row in place."""

    def logprobs(self, logits: Tensor, token: int, count: int) -> Logprobs:
        """From one row: the token's, and the `count` best."""
