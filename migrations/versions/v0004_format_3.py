"""Format 3: the log's home, erased tenants' names, doubt after a fault, expiring bindings, cache groups, adapters."""

import time

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, Text

from tenure.migrations.dialects import deletable_unless, iso_time, json_field, replace_view

revision = "0004"
down_revision = "0003"

OPEN, CUT, RELEASE_SOME, UNSHARE_SOME = 13, 14, 16, 17
_TENANT = "COALESCE((SELECT t.name FROM tenants t WHERE t.pseudonym = r.tenant), r.tenant)"


def upgrade() -> None:
    # A stored 0 now divides the prefix cache by end user, so those tenants get the new default. A 1 keeps its meaning.
    op.execute("ALTER TABLE tenants RENAME COLUMN isolate_users TO user_caches")
    op.create_table("former_names", Column("digest", Text, primary_key=True), sqlite_with_rowid=False)
    _home()
    _adapters()
    _doubt()
    _responses()
    _page_events()
    _exposures()
    expired = "EXISTS (SELECT 1 FROM audit_expired x WHERE x.chain = {0}.chain AND x.through >= {0}.seq)"
    deletable_unless("audit_notes", f"NOT ({{0}}.kind = 'binding' AND {expired})")


def _home() -> None:
    op.create_table("log_home", Column("place", Text), Column("upgraded", BigInteger, nullable=False))
    has_records = op.get_bind().exec_driver_sql("SELECT 1 FROM audit_links LIMIT 1").first()
    op.execute(f"INSERT INTO log_home (upgraded) VALUES ({time.time_ns() // 1_000_000 if has_records else 0})")


def _adapters() -> None:
    op.create_table(
        "adapters",
        Column("adapter_id", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("digest", Text, nullable=False),
        Column("description", LargeBinary),
        Column("unused_since", BigInteger),
    )
    op.create_index("ix_adapters_digest", "adapters", ["digest", "owner"])
    op.create_table(
        "adapter_chunks",
        Column("adapter_id", Text, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("sealed", LargeBinary, nullable=False),
    )


def _doubt() -> None:
    """A fault that the log cannot show casts doubt on every boot with the same fingerprint on the same host.

    Either of the two results may be the wrong one, so the hosts of both are suspects. Formats 1 and 2, which logged no
    weights, made their fingerprints in another way, so any of theirs may stand for any later one.

    The rule is a chain of views over the log itself, so every reader of the database gets the same verdicts.
    On SQLite, CROSS JOIN fixes the order of the tables, so a log with no fault has none of its JSON parsed.
    """
    starts = "FROM audit_notes n WHERE n.chain = 0 AND n.kind = 'chain_opened'"
    op.execute(f"""
        CREATE VIEW audit_boots AS
        SELECT n.seq AS boot, COALESCE({json_field("n.detail", "cluster")}, CAST(n.seq AS text)) AS chain_group,
               {json_field("n.detail", "machine")} AS machine, {json_field("n.detail", "kernel")} AS kernel,
               CASE WHEN {json_field("n.detail", "weights")} IS NULL THEN 2 ELSE 3 END AS fingerprint_format
        {starts}
    """)
    # SQLite takes the index of kinds only if it needs no other column. Otherwise it reads every response's binding.
    op.execute(f"""
        CREATE VIEW audit_differences AS
        SELECT {json_field("f.detail", "request_id")} AS request_id, f.chain, f.kind, f.detail
        FROM audit_notes k CROSS JOIN audit_notes f
        WHERE k.chain IN (SELECT 0 UNION ALL SELECT n.seq {starts}) AND f.chain = k.chain AND f.seq = k.seq
          AND k.kind IN ('recheck_differed', 'canary_mismatched', 'reproduction_differed', 'fault_recalled',
                         'difference_explained')
    """)
    request_id, fingerprint, machine, kernel, chain = (
        json_field("f.detail", name) for name in ("request_id", "fingerprint", "machine", "kernel", "chain")
    )
    baseline_chain, fingerprint_format = (json_field("f.detail", n) for n in ("baseline_chain", "fingerprint_format"))
    op.execute(f"""
        CREATE VIEW audit_suspects AS
        SELECT {request_id} AS request_id, w.fingerprint, b.machine, b.kernel, b.fingerprint_format
        FROM audit_differences f CROSS JOIN audit_boots gave CROSS JOIN audit_boots b CROSS JOIN audit_workers w
        WHERE f.kind IN ('recheck_differed', 'canary_mismatched', 'reproduction_differed')
          AND CAST(gave.boot AS text) IN ({chain}, {baseline_chain}) AND b.chain_group = gave.chain_group
          AND w.chain = b.boot AND w.fingerprint = COALESCE({fingerprint}, w.fingerprint)
        UNION
        SELECT {request_id}, {fingerprint}, {machine}, {kernel}, 3
        FROM audit_differences f
        WHERE f.chain = 0 AND f.kind = 'reproduction_differed' AND COALESCE({machine}, {kernel}) IS NOT NULL
        UNION
        SELECT {request_id}, {fingerprint}, {machine}, {kernel}, CAST({fingerprint_format} AS integer)
        FROM audit_differences f WHERE f.chain = 0 AND f.kind = 'fault_recalled'
    """)
    # Two boots count as being on one host unless both can name their machine, and nothing in those names agrees.
    op.execute(f"""
        CREATE VIEW doubted_boots AS
        SELECT DISTINCT member.boot, s.request_id
        FROM audit_suspects s CROSS JOIN audit_workers w CROSS JOIN audit_boots b CROSS JOIN audit_boots member
        WHERE b.boot = w.chain AND member.chain_group = b.chain_group
          AND (w.fingerprint = s.fingerprint OR b.fingerprint_format <> s.fingerprint_format)
          AND (s.machine IS NULL OR b.machine IS NULL OR s.machine = b.machine OR s.kernel = b.kernel)
          AND NOT EXISTS (
              SELECT 1 FROM audit_notes f
              WHERE f.chain = 0 AND f.kind = 'fault_repaired' AND f.seq < b.boot AND {request_id} = s.request_id)
    """)


def _responses() -> None:
    matched = "EXISTS (SELECT 1 FROM audit_notes m WHERE m.request = r.request AND m.kind = 'recheck_matched')"
    expired = "EXISTS (SELECT 1 FROM audit_expired x WHERE x.chain = r.chain AND x.through >= r.seq)"
    adapter = "FROM audit_notes a WHERE a.request = r.request AND a.kind = 'adapter_requested'"
    replace_view(
        "responses",
        f"""
        SELECT r.request_id, {_TENANT} AS tenant, r.key_id, r.user_digest, r.trace_id, r.model,
               r.chain AS boot, {iso_time("r.started")} AS started_at, {iso_time("o.time")} AS ended_at,
               o.outcome, o.code, r.prompt_tokens, o.generated_tokens, o.delivered_tokens, o.charged_prompt_tokens,
               o.cached_tokens,
               CASE WHEN v.verdict <> 'clean' THEN v.verdict WHEN {expired} THEN 'unknown'
                    WHEN v.verdict IS NULL THEN 'pending'
                    WHEN r.chain IN (SELECT d.boot FROM doubted_boots d) THEN 'unknown' ELSE v.verdict END AS verdict,
               CASE WHEN r.request_id IN (SELECT d.request_id FROM audit_differences d) THEN 'differed'
                    WHEN {matched} THEN 'matched' END AS recheck,
               (SELECT max({json_field("a.detail", "digest")}) {adapter}) AS adapter
        FROM audit_requests r
        LEFT JOIN audit_outcomes o ON o.request = r.request
        LEFT JOIN replay_verdicts v ON v.request = r.request
        """,
    )


def _exposures() -> None:
    """A response's source may be an adapter, which has a digest and an owner, and no request."""
    for name in ("adapter", "adapter_tenant"):
        op.add_column("replay_exposures", Column(name, Text))
    source = "COALESCE(s.tenant, x.adapter_tenant)"
    replace_view(
        "exposures",
        f"""
        SELECT r.request_id, {_TENANT} AS tenant, s.request_id AS source_request_id,
               COALESCE((SELECT t.name FROM tenants t WHERE t.pseudonym = {source}), {source}) AS source_tenant,
               x.slots, x.direct = 1 AS direct, x.tokens AS source_tokens, x.adapter AS source_adapter
        FROM replay_exposures x
        JOIN audit_requests r ON r.request = x.request
        LEFT JOIN audit_requests s ON s.request = x.source
        """,
    )


def _page_events() -> None:
    """A row of audit_workers is a pool. Its cache group is in the next record, unless an earlier format logged it."""
    op.execute(f"INSERT INTO page_kinds (code, name) VALUES ({RELEASE_SOME}, 'release'), ({UNSHARE_SOME}, 'unshare')")
    declared = "FROM audit_notes g WHERE g.chain = w.chain AND g.seq = w.seq + 1 AND g.kind = 'cache_group'"
    group = f"COALESCE((SELECT {json_field('g.detail', 'name')} {declared}), 'full_attention')"
    op.execute(f"CREATE VIEW audit_pools AS SELECT w.*, {group} AS cache_group FROM audit_workers w")
    first = "CASE WHEN o.n = 0 THEN e.first_slot ELSE 0 END"
    rest = "e.first_slot + COALESCE(cut.slot_count, e.slot_count) - o.n * w.page_size"
    archived = "COALESCE((SELECT max(a.through) FROM audit_archived a WHERE a.chain = e.chain), 0)"
    replace_view(
        "page_events",
        f"""
        SELECT w.name AS worker, w.chain AS boot, e.seq, {iso_time("e.time")} AS time, k.name AS kind, w.pool,
               e.page + o.n AS page, e.generation, {_TENANT} AS tenant, r.request_id,
               e.sequence, e.attempt, e.step, {first} AS first_slot,
               CASE WHEN {rest} < w.page_size THEN {rest} ELSE w.page_size END - {first} AS slot_count,
               e.position - e.first_slot + o.n * w.page_size + {first} AS position,
               e.transfer AS transfer_id, w.cache_group
        FROM audit_pages e
        LEFT JOIN audit_requests r ON r.request = e.request
        LEFT JOIN audit_pages cut
               ON e.kind = {OPEN} AND cut.kind = {CUT} AND cut.chain = e.chain AND cut.source = e.seq
        CROSS JOIN audit_pools w
        CROSS JOIN page_kinds k
        CROSS JOIN run_offsets o
        WHERE w.chain = e.chain AND w.worker = e.worker AND k.code = e.kind AND o.n < e.page_count
          AND e.seq > {archived}
        """,
    )
