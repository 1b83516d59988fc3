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


def place_of(database: Database, connection: Connection) -> str:
    return str(Birth.of(database.file) if database.file else connection.exec_driver_sql(_ON_POSTGRESQL).scalar_one())


def has_place(connection: Connection) -> bool:
    return connection.scalar(select(log_home.c.place)) is not None


def record_place(connection: Connection, place: str) -> None:
    connection.execute(update(log_home).values(place=place))


def is_in_its_place(database: Database) -> bool:
    with database.read() as connection:
        recorded = str(connection.scalar(select(log_home.c.place)))
        if database.file:
            return Birth.of(database.file).is_written_as(recorded)
        return recorded == place_of(database, connection)
