"""The contents of a segment's two files. docs/audit-log.md describes them for other readers.

pyarrow is imported where it is used, because that takes longer than most commands do.
"""

import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tenure.engine.audit.log.tables import ARCHIVED_TABLES
from tenure.engine.audit.records.older import with_cache_group

if TYPE_CHECKING:
    import pyarrow

EVENT_COLUMNS = (
    *("worker", "boot", "seq", "time", "kind", "pool", "page", "generation", "tenant", "request_id"),
    *("sequence", "attempt", "step", "first_slot", "slot_count", "position", "transfer_id", "cache_group"),
)
EVENT_TEXTS = {"worker", "time", "kind", "pool", "tenant", "request_id", "cache_group"}
_RECORD_TEXTS = {"digest", "source_digest", "hash"}
_REPEATED = EVENT_TEXTS - {"time"}  # these compress best through a dictionary
_RISING = {"seq", "time", "first_seq", "last_seq"}  # and these as differences
_ROW_GROUP = 131_072

Rows = Sequence[Sequence[Any]]


def events_table(batches: Iterable[Rows]) -> "pyarrow.Table":
    return _table(EVENT_COLUMNS, EVENT_TEXTS, batches)


def records_table(columns: Sequence[str], batches: Iterable[Rows]) -> "pyarrow.Table":
    return _table(columns, _RECORD_TEXTS, batches)


def _table(columns: Sequence[str], texts: set[str], batches: Iterable[Rows]) -> "pyarrow.Table":
    import pyarrow

    schema = pyarrow.schema([(name, pyarrow.string() if name in texts else pyarrow.int64()) for name in columns])
    parts = [pyarrow.record_batch(list(zip(*rows, strict=True)), schema=schema) for rows in batches if rows]
    return pyarrow.Table.from_batches(parts, schema)


def to_parquet(table: "pyarrow.Table") -> bytes:
    import pyarrow.parquet

    numbers = {field.name for field in table.schema if field.type == pyarrow.int64()}
    content = io.BytesIO()
    pyarrow.parquet.write_table(
        table,
        content,
        compression="zstd",
        compression_level=9,
        use_dictionary=sorted(_REPEATED.intersection(table.column_names)),
        column_encoding=dict.fromkeys(_RISING & numbers, "DELTA_BINARY_PACKED"),
        row_group_size=_ROW_GROUP,
        store_schema=False,
    )
    return content.getvalue()


def from_parquet(content: bytes) -> "pyarrow.Table":
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read(use_threads=False)


def events_of(content: bytes, request_id: str) -> Iterable[tuple[Any, ...]]:
    """Decodes only the row groups that have the request, which their column of ids shows."""
    import pyarrow.compute
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
    for group in range(file.num_row_groups):
        is_wanted = pyarrow.compute.equal(file.read_row_group(group, ["request_id"])[0], request_id)
        if pyarrow.compute.any(is_wanted).as_py():
            yield from rows_of(with_cache_group(file.read_row_group(group).filter(is_wanted)))


def rows_of(table: "pyarrow.Table") -> Iterable[tuple[Any, ...]]:
    return zip(*lists_of(table), strict=True)


def lists_of(table: "pyarrow.Table") -> list[list[Any]]:
    """Goes through NumPy where a column has no nulls, which is many times quicker than pyarrow's own conversion."""
    return [column.to_pylist() if column.null_count else column.to_numpy().tolist() for column in table.columns]


def pack_records(tables: Mapping[str, "pyarrow.Table"], documents: Mapping[str, str]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as bundle:
        for table in ARCHIVED_TABLES:
            bundle.writestr(f"{table.name}.parquet", to_parquet(tables[table.name]))
        for name, text in documents.items():
            bundle.writestr(f"{name}.json", text, zipfile.ZIP_DEFLATED)
    return content.getvalue()


class RecordsFile:
    def __init__(self, content: bytes) -> None:
        self._bundle = zipfile.ZipFile(io.BytesIO(content))
        self._tables: dict[str, pyarrow.Table] = {}

    def table(self, name: str) -> "pyarrow.Table":
        """The segment's rows of one of the database's tables, ordered by chain and seq."""
        if name not in self._tables:
            self._tables[name] = from_parquet(self._bundle.read(f"{name}.parquet")).combine_chunks()
        return self._tables[name]

    def part(self, name: str, chain: int, after: int, through: int) -> "pyarrow.Table":
        """One chain's rows, without the column for the chain. The column after that holds their seq."""
        import numpy

        table = self.table(name)
        low, high = numpy.searchsorted(table.column(0).to_numpy(), [chain, chain + 1])
        start, end = numpy.searchsorted(table.column(1).to_numpy()[low:high], [after, through], side="right")
        return table.slice(int(low + start), int(end - start)).remove_column(0)

    def document(self, name: str) -> str:
        return self._bundle.read(f"{name}.json").decode()
