"""Replay's results, and the responses and exposures views. All of it can be rebuilt from the log."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text, text

from tenure.migrations.dialects import iso_time

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "replay_cursors",
        Column("chain", BigInteger, primary_key=True, autoincrement=False),
        *(Column(name, Text, nullable=False) for name in ("heads", "basis", "tally", "problems", "state")),
        Column("clean", BigInteger, nullable=False),
    )
    op.create_table(
        "replay_verdicts",
        Column("request", BigInteger, primary_key=True, autoincrement=False),
        Column("chain", BigInteger, nullable=False),
        Column("verdict", Text, nullable=False),
        Column("borrowed", Text),
        Column("dedicated", Integer),
        sqlite_with_rowid=False,
    )
    unclean = text("verdict <> 'clean'")
    op.create_index(
        "ix_replay_verdicts", "replay_verdicts", ["verdict"], sqlite_where=unclean, postgresql_where=unclean
    )
    op.create_table(
        "replay_exposures",
        Column("request", BigInteger, primary_key=True),
        Column("source", BigInteger, primary_key=True, index=True),
        Column("chain", BigInteger, nullable=False),
        Column("slots", Integer, nullable=False),
        Column("direct", Integer, nullable=False),
        Column("tokens", Text, nullable=False),
        sqlite_with_rowid=False,
    )

    op.execute(f"""
        CREATE VIEW responses AS
        SELECT r.request_id, r.tenant, r.key_id, r.user_digest, r.trace_id, r.model, r.chain AS boot,
               {iso_time("r.started")} AS started_at, {iso_time("o.time")} AS ended_at, o.outcome, o.code,
               r.prompt_tokens, o.generated_tokens, o.delivered_tokens, o.charged_prompt_tokens, o.cached_tokens,
               COALESCE(v.verdict, 'pending') AS verdict
        FROM audit_requests r
        LEFT JOIN audit_outcomes o ON o.request = r.request
        LEFT JOIN replay_verdicts v ON v.request = r.request
    """)
    op.execute("""
        CREATE VIEW exposures AS
        SELECT r.request_id, r.tenant, s.request_id AS source_request_id, s.tenant AS source_tenant,
               x.slots, x.direct = 1 AS direct, x.tokens AS source_tokens
        FROM replay_exposures x
        JOIN audit_requests r ON r.request = x.request
        LEFT JOIN audit_requests s ON s.request = x.source
    """)
