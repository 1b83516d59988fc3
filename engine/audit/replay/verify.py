"""Full verification. It trusts nothing that is stored, and checks every link, checkpoint and verdict again."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator

from sqlalchemy import Connection, TableClause, select, text, union

from tenure.engine.audit.archive.reader import LogReader
from tenure.engine.audit.evidence.coverage import admitted_losses
from tenure.engine.audit.evidence.survey import Survey
from tenure.engine.audit.log.store import removals
from tenure.engine.audit.log.tables import expired, requests, stored_requests, tenants
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.identity import PREFIX, pseudonym_of
from tenure.engine.audit.replay import results
from tenure.engine.audit.replay.catch_up import doubts_of
from tenure.engine.audit.replay.chain_group import group_of
from tenure.engine.audit.replay.parallel import Source, advance_to, replay_from_start
from tenure.engine.audit.replay.results import UNCLEAN, exposures, verdicts
from tenure.engine.audit.tree.checking import contradicted_chains

_MOST_DIFFERENCES = 100


def verify(source: Source, found: Survey) -> tuple[int, dict[int, list[str]]]:
    """Returns the number of records, and the problems by chain. `found` must come from a thorough survey.

    Problems of the log as a whole are listed under the control chain.
    """
    records, problems = 0, defaultdict[int, list[str]](list)
    with results.scratch() as fresh, source.database.read() as stored:
        problems[CONTROL_CHAIN] += [*found.problems, *altered_definitions(stored, fresh)]
        erased = (source.archive.open(stored)[0] if source.archive else found.catalog).erased
        problems[CONTROL_CHAIN] += misnamed(stored, erased, thorough=True)
        cursors, damaged, running, unread = results.read_cursors(stored), set(), set[int](), set(found.chains)
        gone = removals(stored, expired)
        while unread:
            group = group_of(stored, min(unread))
            unread -= group.ends.keys()
            cursor = cursors.get(group.lead)
            judged = {chain: cursor.ends.get(chain, 0) if cursor else 0 for chain in group.ends}
            follower = replay_from_start(source, group._replace(ends=judged), doubts_of(cursor), fresh)
            if any(gone.get(chain, 0) > end for chain, end in judged.items()):
                damaged.add(group.lead)  # its stored verdicts are out of date, and any question rebuilds them first
            if len(group.ends) > 1:  # running responses' verdicts depend on how the chains were interleaved
                running |= follower.state.responses.keys()
            advance_to(source, follower, group)
            records += sum(head.seq for head in follower.heads.values())
            surveyed = [problem for chain in group.ends for problem in found.standing(chain).problems]
            if faults := follower.problems + follower.waits + surveyed:
                problems[group.lead] += faults
                damaged.add(group.lead)  # its verdicts may differ too, which would say nothing new

        has_head = functools.partial(LogReader(source.archive).has_head, stored)
        for chain, problem in contradicted_chains(stored, has_head, admitted_losses(found)).items():
            lead = group_of(stored, chain).lead if chain in found.chains else CONTROL_CHAIN
            problems[lead] = problems[lead] or [problem]  # in a chain that is known to be damaged, it is no news

        for table, noun in ((verdicts, "verdict"), (exposures, "list of sources")):
            differing = results.differing(stored, fresh, table, table.c.chain.not_in(damaged))
            wrong = (
                key for key in differing if key not in running and not _has_lapsed(stored, fresh, table, key, gone)
            )
            for request in itertools.islice(wrong, _MOST_DIFFERENCES):
                named = select(requests.c.chain, requests.c.request_id).where(requests.c.request == request)
                chain, name = stored.execute(named).first() or (CONTROL_CHAIN, request)
                problems[chain].append(
                    f"The stored {noun} of {name} is not what the log gives. `affected --rebuild` restores it."
                )
    with source.database.read() as connection:
        if removals(connection, expired) != gone:
            raise OSError("A part of the log expired while it was being verified. Ask again.")
    return records, {chain: listed for chain, listed in problems.items() if listed}


def _has_lapsed(stored: Connection, fresh: Connection, table: TableClause, request: int, gone: dict[int, int]) -> bool:
    """Whether this is an expired request's clean verdict. It shows as unknown, whether or not a row is kept of it."""
    if not gone or table is not verdicts:
        return False
    place = stored.execute(select(requests.c.chain, requests.c.seq).where(requests.c.request == request)).first()
    verdict = select(table.c.verdict).where(table.c.request == request)
    is_expired = place is not None and place.seq <= gone.get(place.chain, 0)
    return is_expired and {stored.scalar(verdict), fresh.scalar(verdict)} <= {None, "clean"}


def altered_definitions(stored: Connection, fresh: Connection) -> Iterator[str]:
    """Checks the SQL views and their lookup tables, because an altered one could misrepresent an intact log."""
    queries = {f"table {name}": f"SELECT * FROM {name}" for name in ("page_kinds", "run_offsets")}
    if stored.dialect.name == "sqlite":
        for (view,) in fresh.execute(text("SELECT name FROM sqlite_master WHERE type = 'view'")):
            queries[f"view {view}"] = f"SELECT sql FROM sqlite_master WHERE name = '{view}'"
    for name, query in queries.items():
        if set(map(tuple, stored.execute(text(query)))) != set(map(tuple, fresh.execute(text(query)))):
            yield f"The {name} is not as Tenure defines it, so SQL queries may be misled."


def misnamed(connection: Connection, erased: Collection[str], *, thorough: bool) -> Iterator[str]:
    """Checks the names that stand for the log's pseudonyms, since a wrong one would clear the wrong tenant.

    Unless `thorough`, only the tenants of bad responses, and of their sources, are required to have a name.
    """
    named = set(erased)
    for name, salt, pseudonym in connection.execute(select(tenants.c.name, tenants.c.salt, tenants.c.pseudonym)):
        if pseudonym == pseudonym_of(name, salt):
            named.add(pseudonym)
        else:
            yield f"The row of the tenant {name!r} was altered: its name and salt do not give its pseudonym."
    logged = select(stored_requests.c.tenant).distinct()
    if not thorough:
        bad = select(verdicts.c.request).where(UNCLEAN)
        logged = logged.where(stored_requests.c.request.in_(union(bad, select(exposures.c.source))))
    owners = select(exposures.c.adapter_tenant).where(exposures.c.adapter_tenant.is_not(None))
    for pseudonym in sorted(map(str, connection.scalars(union(logged, owners)))):
        if pseudonym.startswith(PREFIX) and pseudonym not in named:
            yield f"No tenant has the pseudonym {pseudonym}, and no signed act erased it."
