"""Gives what earlier formats wrote the shape that it has now.

Some of what they left has no newer shape, or needs the database to be understood. That is dealt with where it is met:

    Format 1 logged a tenant's name, and no pseudonym     evidence/holders.py, and `name_of` in log/tables.py
    A restriction on such a tenant, after a restore       `tenant_created_by` in evidence/restrictions.py
    Format 1 keyed a user's digest by the tenant's name   `find` in queries/requests.py
    Format 1's SQLite file cannot shrink in steps         retention/space.py
    Format 1 did not label a backup                       ops/storage/opening.py
    Format 2 kept an expired segment's bindings           `has_bindings` in archive/catalog.py
    Format 2's bindings have no sampling defaults         receipts/bindings.py
    Format 2 did not log its fingerprint's parts          `of_format_2` in ops/reproduce/results.py
    Neither logged a digest of the weights                `ModelIdentity` in actions.py
    Neither logged which signing key was retired          evidence/losses.py
    Neither noted what a running stream had used          replay/recovery.py
    Neither had a digest in an exported event's id        export/feed.py
    Neither marked a key's grace period                   gateway/tenancy/keys.py
    Older outcomes lack some `generated_tokens`           gateway/tenancy/usage.py

The migrations bring the tables up to date.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow

FIRST_CACHE_GROUP = "full_attention"  # formats 1 and 2 had this group alone, and did not name it

_SETUP = dict.fromkeys(("revision", "quantization", "weights", "machine", "kernel"))
_BINDING = dict.fromkeys(("route", "fingerprint", "seed", "salt", "request_digest", "response_digest", "events"))

# By kind, the fields that were added later, each with the value that its absence stands for.
_ADDED: dict[str, dict[str, Any]] = {
    "chain_opened": _SETUP,
    "key_expiry_set": {"is_grace": False},
    "model_enabled": {"reason": None},
    "receipt": {"recheck": None, **_BINDING, "prefix_digests": [], "computed_with": None, "conditions": None},
    "roles_granted": {"may_archive": False},
    "segment_expired": {"kept": None},
    "signing_key_rotated": {"retired": None},
    "statement": {"differed_request_ids": []},
    "worker_added": {"cell": "default", "model": None},
}


def brought_up_to_date(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    fields = _ADDED.get(kind, {}) | fields
    if kind == "chain_opened" and isinstance(models := fields.get("models"), dict):
        fields["models"] = {name: _SETUP | setup for name, setup in models.items()}
    return fields


def versioned_replay(stored: Any) -> dict[str, Any]:
    """Replay's state or findings, as format 2 stored them. It kept a recheck under the negative of its request."""
    if isinstance(stored, list):
        return {"version": 2, "findings": stored}
    group, running = FIRST_CACHE_GROUP, {int(request): one for request, one in stored["responses"].items()}
    for pool in stored["pools"].values():
        pool["group"] = group
    for writer in stored["writers"].values():
        reading = {name: writer.pop(name) for name in ("step", "writing_to", "read_in", "reach", "read_short")}
        writer["readings"] = {group: reading}
    stored["responses"] = {request: one for request, one in running.items() if request > 0}
    stored["rechecks"] = {-request: one for request, one in running.items() if request < 0}
    stored["in_flight"] = {transfer: {group: frames} for transfer, frames in stored["in_flight"].items()}
    return {"version": 2, "state": stored}


def with_cache_group(events: "pyarrow.Table") -> "pyarrow.Table":
    """Format 2 had only one cache group, and no column for it."""
    import pyarrow

    if "cache_group" in events.column_names:
        return events
    return events.append_column("cache_group", pyarrow.repeat(FIRST_CACHE_GROUP, len(events)))


def current_tally(stored: object) -> object:
    """A cursor's tally that was stored in an earlier form cannot be compared with a new one, so it counts as none."""
    return stored if isinstance(stored, dict) else None
