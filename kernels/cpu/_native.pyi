from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

PANEL: int
QUERY_ROWS: int
MAX_HEAD_SIZE: int
MAX_EXPERTS: int
MAX_TAPS: int
MAX_STATE_SIDE: int
NO_TOKEN: int
OP_BYTES: int
ROUNDED_GROUP_BYTES: int
PROBE_PRODUCTS: int

FLOATS: int
E4M3: int
INT8: int
INT4: int
UINT8: int
UINT4: int
MXFP4: int
NVFP4: int

EMBED: int
EMBED_PLACES: int
LORA: int
RMS_NORM: int
ADD_BIAS: int
PICK: int
REORDER: int
ROUND: int
PRODUCT: int
STORE_KV: int
HEAD_NORM: int
ATTEND: int
NORMALISE: int
ROTATE: int
STORE_ROW: int
CHOOSE_KEYS: int
ATTEND_LATENT: int
ROUTE: int
GROUP_BY_EXPERT: int
EXPERT_PRODUCT: int
ADD_EXPERTS: int
ACTIVATE: int
COPY: int
CONVOLVE: int
SCAN: int
SET_ASIDE: int

def instruction_sets() -> list[str]: ...  # those that this processor can run, fastest first
def start(instruction_set: str, threads: int, /) -> object: ...
def multiplies_pairs(machine: object, /) -> bool: ...
def signed_weights(machine: object, /) -> bool: ...
def run(
    machine: object,
    ops: bytes,
    after_pick: bool,
    paired: bool,
    spans: bytes,
    rows: int,
    pools: bytes,
    page_size: int,
    adapters: bytes,
    /,
) -> None: ...
def sample(machine: object, logits: int, stride: int, width: int, draws: bytes, /) -> list[int | None]: ...
def logprobs(machine: object, logits: int, width: int, token: int, wanted: int, /) -> bytes: ...
def probe(machine: object, items: int, memory: int, item_bytes: int, encoding: int, paired: bool, /) -> None: ...
def with_standard_flags(function: Callable[[], _Result], /) -> _Result: ...

# scalar.h describes these. A pointer is an address, and NULL is 0.
_WeightRows = tuple[int, int, int, bool]

def round_weights(values: int, factors: int, count: int, paired: bool, out: int, /) -> None: ...
def limit_weights(weights: int, count: int, /) -> None: ...
def add_squares(rows: _WeightRows, squares: int, /) -> None: ...
def find_balance(squares: int, spread: int, depth: int, balance: int, /) -> None: ...
def quantise(rows: _WeightRows, balance: int, encoding: int, numbers: int, scales: int, spread: int, /) -> None: ...
def fill_rotations(frequencies: int, pairs: int, positions: int, magnitude: float, out: int, /) -> None: ...
def penalise(
    logits: int,
    width: int,
    repetition: float,
    frequency: float,
    presence: float,
    seen: int,
    counts: int,
    seen_count: int,
    biased: int,
    biases: int,
    biased_count: int,
    /,
) -> None: ...
