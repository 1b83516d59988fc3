"""Keeps adapters in the database, which is all that a cluster's processes share, and which a backup copies.

An adapter's name and bytes are encrypted under a key that derives from the digest key and its owner's salt. So the
database alone reveals neither, a row cannot be moved to another owner, and erasing the owner destroys both.

The bytes go in and out in many short transactions, so that the log's writer never waits long. Only the one row in
`adapters` says that they count. Chunks without that row are left over, and `sweep` deletes them.
"""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from sqlalchemy import ColumnElement, Connection, Row, column, delete, insert, select, table, update
from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.api import Adapter
from tenure.engine.audit.control import tenants
from tenure.engine.audit.custody import give_back, in_turn
from tenure.engine.audit.errors import cause_of
from tenure.engine.audit.records.actions import ModelIdentity
from tenure.engine.audit.records.stored import Stored
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.writing import Database
from tenure.gateway.tenancy.keys import AccountError
from tenure.gateway.threads import on_own_thread

EVERYONE = "_all"  # stands for the tenant, and for its pseudonym, if an adapter is offered to all

# `description` is null while the bytes are being copied. `unused_since` is null only while the adapter is offered.
adapters = table("adapters", *map(column, ("adapter_id", "owner", "digest", "description", "unused_since")))
adapter_chunks = table("adapter_chunks", *map(column, ("adapter_id", "number", "sealed")))

OFFERED = adapters.c.unused_since.is_(None)
WITH_OWNERS = adapters.outerjoin(tenants, tenants.c.pseudonym == adapters.c.owner)

_ROWS = select(adapters, tenants.c.name.label("tenant"), tenants.c.salt).select_from(WITH_OWNERS)
_CHUNK_BYTES = 1 << 20
_WORTH_SHRINKING = 16  # chunks. The space of fewer is soon used again.
_NONCE_BYTES = 12
_UNUSED_SECONDS = 600  # by then, a stalled copy counts as killed, and a replaced adapter's requests as ended
_SWEEP_SECONDS = 60


class AdapterDescription(Stored, frozen=True):
    name: str
    digest: str
    rank: int
    size: int
    added: int
    base: ModelIdentity | None  # None until a server has started, if the adapter was added before any had
    wanted_model: str | None = None  # the name that it is then looked for under


class Registered(NamedTuple):
    adapter_id: str
    tenant: str
    pseudonym: str
    description: AdapterDescription

    @property
    def name(self) -> str:
        return self.description.name

    @property
    def adapter(self) -> Adapter:
        is_owned = self.tenant != EVERYONE
        return Adapter(
            tenant=self.tenant if is_owned else None,
            pseudonym=self.pseudonym if is_owned else None,
            digest=self.description.digest,
            rank=self.description.rank,
        )

    def base_among(self, served: Iterable[ModelIdentity]) -> ModelIdentity | None:
        """An adapter follows its base model's weights, under whichever name they are served (A10)."""
        if not (base := self.description.base):
            return None
        return min(filter(base.is_served_as, served), key=lambda model: model.name != base.name, default=None)


class _Cipher:
    """Each sealed part is bound to its place, so that parts cannot be swapped."""

    def __init__(self, key: bytes, row: Row[Any]) -> None:
        own = hashlib.blake2b(f"{row.salt or row.owner}\0{row.adapter_id}".encode(), key=key, digest_size=32)
        self._aead = ChaCha20Poly1305(own.digest())

    def seal(self, place: int | str, plain: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._aead.encrypt(nonce, plain, str(place).encode())

    def unseal(self, place: int | str, sealed: bytes) -> bytes:
        """A part that is damaged, or was sealed under another key, comes back empty."""
        try:
            return self._aead.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], str(place).encode())
        except (InvalidTag, TypeError, ValueError):
            return b""


class AdapterStore:
    def __init__(self, database: Database, key: bytes) -> None:
        """`key` is `Digests.adapters_key`. Workers are given it, since they do not have the digest key."""
        self.database = database
        self._key = key
        self._opened: dict[bytes, Registered] = {}  # by sealed description, so that each is decrypted once

    def offered(self, connection: Connection) -> list[Registered]:
        known, rows = self._opened, connection.execute(_ROWS.where(OFFERED)).all()
        opened = {
            row.description: known[row.description] if row.description in known else self._open(row) for row in rows
        }
        self._opened = opened
        return list(opened.values())

    def load(self, adapter: Adapter) -> bytes:
        """The engine's `AdapterSource`. It reads one view of the database, so a removal cannot leave it with a part."""
        own = _ROWS.where(adapters.c.owner == (adapter.pseudonym or EVERYONE), adapters.c.digest == adapter.digest)
        try:
            with self.database.read() as connection:
                rows = connection.execute(own.where(adapters.c.description.is_not(None))).all()
                content = next(filter(None, (self._content(connection, row) for row in rows)), None)
        except SQLAlchemyError as error:
            raise OSError(f"The adapter {adapter.digest} cannot be read: {cause_of(error)}.") from error
        if not content:
            problem = "is damaged, or was added with another secrets/digest.key" if rows else "has been removed"
            raise LookupError(f"The adapter {adapter.digest} {problem}.")
        return content

    def copy_in(self, *, pseudonym: str, digest: str, content: bytes) -> str:
        """Returns the id of a new adapter, which counts for nothing until `describe` is committed."""
        adapter_id = f"adapter_{secrets.token_hex(8)}"
        with self.database.write() as connection:
            row = {"adapter_id": adapter_id, "owner": pseudonym, "digest": digest, "unused_since": now_ms()}
            connection.execute(insert(adapters).values(row))
        for number, start in enumerate(range(0, len(content), _CHUNK_BYTES)):
            with in_turn(), self.database.write() as connection:
                sealed = self._touch(connection, adapter_id).seal(number, content[start : start + _CHUNK_BYTES])
                connection.execute(insert(adapter_chunks).values(adapter_id=adapter_id, number=number, sealed=sealed))
        return adapter_id

    def describe(self, connection: Connection, adapter_id: str, description: AdapterDescription) -> None:
        """From this transaction on, the adapter is offered."""
        sealed = self._touch(connection, adapter_id).seal("description", json.dumps(description.fields()).encode())
        own = adapters.c.adapter_id == adapter_id
        connection.execute(update(adapters).where(own).values(description=sealed, unused_since=None))

    async def run(self) -> None:
        """Deletes replaced adapters, and what killed commands and accepted restores have left."""
        while True:
            with suppress(SQLAlchemyError):  # the log's writer reports such an error
                await on_own_thread(lambda: sweep(self.database))
            await asyncio.sleep(_SWEEP_SECONDS)

    def _touch(self, connection: Connection, adapter_id: str) -> _Cipher:
        """Keeps a sweep away from the row. Updating it also locks it on PostgreSQL."""
        own = adapters.c.adapter_id == adapter_id
        connection.execute(update(adapters).where(own).values(unused_since=now_ms()))
        row = connection.execute(_ROWS.where(own)).first()
        if not row or not (row.salt or row.owner == EVERYONE):
            raise AccountError("The adapter was not added, because its tenant was erased or the copying stalled.")
        return _Cipher(self._key, row)

    def _open(self, row: Row[Any]) -> Registered:
        """One that cannot be decrypted has no base model, so it is never served. Its id stands in for its name."""
        description = AdapterDescription.read(_Cipher(self._key, row).unseal("description", row.description))
        if not description:
            description = AdapterDescription(row.adapter_id, row.digest, rank=0, size=0, added=0, base=None)
        return Registered(row.adapter_id, tenant=row.tenant or EVERYONE, pseudonym=row.owner, description=description)

    def _content(self, connection: Connection, row: Row[Any]) -> bytes | None:
        own = select(adapter_chunks.c.sealed).where(adapter_chunks.c.adapter_id == row.adapter_id)
        chunks, cipher = connection.scalars(own.order_by(adapter_chunks.c.number)), _Cipher(self._key, row)
        content = b"".join(cipher.unseal(number, sealed) for number, sealed in enumerate(chunks))
        return content if len(content) == self._open(row).description.size else None


def retire(connection: Connection, adapter_id: str) -> None:
    """The adapter is no longer offered, but can still be loaded for a request that had already named it."""
    connection.execute(update(adapters).where(adapters.c.adapter_id == adapter_id).values(unused_since=now_ms()))


def sweep(database: Database, *also: ColumnElement[bool]) -> None:
    """Deletes the rows that have long been unused, any that `also` selects, and then every chunk that has no row."""
    unused = adapters.c.unused_since < now_ms() - 1000 * _UNUSED_SECONDS
    for which in (unused, *also):
        with database.read() as connection:  # usually there is none, and so no need to wait for the write lock
            found = connection.scalar(select(adapters.c.adapter_id).where(which).limit(1))
        if found:
            with database.write() as connection:
                connection.execute(delete(adapters).where(which))
    place = adapter_chunks.c.adapter_id, adapter_chunks.c.number
    with database.read() as connection:
        left_over = connection.execute(select(*place).where(place[0].not_in(select(adapters.c.adapter_id)))).all()
    for adapter_id, number in left_over:
        with in_turn(), database.write() as connection:
            connection.execute(delete(adapter_chunks).where(place[0] == adapter_id, place[1] == number))
    if database.file and len(left_over) >= _WORTH_SHRINKING:  # PostgreSQL's autovacuum does this by itself
        give_back(database)
