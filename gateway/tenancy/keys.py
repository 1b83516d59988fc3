"""API keys: random, shown once, and stored only as digests."""

import hashlib
import secrets
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, and_, column, insert, or_, select, table, update

from tenure.engine.audit.control import Change, entries
from tenure.engine.audit.errors import BadQuestion, Mistake, blaming
from tenure.engine.audit.records.actions import KeyCreated, KeyExpired, KeyExpirySet, KeyRevoked, KeyRotated
from tenure.engine.audit.times.clock import from_iso, iso, now_ms
from tenure.engine.audit.times.parsing import moment

api_keys = table(
    "api_keys",
    *map(column, ("key_id", "digest", "tenant", "admin", "role", "created", "expires", "expired", "revoked")),
)
NOT_ENDED = and_(api_keys.c.revoked.is_(None), api_keys.c.expired.is_(None))


class Role(StrEnum):
    MONITOR = "monitor"
    AUDITOR = "auditor"
    OPERATOR = "operator"


class AccountError(Mistake):
    pass


class NoSuchAccount(AccountError):
    pass


class NewKey(NamedTuple):
    key_id: str
    api_key: str


class Successor(NamedTuple):
    tenant: str
    key_id: str
    api_key: str
    expires_at: str | None


def key_digest(api_key: str) -> str:
    """A key has 256 random bits and cannot be brute-forced, so a fast, unsalted hash is enough."""
    return hashlib.sha256(api_key.encode(errors="backslashreplace")).hexdigest()


def expiry(text: str, param: str = "expires") -> int | None:
    """Parses an expiry: a duration from now (30d), a time, a date (valid through that day), or `never` (None)."""
    now = now_ms()
    if text.strip().lower() == "never":
        return None
    with blaming(param):
        if (when := moment(text, now, end=True, ahead=True)) < now:
            raise BadQuestion(f"{text!r} is in the past. Use `now`, a later time, a span such as 30d, or `never`.")
    return when


def mint(change: Change, expires: int | None, **owner: str) -> NewKey:
    prefix = "tnr_admin_" if "admin" in owner else "tnr_"
    key = NewKey(f"key_{secrets.token_hex(8)}", prefix + secrets.token_hex(32))
    row = {"key_id": key.key_id, "digest": key_digest(key.api_key), "created": now_ms(), "expires": expires}
    change.connection.execute(insert(api_keys).values(row | owner))
    change.record(KeyCreated.of({"key_id": key.key_id, "expires": expires and iso(expires), **owner}))
    return key


def revoke(change: Change, key_id: str, *, admin: bool) -> None:
    """Revoking a key twice changes nothing."""
    if _find(change.connection, key_id, admin).revoked is None:
        change.connection.execute(update(api_keys).where(api_keys.c.key_id == key_id).values(revoked=now_ms()))
        change.record(KeyRevoked(key_id))


def expire(change: Change, key_id: str, expires: int | None, *, is_grace: bool = False) -> dict[str, Any]:
    _find_usable(change.connection, key_id)
    change.connection.execute(update(api_keys).where(api_keys.c.key_id == key_id).values(expires=expires))
    change.record(KeyExpirySet(key_id, iso(expires) if expires else None, is_grace))
    if expires is not None and expires <= now_ms():
        mark_expired(change, key_id)
    return described(change.connection, api_keys.c.key_id == key_id)[0]


def mark_expired(change: Change, key_id: str) -> None:
    """Stores the expiry in the database, so that the key stays refused even if the clock is set back."""
    unmarked = update(api_keys).where(api_keys.c.key_id == key_id, api_keys.c.expired.is_(None))
    if change.connection.execute(unmarked.values(expired=now_ms())).rowcount:
        change.record(KeyExpired(key_id))


def rotate(change: Change, key_id: str, old_until: int | None, expires: str | None) -> Successor:
    """Replaces a key with one that by default has the same lifetime. The old key's expiry is never postponed."""
    old = _find_usable(change.connection, key_id)
    lifetime = _lifetime(change.connection, key_id)
    new_until = (lifetime and now_ms() + lifetime) if expires is None else expiry(expires)
    expire(change, key_id, min(filter(None, (old_until, old.expires)), default=None), is_grace=True)
    key = mint(change, new_until, tenant=old.tenant)
    change.record(KeyRotated(key_id, successor=key.key_id))
    return Successor(old.tenant, *key, iso(new_until) if new_until else None)


def _lifetime(connection: Connection, key_id: str) -> int | None:
    """The longest that the key was ever given to live, counted from when it was given, or None if it never had an end.

    A rotation's grace period winds down that one key, and is no lifetime.
    """
    lifetimes: list[int | None] = []
    for _, time, _, action, _ in entries(connection, KeyCreated, KeyExpirySet, KeyRotated, mentioning=key_id):
        if isinstance(action, KeyExpirySet) and action.is_grace:
            lifetimes.append(None)
        elif isinstance(action, KeyCreated | KeyExpirySet):
            lifetimes.append(max(1, from_iso(action.expires) - time) if action.expires else None)
        elif isinstance(action, KeyRotated) and action.key_id == key_id:
            del lifetimes[max(1, len(lifetimes) - 1) :]  # earlier formats did not mark a grace period
    return max(filter(None, lifetimes), default=None)


def usable(now: int) -> ColumnElement[bool]:
    return and_(NOT_ENDED, or_(api_keys.c.expires.is_(None), api_keys.c.expires > now))


def is_admin(admin: bool) -> ColumnElement[bool]:
    return api_keys.c.admin.is_not(None) if admin else api_keys.c.admin.is_(None)


def described(connection: Connection, which: ColumnElement[bool]) -> list[dict[str, Any]]:
    query = select(api_keys, usable(now_ms()).label("usable")).where(which)
    successors = {entry.detail.key_id: entry.detail.successor for entry in entries(connection, KeyRotated)}
    return [
        {
            "key_id": key.key_id,
            **({"name": key.admin, "role": key.role} if key.admin else {"tenant": key.tenant}),
            "status": "active" if key.usable else "revoked" if key.revoked else "expired",
            "created_at": iso(key.created),
            "expires_at": key.expires and iso(key.expires),
            "revoked_at": key.revoked and iso(key.revoked),
            **({} if key.admin else {"replaced_by": successors.get(key.key_id)}),
        }
        for key in connection.execute(query.order_by(api_keys.c.created, api_keys.c.key_id))
    ]


def _find(connection: Connection, key_id: str, admin: bool) -> Row[Any]:
    named = select(api_keys).where(api_keys.c.key_id == key_id, is_admin(admin))
    if not (key_id.isprintable() and (found := connection.execute(named).first())):
        kind, command = ("admin", "admins") if admin else ("tenant", "keys")
        raise NoSuchAccount(f"No {kind} key has that id. Ids begin with key_, and `tenure {command} list` shows them.")
    return found


def _find_usable(connection: Connection, key_id: str) -> Row[Any]:
    """Raises for a revoked or expired key, because a key that has stopped working must never work again."""
    found = _find(connection, key_id, admin=False)
    if found.revoked or found.expired or (found.expires and found.expires <= now_ms()):
        raise AccountError(f"{key_id} has {'been revoked' if found.revoked else 'expired'}. Create a new key instead.")
    return found
