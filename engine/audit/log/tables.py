"""The log's tables, as queries see them. The migrations define their types, keys and triggers."""

from typing import Any

from sqlalchemy import BigInteger, ColumnElement, FromClause, TableClause, and_, cast, column, func, select, table

from tenure.engine.audit.records import facts
from tenure.engine.audit.records.chain import TAGS

TABLES = {
    fact: table(f"audit_{tag}", *map(column, ("chain", "seq", "time", *fact._fields)))  # type: ignore[attr-defined]
    for fact, tag in TAGS.items()
}

pages = TABLES[facts.PageFact]
pools = table("audit_pools", *map(column, (*TABLES[facts.PoolFact].c.keys(), "cache_group")))  # a view
afters = TABLES[facts.AfterFact]
stored_requests = TABLES[facts.RequestFact]
deliveries = TABLES[facts.DeliveryFact]
outcomes = TABLES[facts.OutcomeFact]
notes = TABLES[facts.Note]

links = table("audit_links", *map(column, ("chain", "first_seq", "last_seq", "version", "hash")))

# Archiving moves the rows of these tables out of the database. The rest of the log stays.
ARCHIVED_TABLES = pages, afters, links
# How far each chain has been archived, and how far it has expired. The survey checks both against the signed acts.
archived = table("audit_archived", column("chain"), column("through"))
expired = table("audit_expired", column("chain"), column("through"))

# This table is not part of the log. It gives the name that each of the log's pseudonyms stands for.
tenants = table(
    "tenants",
    *map(column, ("name", "created", "suspended", "closed", "salt", "pseudonym")),
    *map(column, ("prefix_cache", "speculation", "user_caches", "models")),
)
# A keyed digest of each erased tenant's name. Nothing says which pseudonym had it, or when.
former_names = table("former_names", column("digest"))


def name_of(logged: ColumnElement[Any]) -> ColumnElement[str]:
    """A tenant's name, or what the log has if no name is known: format 1 logged names, and erasure destroys them."""
    return func.coalesce(select(tenants.c.name).where(tenants.c.pseudonym == logged).scalar_subquery(), logged)


# The requests, with each tenant under its name.
requests = select(
    *(name_of(each).label(each.name) if each.name == "tenant" else each for each in stored_requests.c)
).subquery("requests")


def seq_of(rows: TableClause, through: int) -> tuple[ColumnElement[int], ColumnElement[bool]]:
    """The column that orders a table's rows within a chain, and which rows leave with a segment that ends at `through`.

    The segment's last link stays in the database, because it may be the head of its chain.
    """
    if rows is links:
        return links.c.first_seq, and_(links.c.first_seq <= through, links.c.last_seq < through)
    return rows.c.seq, rows.c.seq <= through


def as_integer(value: ColumnElement[Any]) -> ColumnElement[int]:
    """SQLite lets someone put text where a number belongs. Verification reports that, and queries must still answer."""
    return cast(value, BigInteger)


def columns_of(source: FromClause) -> list[ColumnElement[Any]]:
    """All of a table's columns, with the times and sizes that queries compute with read as integers."""
    numbers = "time", "started", "pages", "page_size"
    return [as_integer(each).label(name) if name in numbers else each for name, each in source.c.items()]
