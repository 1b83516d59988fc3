"""Tenants, keys, the audit log and the page_events view."""

from typing import Any

from alembic import op
from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Integer,
    PrimaryKeyConstraint,
    Text,
    text,
)

from tenure.migrations.dialects import append_only, iso_time

revision = "0001"
down_revision = None

KINDS = ["allocate", "write", "read", "share", "unshare", "copy", "send", "receive", "release", "scrub"]
KINDS += ["quarantine", "lost"]
OPEN, CUT = 13, 14
MAX_RUN_PAGES = 256


def upgrade() -> None:
    _accounts()
    _log()
    _page_events()


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _accounts() -> None:
    op.create_table(
        "tenants",
        Column("name", Text, primary_key=True),
        *_required(BigInteger, "created"),
        *_required(Integer, "prefix_cache"),
        *_optional(BigInteger, "suspended"),
    )
    op.create_table(
        "limits",
        *_required(Text, "tenant", "name"),
        *_optional(Double, "value"),
        PrimaryKeyConstraint("tenant", "name"),
    )
    op.create_table(
        "api_keys",
        Column("key_id", Text, primary_key=True),
        Column("digest", Text, nullable=False, unique=True),
        Column("tenant", Text, ForeignKey("tenants.name")),
        *_optional(Text, "admin", "role"),
        *_required(BigInteger, "created"),
        *_optional(BigInteger, "expires", "revoked"),
        CheckConstraint("(tenant IS NULL) = (admin IS NOT NULL) AND (admin IS NULL) = (role IS NULL)", "one_owner"),
    )


def _fixed_table(name: str, key: tuple[str, ...], *columns: Column[Any]) -> None:
    op.create_table(name, *columns, PrimaryKeyConstraint(*key), sqlite_with_rowid=False)
    append_only(name, *key)


def _facts(name: str, *columns: Column[Any]) -> None:
    _fixed_table(name, ("chain", "seq"), *_required(BigInteger, "chain", "seq", "time"), *columns)


def _index(table: str, *columns: str, where: str | None = None) -> None:
    """Never unique: the log must be able to record whatever happened, however wrong."""
    condition = text(where) if where else None
    name = f"ix_{table}_{columns[0]}"
    op.create_index(name, table, list(columns), sqlite_where=condition, postgresql_where=condition)


def _log() -> None:
    _fixed_table(
        "audit_links",
        ("chain", "first_seq"),
        *_required(BigInteger, "chain", "first_seq", "last_seq"),
        *_required(Integer, "version"),
        *_required(Text, "hash"),
    )
    _facts(
        "audit_pages",
        *_required(Integer, "kind", "worker"),
        *_required(BigInteger, "request"),
        *_required(Integer, "sequence", "attempt"),
        *_required(BigInteger, "step"),
        *_required(Integer, "page", "page_count"),
        *_required(BigInteger, "generation"),
        *_required(Integer, "first_slot", "slot_count"),
        *_optional(Integer, "position"),
        *_optional(BigInteger, "transfer", "source"),
        *_optional(Text, "digest", "source_digest"),
    )
    _facts(
        "audit_workers",
        *_required(Integer, "worker"),
        *_required(Text, "name", "pool"),
        *_required(Integer, "pages", "page_size"),
        *_required(Text, "fingerprint"),
        *_optional(Text, "tenant"),
    )
    _facts("audit_afters", *_required(BigInteger, "other", "through"))
    _facts(
        "audit_requests",
        *_required(BigInteger, "request"),
        *_required(Text, "request_id"),
        *_required(BigInteger, "started"),
        *_required(Text, "tenant", "key_id"),
        *_optional(Text, "user_digest", "trace_id"),
        *_required(Text, "model"),
        *_optional(Integer, "prompt_tokens"),
        *_optional(Text, "sequences"),
        *_required(BigInteger, "reserved_tokens"),
    )
    _facts(
        "audit_deliveries", *_required(BigInteger, "request", "producer"), *_required(Integer, "sequence", "attempt")
    )
    _facts(
        "audit_outcomes",
        *_required(BigInteger, "request"),
        *_required(Text, "outcome"),
        *_optional(Text, "code"),
        *_optional(Integer, "generated_tokens", "delivered_tokens"),
        *_required(Integer, "charged_prompt_tokens", "cached_tokens"),
    )
    _facts(
        "audit_notes",
        *_required(Text, "kind"),
        *_optional(Text, "actor"),
        *_optional(BigInteger, "request"),
        *_required(Text, "detail"),
    )

    for table in ("audit_pages", "audit_requests", "audit_deliveries", "audit_outcomes"):
        _index(table, "request")
    _index("audit_notes", "request", where="request IS NOT NULL")
    _index("audit_pages", "source", "chain", "kind", "slot_count", where=f"kind = {CUT}")  # all that the view needs
    _index("audit_requests", "request_id")
    _index("audit_requests", "started")


def _page_events() -> None:
    """One row for each page of each run. An OPEN shows as the write and the read that it stands for."""
    _fixed_table("page_kinds", ("code", "name"), *_required(Integer, "code"), *_required(Text, "name"))
    kinds = [*enumerate(KINDS, 1), (OPEN, "write"), (OPEN, "read")]
    op.execute(f"INSERT INTO page_kinds (code, name) VALUES {', '.join(map(repr, kinds))}")
    _fixed_table("run_offsets", ("n",), Column("n", Integer, nullable=False, autoincrement=False))
    op.execute(f"INSERT INTO run_offsets (n) VALUES {', '.join(f'({n})' for n in range(MAX_RUN_PAGES))}")

    first = "CASE WHEN o.n = 0 THEN e.first_slot ELSE 0 END"
    rest = "e.first_slot + COALESCE(cut.slot_count, e.slot_count) - o.n * w.page_size"
    # Were `boot` the events' own column, SQLite would scan the whole log to spare itself sorting one request by it.
    op.execute(f"""
        CREATE VIEW page_events AS
        SELECT w.name AS worker, w.chain AS boot, e.seq, {iso_time("e.time")} AS time, k.name AS kind, w.pool,
               e.page + o.n AS page, e.generation, r.tenant, r.request_id, e.sequence, e.attempt, e.step,
               {first} AS first_slot,
               CASE WHEN {rest} < w.page_size THEN {rest} ELSE w.page_size END - {first} AS slot_count,
               e.position - e.first_slot + o.n * w.page_size + {first} AS position,
               e.transfer AS transfer_id
        FROM audit_pages e
        LEFT JOIN audit_requests r ON r.request = e.request
        LEFT JOIN audit_pages cut
               ON e.kind = {OPEN} AND cut.kind = {CUT} AND cut.chain = e.chain AND cut.source = e.seq
        CROSS JOIN audit_workers w
        CROSS JOIN page_kinds k
        CROSS JOIN run_offsets o
        WHERE w.chain = e.chain AND w.worker = e.worker AND k.code = e.kind AND o.n < e.page_count
    """)
