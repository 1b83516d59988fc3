"""Replay's tables: for each circle, a cursor in each of its chains, and what has been found up to there."""

import json
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, column, delete, insert, select, table, text

from tenure.engine.audit.chain import Head
from tenure.engine.audit.replay.provenance import Findings
from tenure.engine.audit.replay.state import RANK

cursors = table("replay_cursors", *map(column, ("chain", "heads", "basis", "tally", "problems", "clean", "state")))
verdicts = table("replay_verdicts", *map(column, ("request", "chain", "verdict", "borrowed", "dedicated")))
exposures = table("replay_exposures", *map(column, ("request", "source", "chain", "slots", "direct", "tokens")))

_RANKS = " ".join(f"WHEN '{verdict}' THEN {rank}" for verdict, rank in RANK.items())

# Later facts can only make a finding worse.
_SAVE_VERDICT = text(f"""
    INSERT INTO replay_verdicts (request, chain, verdict, borrowed, dedicated)
    VALUES (:request, :chain, :verdict, :borrowed, :dedicated)
    ON CONFLICT (request) DO UPDATE
    SET verdict = excluded.verdict, borrowed = COALESCE(excluded.borrowed, replay_verdicts.borrowed),
        dedicated = CASE replay_verdicts.dedicated WHEN 0 THEN 0
                    ELSE COALESCE(excluded.dedicated, replay_verdicts.dedicated) END
    WHERE CASE excluded.verdict {_RANKS} END <= CASE replay_verdicts.verdict {_RANKS} END
""")
_SAVE_EXPOSURE = text("""
    INSERT INTO replay_exposures (request, source, chain, slots, direct, tokens)
    VALUES (:request, :source, :chain, :slots, :direct, :tokens)
    ON CONFLICT (request, source) DO UPDATE
    SET slots = excluded.slots, direct = excluded.direct, tokens = excluded.tokens
    WHERE excluded.slots >= replay_exposures.slots
""")


class Cursor(NamedTuple):
    lead: int
    heads: list[Head]
    basis: str  # all that the results depend on besides the records. If it changes, they are made again.
    tally: str  # of the findings as replay left them
    problems: list[str]
    clean: int

    @property
    def ends(self) -> dict[int, int]:
        return {head.chain: head.seq for head in self.heads}

    @property
    def verdicts(self) -> dict[str, int]:
        return {name: count for name, count in json.loads(self.tally) if name != "sources"} | {"clean": self.clean}


def read_cursor(connection: Connection, lead: int) -> Cursor | None:
    return read_cursors(connection, cursors.c.chain == lead).get(lead)


def read_cursors(connection: Connection, *which: ColumnElement[bool]) -> dict[int, Cursor]:
    rows = connection.execute(select(*list(cursors.c)[:-1]).where(*which))
    return {
        lead: Cursor(lead, [Head(*head) for head in json.loads(heads)], basis, tally, json.loads(problems), clean)
        for lead, heads, basis, tally, problems, clean in rows
    }


def read_state(connection: Connection, chain: int) -> str:
    return str(connection.scalar(select(cursors.c.state).where(cursors.c.chain == chain)))


def tally(connection: Connection, chain: int) -> str:
    """A tripwire for edits to the findings, cheap because it leaves out the clean ones."""
    counts = text("""
        SELECT verdict, count(*) FROM replay_verdicts WHERE verdict <> 'clean' AND chain = :chain GROUP BY verdict
        UNION ALL SELECT 'sources', count(*) FROM replay_exposures WHERE chain = :chain ORDER BY 1
    """)
    return json.dumps(list(map(tuple, connection.execute(counts, {"chain": chain}))), default=repr)


def alterations(connection: Connection, cursor: Cursor | None) -> list[str]:
    if cursor is None or cursor.tally == tally(connection, cursor.lead):
        return []
    return [f"Chain {cursor.lead}: its stored verdicts were altered. Run `verify`, then `affected --rebuild`."]


def forget(connection: Connection, chain: int) -> None:
    for results in (cursors, verdicts, exposures):
        connection.execute(delete(results).where(results.c.chain == chain))


def save_cursor(connection: Connection, cursor: Cursor, state: str) -> None:
    lead, heads, basis, tally, problems, clean = cursor
    connection.execute(delete(cursors).where(cursors.c.chain == lead))
    connection.execute(
        insert(cursors).values((lead, json.dumps(heads), basis, tally, json.dumps(problems), clean, state))
    )


def save_findings(connection: Connection, chain: int, findings: Findings) -> None:
    if rows := [
        {"request": key, "chain": chain, "verdict": response.verdict.value}
        | {"borrowed": json.dumps(response.borrowed, sort_keys=True) if response.borrowed else None}
        | {"dedicated": None if response.dedicated is None else int(response.dedicated)}
        for key, response in findings
    ]:
        connection.execute(_SAVE_VERDICT, rows)
    if rows := [
        {"request": key, "source": source, "chain": chain, "direct": int(exposure.direct)}
        | {"slots": sum(end - start for start, end in exposure.slots)}
        | {"tokens": json.dumps([[start, end - 1] for start, end in exposure.tokens])}
        for key, response in findings
        for source, exposure in response.exposures.items()
    ]:
        connection.execute(_SAVE_EXPOSURE, rows)
