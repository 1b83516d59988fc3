"""Puts batches of records into the tables, and gets them out again."""

from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter

from sqlalchemy import Connection, TableClause, select

from tenure.engine.audit.chain import FORMAT_VERSION, Head, extend
from tenure.engine.audit.clock import now_ms
from tenure.engine.audit.facts import Fact, Record
from tenure.engine.audit.tables import TABLES, links


def read_head(connection: Connection, chain: int) -> Head:
    newest = select(links.c.last_seq, links.c.hash).where(links.c.chain == chain).order_by(links.c.first_seq.desc())
    row = connection.execute(newest.limit(1)).first()
    return Head(chain, *row) if row else Head(chain)


def write_batch(connection: Connection, head: Head, records: Sequence[Record]) -> Head:
    """Adds one link after `head`. The primary key refuses it if the chain has moved on."""
    new_head = extend(head, records)
    rows = defaultdict[TableClause, list[tuple[object, ...]]](list)
    rows[links].append((head.chain, head.seq + 1, new_head.seq, FORMAT_VERSION, new_head.hash))
    for seq, time, fact in records:
        rows[TABLES[type(fact)]].append((head.chain, seq, time, *fact))

    # Tuples go straight to the driver: this is the one statement that runs beside the model.
    mark = "?" if connection.dialect.paramstyle == "qmark" else "%s"
    for table, values in rows.items():
        names, marks = ", ".join(table.c.keys()), ", ".join([mark] * len(table.c))
        connection.exec_driver_sql(f"INSERT INTO {table.name} ({names}) VALUES ({marks})", values)
    return new_head


def append_facts(connection: Connection, chain: int, facts: Sequence[Fact]) -> Head:
    """Adds a link wherever the chain now ends. The caller's transaction must be exclusive."""
    head, now = read_head(connection, chain), now_ms()
    return write_batch(connection, head, [Record(seq, now, fact) for seq, fact in enumerate(facts, head.seq + 1)])


def read_records(connection: Connection, chain: int, after: int, through: int) -> list[Record]:
    records: list[Record] = []
    for fact, table in TABLES.items():
        wanted = select(table).where(table.c.chain == chain, table.c.seq > after, table.c.seq <= through)
        records += [Record(row[1], row[2], fact(*row[3:])) for row in connection.execute(wanted)]
    return sorted(records, key=itemgetter(0))
