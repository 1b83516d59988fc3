PANEL: int
QUERY_ROWS: int
MAX_HEAD_SIZE: int

EMBED: int
RMS_NORM: int
PRODUCT: int
ADD_PRODUCT: int
GATED_PRODUCT: int
STORE_KV: int
ATTEND: int
PICK: int
ADD_BIAS: int
HEAD_NORM: int

def instruction_sets() -> list[str]: ...
def start(instruction_set: str, threads: int, /) -> object: ...
def multiplies_pairs(machine: object, /) -> bool: ...
def run(
    machine: object, ops: bytes, paired: bool, spans: bytes, rows: int, kv: int, page_bytes: int, page_size: int, /
) -> None: ...
def sample(machine: object, logits: int, stride: int, width: int, draws: bytes, /) -> list[int | None]: ...
