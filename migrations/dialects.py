"""The few things that SQLite and PostgreSQL spell differently."""

from alembic import op


def _is_sqlite() -> bool:
    return op.get_bind().dialect.name == "sqlite"


def iso_time(milliseconds: str) -> str:
    """An expression for UTC text such as 2026-08-27T09:30:00.000Z."""
    if _is_sqlite():
        return f"strftime('%Y-%m-%dT%H:%M:%fZ', {milliseconds} / 1000.0, 'unixepoch')"
    moment = f"timestamp 'epoch' + {milliseconds} * interval '1 millisecond'"
    return f"""to_char({moment}, 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"')"""


def append_only(table: str, *key: str) -> None:
    """Makes the database refuse to change or remove a row (A6)."""
    refusal = "'the audit log is append-only'"
    if _is_sqlite():
        abort = f"BEGIN SELECT RAISE(ABORT, {refusal}); END"
        op.execute(f"CREATE TRIGGER {table}_no_update BEFORE UPDATE ON {table} {abort}")
        op.execute(f"CREATE TRIGGER {table}_no_delete BEFORE DELETE ON {table} {abort}")
        # INSERT OR REPLACE removes a row without firing the trigger above.
        taken = f"EXISTS (SELECT 1 FROM {table} WHERE {' AND '.join(f'{name} = NEW.{name}' for name in key)})"
        op.execute(f"CREATE TRIGGER {table}_no_replace BEFORE INSERT ON {table} WHEN {taken} {abort}")
        return
    op.execute(
        "CREATE OR REPLACE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql "
        f"AS $$ BEGIN RAISE EXCEPTION {refusal}; END $$"
    )
    op.execute(
        f"CREATE TRIGGER {table}_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {table} "
        "FOR EACH STATEMENT EXECUTE FUNCTION refuse_change()"
    )
