"""PostgreSQL privileges for two roles: one that serves requests, and one that runs forensic queries."""

from sqlalchemy import Connection, text

from tenure.engine.audit.errors import Mistake
from tenure.engine.audit.log.tables import ARCHIVED_TABLES, TABLES, archived, expired, links, notes
from tenure.engine.audit.tree import tables as tree

_LOG = ", ".join(table.name for table in (links, *TABLES.values()))
_TREE = ", ".join(table.name for table in tree.ALL)
_REMOVALS = f"{archived.name}, {expired.name}"
_VIEWS = "page_events, audit_pools, admin_actions, doubted_boots, audit_suspects, audit_differences"
_READ_ONLY = f"alembic_version, page_kinds, run_offsets, log_home, former_names, {_VIEWS}, {_REMOVALS}"
_DERIVED = "replay_cursors", "replay_verdicts", "replay_exposures", "replay_waypoints"
_DERIVED_VIEWS = "responses", "exposures"

# The only rows that the forensic role may add to the log: the records of its own queries and findings, and their links.
_OWN_QUERIES = {
    "audit_links": "chain = 0",
    "audit_notes": (
        "chain = 0 AND kind IN ('forensic_query', 'reproduction_differed', 'difference_explained', 'fork_found') "
        "AND request IS NULL"
    ),
}


class BadRole(Mistake):
    pass


def grant(connection: Connection, serving: str, forensic: str, *, may_archive: bool = False) -> None:
    """Run this as the tables' owner. It replaces both roles' privileges, so it can be run again after an upgrade."""
    if serving == forensic:
        raise BadRole("The serving role and the forensic role must differ.")
    server, reader = (_role(connection, name) for name in (serving, forensic))
    home = connection.scalar(text("SELECT quote_ident(current_schema())"))
    views = {name: connection.scalar(text("SELECT pg_get_viewdef(:name)"), {"name": name}) for name in _DERIVED_VIEWS}
    statements = [
        f"REVOKE ALL ON ALL TABLES IN SCHEMA {home} FROM {server}, {reader}",
        f"GRANT USAGE ON SCHEMA {home} TO {server}, {reader}",
        f"GRANT SELECT ON {_LOG}, {_TREE}, {_READ_ONLY}, tenants TO {server}, {reader}",
        f"GRANT INSERT ON {_LOG}, {_TREE} TO {server}",
        f"GRANT UPDATE ON {tree.state.name}, {tree.chains.name}, {tree.last_words.name} TO {server}",
        f"GRANT DELETE ON {tree.waiting.name}, {tree.roots.name}, {tree.published.name} TO {server}",
        f"GRANT SELECT, INSERT, UPDATE ON tenants, api_keys TO {server}",
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON limits, adapters, adapter_chunks, {', '.join(_DERIVED)} TO {server}",
        f"GRANT SELECT ON {', '.join(_DERIVED_VIEWS)} TO {server}",
    ]
    if may_archive:
        statements += [
            f"GRANT INSERT ON {_REMOVALS} TO {server}",
            f"GRANT DELETE ON {', '.join(table.name for table in (*ARCHIVED_TABLES, notes))} TO {server}",
        ]
    for table, own in _OWN_QUERIES.items():
        policy = '"' + f"queries of {forensic}".replace('"', '""') + '"'
        statements += [
            f"GRANT INSERT ON {table} TO {reader}",
            f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY",
            f"DROP POLICY IF EXISTS as_granted ON {table}",
            f"CREATE POLICY as_granted ON {table} USING (true)",
            f"DROP POLICY IF EXISTS {policy} ON {table}",
            f"CREATE POLICY {policy} ON {table} AS RESTRICTIVE FOR INSERT TO {reader} WITH CHECK ({own})",
        ]
    # Replay must store its results. A schema with the forensic role's name comes first in its search path, so the role
    # gets verdict tables of its own there. It cannot alter the server's verdicts, and need not trust them.
    derived = ", ".join(f"{reader}.{name}" for name in _DERIVED)
    statements += [
        f"CREATE SCHEMA IF NOT EXISTS {reader}",
        f"DROP TABLE IF EXISTS {derived} CASCADE",
        *(f"CREATE TABLE {reader}.{name} (LIKE {home}.{name} INCLUDING ALL)" for name in _DERIVED),
        f"SET LOCAL search_path = {reader}, {home}",
        *(f"CREATE VIEW {reader}.{name} AS {query}" for name, query in views.items()),
        f"SET LOCAL search_path = {home}",
        f"GRANT USAGE ON SCHEMA {reader} TO {reader}",
        f"GRANT SELECT ON {', '.join(f'{reader}.{name}' for name in views)} TO {reader}",
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON {derived} TO {reader}",
    ]
    for statement in statements:
        connection.exec_driver_sql(statement.replace("%", "%%"))


def _role(connection: Connection, name: str) -> str:
    query = """SELECT quote_ident(rolname), rolsuper OR rolbypassrls OR pg_has_role(r.oid, relowner, 'MEMBER')
               FROM pg_roles r, pg_class c WHERE rolname = :name AND c.oid = 'audit_links'::regclass"""
    if not (found := connection.execute(text(query), {"name": name}).first()):
        raise BadRole(f"There is no role {name!r}. Make it first: CREATE ROLE ... LOGIN PASSWORD '...'.")
    if found[1]:
        raise BadRole(f"The role {name!r} owns the log or is a superuser, so it cannot be limited. Use another.")
    return str(found[0])
