"""What each witness last said of the tree, under each log key. A reader verifies it again before relying on it."""

from contextlib import AbstractContextManager
from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from tenure.engine.audit.log.database import Database
from tenure.engine.audit.tree.tables import last_words
from tenure.verify.checkpoints import TreeHead
from tenure.verify.notes import SignedNote, VerifierKey


class LastWord(NamedTuple):
    log_key: str
    witness: str  # its verifier key
    size: int  # of the largest tree that it has cosigned
    checkpoint: str | None  # that tree's, with the witness's cosignature
    claimed_size: int | None  # it has since refused this log, and says without proof that it saw another of this size


def cosigning(database: Database) -> AbstractContextManager[Connection]:
    """A write in which gateways take turns to keep and publish cosignatures."""
    return database.exclusive(part=-1)  # replay's parts are chains, and no chain has this number


def read_last_words(connection: Connection) -> list[LastWord]:
    return [LastWord(*row) for row in connection.execute(select(last_words).order_by(last_words.c.witness))]


def keep_cosignature(connection: Connection, checkpoint: SignedNote, *, log: VerifierKey, witness: VerifierKey) -> None:
    """This also ends the witness's claim, if it made one. The connection is from `cosigning`."""
    size = TreeHead.parse(checkpoint.text).size
    _keep(connection, log, witness, up_to=size, size=size, checkpoint=str(checkpoint), claimed_size=None)


def keep_claim(connection: Connection, size: int, *, log: VerifierKey, witness: VerifierKey) -> None:
    _keep(connection, log, witness, up_to=None, claimed_size=size)


def _keep(connection: Connection, log: VerifierKey, witness: VerifierKey, up_to: int | None, **values: object) -> None:
    """A row whose size is above `up_to` stays, because another gateway has been quicker."""
    own = last_words.c.log_key == str(log), last_words.c.witness == str(witness)
    size = connection.scalar(select(last_words.c.size).where(*own))
    if size is None:
        row = LastWord(str(log), str(witness), size=0, checkpoint=None, claimed_size=None)
        connection.execute(insert(last_words).values(row._asdict() | values))
    elif up_to is None or size <= up_to:
        connection.execute(update(last_words).where(*own).values(values))
