"""Things that an accident, or someone with the files and no secret, can do to a data directory.

Each takes the directory, the history that it came from, and a source of chance.
"""

import json
import shutil
import sqlite3
from contextlib import closing

from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.store import read_links, read_records
from tenure.engine.audit.log.tables import TABLES, links
from tenure.engine.audit.records.chain import extend
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.replay import integrity, results
from tests.support.incidents import on_every_table, tamper

_TABLES = [links, *TABLES.values(), results.cursors, results.verdicts, results.exposures]


def rows_of(folder, sql):
    with closing(sqlite3.connect(folder / "tenure.db")) as connection:
        return connection.execute(sql).fetchall()


def checkpoint_files(folder):
    return sorted((folder / "checkpoints").glob("*.jsonl"), key=lambda file: int(file.stem.split("-")[1]))


def checkpoints_in(folder):
    return [json.loads(line) for file in checkpoint_files(folder) for line in file.read_text().splitlines()]


def cut_log(folder, checkpoint, *, control_too=True, stealthily=False):
    (_, control, _), (chain, seq, _) = checkpoint["heads"]
    later = (
        f"chain > {chain} OR chain = {chain} AND {{0}} > {seq}" + f" OR chain = 0 AND {{0}} > {control}" * control_too
    )
    tamper(folder, on_every_table(later), stealthily)


def cut_checkpoints(folder, checkpoint):
    for file in checkpoint_files(folder):
        lines = [
            line for line in file.read_text().splitlines(True) if line.split('"time":"')[1][:24] <= checkpoint["time"]
        ]
        file.write_text("".join(lines)) if lines else file.unlink()


def cut(folder, history, chance):
    """The log, its checkpoints, or both, and perhaps not to the same place."""
    first, second = chance.choices(checkpoints_in(history.folder / "data"), k=2)
    if chance.random() < 0.85:
        cut_log(folder, first, control_too=chance.random() < 0.8, stealthily=chance.random() < 0.5)
    if chance.random() < 0.85:
        cut_checkpoints(folder, first if chance.random() < 0.8 else second)


def roll_back(folder, history, chance):
    moment = chance.choice(history.moments)
    if chance.random() < 0.85:
        shutil.copy(moment / "tenure.db", folder)
    if chance.random() < 0.85:
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        shutil.copytree(moment / "checkpoints", folder / "checkpoints")


def drop_checkpoints(folder, history, chance):
    everything = sorted(path for path in (folder / "checkpoints").rglob("*") if path.is_file())
    for file in everything if chance.random() < 0.4 else chance.sample(everything, min(1, len(everything))):
        file.unlink()


def edit_a_checkpoint(folder, history, chance):
    for file in chance.sample(checkpoint_files(folder), min(1, len(checkpoint_files(folder)))):
        lines = file.read_text().splitlines(True)
        place = chance.choice([-1, chance.randrange(len(lines))])
        lines[place] = chance.choice(
            [lines[place].replace('"time":"2', '"time":"3'), lines[0], lines[place][:-9] + "\n"]
        )
        file.write_text("".join(lines))


def drop_a_boot(folder, history, chance):
    chain = chance.choice([checkpoint["heads"][1][0] for checkpoint in checkpoints_in(history.folder / "data")])
    script = on_every_table(f"chain = {chain} OR chain = 0 AND {{}} IN ({chain}, {chain + 1})")
    script += "".join(f"DELETE FROM {table.name} WHERE chain = {chain};" for table in _TABLES[-3:])
    tamper(folder, script, chance.random() < 0.5)
    for file in folder.glob(f"checkpoints/*-{chain}-*.jsonl"):
        file.unlink()
    if chance.random() < 0.5:
        recompute(folder)


def change_a_row(folder, history, chance):
    table = chance.choice(_TABLES)
    first, second, *_ = table.c.keys()
    if keys := rows_of(folder, f"SELECT quote({first}), quote({second}) FROM {table.name}"):
        key, name = chance.choice(keys), chance.choice(table.c.keys())
        row = f"{first} = {key[0]} AND {second} = {key[1]}"
        value = chance.choice([f"{name} + 1", f"{name} - 9999", "0", "'x'", "NULL"])
        edits = f"DELETE FROM {table.name}", *[f"UPDATE OR IGNORE {table.name} SET {name} = {value}"] * 2
        tamper(folder, f"{chance.choice(edits)} WHERE {row};", chance.random() < 0.5)


def hide_leaks(folder, history, chance):
    """Aims at the rows that show a leak, and then covers its tracks as far as that needs no key."""
    bad = [key for key, request in history.requests.items() if request.verdict in ("exposed", "crossed", "blank")]
    these = f"request IN ({', '.join(map(str, chance.sample(bad, chance.choice([1, len(bad)]))))})"
    script = chance.choice(
        [
            f"UPDATE replay_verdicts SET verdict = 'clean', borrowed = NULL WHERE {these};"
            f"DELETE FROM replay_exposures WHERE {these};",
            f"UPDATE OR IGNORE replay_exposures SET source = request WHERE {these};",
            f"UPDATE audit_outcomes SET delivered_tokens = 0 WHERE {these};",
            f"UPDATE audit_requests SET started = started + 99999 WHERE {these};",
            "UPDATE audit_requests SET tenant = 'bank';",
            f"DELETE FROM audit_requests WHERE {these};",
            f"UPDATE audit_pages SET kind = 11 WHERE kind IN (3, 13, 14) AND {these};",
            "UPDATE audit_notes SET time = time - 99999 WHERE chain = 0;",
        ]
    )
    tamper(folder, script, chance.random() < 0.7)
    if chance.random() < 0.5:
        recompute(folder)
    if chance.random() < 0.7:
        retally(folder)


def recompute(folder):
    """Gives every link the hash of what it now holds, and every close the new hash of its chain."""
    with closing(Database(f"sqlite:///{folder}/tenure.db")) as database:
        for (chain,) in rows_of(
            folder, "SELECT DISTINCT chain FROM audit_links WHERE typeof(chain) = 'integer' ORDER BY chain DESC"
        ):
            script, head = "", Head(chain)
            with database.read() as connection:
                for link in read_links(connection, chain, 0, 10**9, 10**9):
                    if records := read_records(connection, chain, head.seq, link.last_seq):
                        head = extend(head, records)
                        script += f"UPDATE audit_links SET hash = '{head.hash}' WHERE (chain, last_seq) = {head[:2]};"
            close = f"kind = 'chain_closed' AND json_valid(detail) AND detail ->> 'chain' = {chain}"
            tamper(
                folder,
                f"{script} UPDATE audit_notes SET detail = json_set(detail, '$.hash', '{head.hash}') WHERE {close};",
                True,
            )


def retally(folder):
    """Makes each cursor agree with the verdicts as they now are, under a key of the forger's own."""
    forger = integrity.CursorSigner(None, dict)
    with closing(Database(f"sqlite:///{folder}/tenure.db")) as database, database.write() as connection:
        for lead, cursor in results.read_cursors(connection).items():
            state, tally = results.read_state(connection, lead), integrity.tally(connection, lead, cursor.ends)
            results.save_cursor(connection, forger.signed(cursor._replace(tally=tally), state), state)


def harm_the_archive(folder, history, chance):
    """A file is lost, cut short or swapped, or rows are marked as archived or expired with no act behind it."""
    files = sorted(folder.glob("archive/*"))
    if files and chance.random() < 0.7:
        file = chance.choice(files)
        content = chance.choice([None, file.read_bytes()[:-1], file.read_bytes()[::-1], files[0].read_bytes()])
        file.unlink() if content is None else file.write_bytes(content)
        return
    table = chance.choice(["audit_archived", "audit_expired"])
    forged = f"INSERT OR IGNORE INTO {table} SELECT chain, max(last_seq) FROM audit_links WHERE chain > 0 GROUP BY 1;"
    tamper(folder, chance.choice([forged, f"DELETE FROM {table};"]), chance.random() < 0.5)


KINDS = cut, roll_back, drop_checkpoints, edit_a_checkpoint, drop_a_boot, change_a_row, hide_leaks, harm_the_archive
