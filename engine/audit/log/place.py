"""A database records where it is, so that a copy or a restored dump of it can tell that it is somewhere else (A10)."""

from sqlalchemy import Connection, column, select, table, update

from tenure.engine.audit.log.birth import Birth
from tenure.engine.audit.log.database import Database

# `upgraded` is when the log was brought up to format 3, or 0 if it began in that format.
log_home = table("log_home", column("place"), column("upgraded"))
NOWHERE = "nowhere"  # the place of a database that is known to be a copy

# A standby has the same three numbers as its primary. A restored dump, or a database made from a template, does not.
_ON_POSTGRESQL = """
    SELECT concat_ws(' ', system_identifier, (SELECT oid FROM pg_database WHERE datname = current_database()),
                     'audit_links'::regclass::oid)
    FROM pg_control_system()
"""


def _place_of(database: Database, connection: Connection) -> str:
    return str(Birth.of(database.file) if database.file else connection.exec_driver_sql(_ON_POSTGRESQL).scalar_one())


def record_place(connection: Connection, database: Database | None, *, if_unknown: bool = False) -> None:
    """Records that the connection's database is the original at `database`, or with None that it is a copy."""
    recorded = update(log_home).values(place=_place_of(database, connection) if database else NOWHERE)
    connection.execute(recorded.where(log_home.c.place.is_(None)) if if_unknown else recorded)


def is_in_its_place(database: Database) -> bool:
    with database.read() as connection:
        recorded = str(connection.scalar(select(log_home.c.place)))
        if database.file:
            return Birth.of(database.file).is_written_as(recorded)
        return recorded == _place_of(database, connection)
