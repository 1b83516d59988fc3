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


def json_field(document: str, name: str) -> str:
    """An expression for one field of a JSON object, as text."""
    if _is_sqlite():
        return f"CASE WHEN json_valid({document}) THEN CAST(json_extract({document}, '$.{name}') AS TEXT) END"
    # PostgreSQL refuses a whole document if any string in it has an escaped NUL or half of a surrogate pair.
    readable = rf"regexp_replace({document}, '\\u(0000|d[89a-f]..)', '\\ufffd', 'g')"
    return f"(CAST({readable} AS json) ->> '{name}')"


def json_string(value: str) -> str:
    return f"json_quote({value})" if _is_sqlite() else f"CAST(to_json({value}) AS text)"


def replace_view(name: str, query: str) -> None:
    """PostgreSQL keeps the view's privileges, and the views that users have built on it."""
    if _is_sqlite():
        op.execute(f"DROP VIEW {name}")
    op.execute(f"CREATE {'' if _is_sqlite() else 'OR REPLACE '}VIEW {name} AS {query}")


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


def deletable_once_archived(table: str, seq: str) -> None:
    """Lets a row of an append-only table be deleted if its `seq` lies in an archived segment (A9)."""
    unarchived = f"NOT EXISTS (SELECT 1 FROM audit_archived a WHERE a.chain = {{0}}.chain AND a.through >= {{0}}.{seq})"
    deletable_unless(table, unarchived)


def deletable_unless(table: str, must_stay: str) -> None:
    """Lets a row of an append-only table be deleted unless a condition holds, in which `{0}` stands for the row."""
    refusal = "'the audit log is append-only'"
    if _is_sqlite():
        op.execute(f"DROP TRIGGER {table}_no_delete")
        op.execute(
            f"CREATE TRIGGER {table}_no_delete BEFORE DELETE ON {table} WHEN {must_stay.format('OLD')} "
            f"BEGIN SELECT RAISE(ABORT, {refusal}); END"
        )
        return
    op.execute(f"DROP TRIGGER {table}_append_only ON {table}")
    op.execute(
        f"CREATE TRIGGER {table}_append_only BEFORE UPDATE OR TRUNCATE ON {table} "
        "FOR EACH STATEMENT EXECUTE FUNCTION refuse_change()"
    )
    # The function keeps its own search path, with temporary tables last, so a caller cannot swap the tables it reads.
    home = op.get_bind().exec_driver_sql("SELECT quote_ident(current_schema())").scalar()
    op.execute(f"""
        CREATE FUNCTION {table}_refuse_unarchived() RETURNS trigger LANGUAGE plpgsql SET search_path = {home}, pg_temp
        AS $$ BEGIN
            IF EXISTS (SELECT 1 FROM gone WHERE {must_stay.format("gone")}) THEN RAISE EXCEPTION {refusal};
            END IF;
            RETURN NULL;
        END $$
    """)
    op.execute(
        f"CREATE TRIGGER {table}_no_delete AFTER DELETE ON {table} REFERENCING OLD TABLE AS gone "
        f"FOR EACH STATEMENT EXECUTE FUNCTION {table}_refuse_unarchived()"
    )
