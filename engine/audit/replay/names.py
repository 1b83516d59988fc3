"""Checks the names that stand for the log's pseudonyms, since a wrong one would clear the wrong tenant."""

from collections.abc import Collection, Iterator

from sqlalchemy import Connection, literal_column, select, union

from tenure.engine.audit.log.tables import stored_requests, tenants
from tenure.engine.audit.records.identity import PREFIX, pseudonym_of
from tenure.engine.audit.replay.results import exposures, verdicts


def misnamed(connection: Connection, erased: Collection[str], *, thorough: bool) -> Iterator[str]:
    """Unless `thorough`, only the tenants of bad responses, and of their sources, are required to have a name."""
    named = set(erased)
    for name, salt, pseudonym in connection.execute(select(tenants.c.name, tenants.c.salt, tenants.c.pseudonym)):
        if pseudonym == pseudonym_of(name, salt):
            named.add(pseudonym)
        else:
            yield f"The row of the tenant {name!r} was altered: its name and salt do not give its pseudonym."
    logged = select(stored_requests.c.tenant).distinct()
    if not thorough:
        bad = select(verdicts.c.request).where(verdicts.c.verdict != literal_column("'clean'"))
        logged = logged.where(stored_requests.c.request.in_(union(bad, select(exposures.c.source))))
    for pseudonym in sorted(map(str, connection.scalars(logged))):
        if pseudonym.startswith(PREFIX) and pseudonym not in named:
            yield f"No tenant has the pseudonym {pseudonym}, and no signed act erased it."
