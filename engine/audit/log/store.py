"""Writes links and their records to the tables, and reads them back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, TableClause, bindparam, func, select
from sqlalchemy.exc import OperationalError

from tenure.engine.audit.log.tables import TABLES, archived, links, notes
from tenure.engine.audit.records.chain import CONTROL_CHAIN, extend
from tenure.engine.audit.records.facts import Fact, Head, Record
from tenure.engine.audit.records.versions import LINK_VERSION
from tenure.engine.audit.times.clock import now_ms

_WORTH_A_COPY = 16  # the fewest rows for which PostgreSQL's COPY is used in place of INSERT
_ROWS_AT_ONCE = 20_000
_new: Callable[..., Any] = tuple.__new__


class Link(NamedTuple):
    first_seq: int
    last_seq: int
    version: int
    hash: str


_LINK_AT = (
    select(links.c.last_seq, links.c.hash)
    .where(links.c.chain == bindparam("chain"), links.c.first_seq <= bindparam("seq"))
    .order_by(links.c.first_seq.desc())
    .limit(1)
)


def read_head(connection: Connection, chain: int) -> Head:
    # Every commit runs this query, so its SQL goes straight to the driver, without SQLAlchemy's compiler.
    newest = f"SELECT last_seq, hash FROM {links.name} WHERE chain = {chain:d} ORDER BY first_seq DESC LIMIT 1"
    row = connection.exec_driver_sql(newest).first()
    return Head(chain, *row) if row else Head(chain)


def write_link(connection: Connection, head: Head, records: Sequence[Record]) -> Head:
    """Adds one link after `head`. The primary key refuses the link if the chain has grown past `head`."""
    new_head = extend(head, records)
    rows = defaultdict[TableClause, list[tuple[object, ...]]](list)
    rows[links].append((head.chain, head.seq + 1, new_head.seq, LINK_VERSION, new_head.hash))
    for seq, time, fact in records:
        rows[TABLES[type(fact)]].append((head.chain, seq, time, *fact))

    for table, values in rows.items():
        insert_rows(connection, table, values)
    return new_head


def insert_rows(connection: Connection, table: TableClause, rows: list[tuple[object, ...]]) -> None:
    """Passes the rows straight to the driver, because this code competes with the model for CPU time."""
    # Links and notes have row security, which limits the forensic role to its own records, and that forbids COPY.
    if connection.dialect.name == "postgresql" and len(rows) >= _WORTH_A_COPY and table not in (links, notes):
        _copy_rows(connection, table, rows)
        return
    mark = "?" if connection.dialect.paramstyle == "qmark" else "%s"
    names, marks = ", ".join(table.c.keys()), ", ".join([mark] * len(table.c))
    connection.exec_driver_sql(f"INSERT INTO {table.name} ({names}) VALUES ({marks})", rows)


def _copy_rows(connection: Connection, table: TableClause, rows: list[tuple[object, ...]]) -> None:
    import psycopg

    statement = f"COPY {table.name} ({', '.join(table.c.keys())}) FROM STDIN"
    driver: Any = connection.connection.driver_connection
    try:
        with driver.cursor() as cursor, cursor.copy(statement) as copy:
            for row in rows:
                copy.write_row(row)
    except psycopg.Error as error:
        raise OperationalError(statement, None, error) from error


def append_facts(connection: Connection, chain: int, facts: Sequence[Fact], head: Head | None = None) -> Head:
    """Adds a link after `head`, or wherever the chain now ends. The caller's transaction must be exclusive."""
    head, now = head or read_head(connection, chain), now_ms()
    # Step over any records whose link was removed, or they would block the kill switch. Verification still fails.
    taken = max(head.seq, connection.scalar(select(func.max(notes.c.seq)).where(notes.c.chain == chain)) or 0)
    return write_link(connection, head, [Record(seq, now, fact) for seq, fact in enumerate(facts, taken + 1)])


def read_records(
    connection: Connection, chain: int, after: int, through: int, facts: Iterable[type] = TABLES
) -> list[Record]:
    """Returns the records after `after`, up to `through`, in order. `facts` are the types to read."""
    records: list[Record] = []
    for fact in facts:
        table = TABLES[fact]
        rows = f"FROM {table.name} WHERE chain = {chain:d} AND seq > {after:d} AND seq <= {through:d}"
        found = _fetch_rows(connection, f"SELECT {', '.join(table.c.keys()[1:])} {rows}")
        # Replay reads millions of records, so they skip their constructors.
        records += [_new(Record, (row[0], row[1], _new(fact, row[2:]))) for row in found]
    return sorted(records, key=itemgetter(0))


def _fetch_rows(connection: Connection, query: str) -> list[tuple[Any, ...]]:
    """Straight from the driver, which is quicker than through SQLAlchemy's rows."""
    with connection.exec_driver_sql(query) as result:
        try:
            return list(result.cursor.fetchall())
        except connection.dialect.loaded_dbapi.Error as error:
            raise OperationalError(query, None, error) from error


def read_rows(
    connection: Connection, table: TableClause, chain: int, after: int, through: int
) -> Iterator[list[tuple[Any, ...]]]:
    """Yields a table's whole rows after `after`, up to `through`, in order and a batch at a time."""
    names, seq = ", ".join(table.c.keys()), table.c.keys()[1]
    for low in range(after, through, _ROWS_AT_ONCE):
        wanted = f"chain = {chain:d} AND {seq} > {low:d} AND {seq} <= {min(through, low + _ROWS_AT_ONCE):d}"
        yield _fetch_rows(connection, f"SELECT {names} FROM {table.name} WHERE {wanted} ORDER BY {seq}")


def read_links(connection: Connection, chain: int, after: int, through: int, records: int) -> list[Link]:
    """Returns the links after record `after`, up to record `through`, stopping at about `records` records."""
    of_chain = select(*(links.c[name] for name in Link._fields)).where(links.c.chain == chain)
    following = of_chain.where(links.c.first_seq > after, links.c.first_seq <= through).order_by(links.c.first_seq)
    rows = connection.execute(following.where(links.c.first_seq <= after + records)).all()
    rows = rows or connection.execute(following.limit(1)).all()
    # An altered link may claim to end anywhere, and must not lead the reader backwards.
    return [Link(first, max(first, last) if type(last) is int else first, *rest) for first, last, *rest in rows]


def has_head(connection: Connection, head: Head) -> bool:
    """Whether the stored chain passes through `head`.

    A head inside an archived segment passes: its link has left the database, and the segment's signed act covers it.
    """
    found = connection.execute(_LINK_AT, {"chain": head.chain, "seq": head.seq}).first()
    if found and found.last_seq == head.seq:
        return bool(found.hash == head.hash)
    return head == Head(head.chain) or 0 < head.seq < removed_through(connection, archived, head.chain)


def removals(connection: Connection, table: TableClause) -> dict[int, int]:
    """`removed_through` for every chain that has had records removed."""
    ends = connection.execute(select(table.c.chain, func.max(table.c.through)).group_by(table.c.chain))
    return {chain: through for chain, through in ends if isinstance(chain, int) and isinstance(through, int)}


def removed_through(connection: Connection, table: TableClause, chain: int) -> int:
    """The chain's last record that is archived, or that has expired, depending on the table given."""
    through = connection.scalar(select(func.max(table.c.through)).where(table.c.chain == chain))
    return through if isinstance(through, int) else 0


def log_id(connection: Connection) -> str:
    """Names a log by its first link, which no other log has."""
    first = connection.scalar(select(links.c.hash).where(links.c.chain == CONTROL_CHAIN, links.c.first_seq == 1))
    return str(first or "empty")[:16]
