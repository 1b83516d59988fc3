"""Gives the documents that earlier formats wrote the shape that they have now. No other code knows an older shape."""

from typing import Any

FIRST_CACHE_GROUP = "full_attention"  # formats 1 and 2 had this group alone, and did not name it

_SETUP = dict.fromkeys(("revision", "quantization", "weights", "machine", "kernel"))
_BINDING = dict.fromkeys(("route", "fingerprint", "seed", "salt", "request_digest", "response_digest", "events"))

# By kind, the fields that were added later, each with the value that its absence stands for.
_ADDED: dict[str, dict[str, Any]] = {
    "chain_opened": _SETUP,
    "key_expiry_set": {"is_grace": False},
    "model_enabled": {"reason": None},
    "receipt": {"recheck": None, **_BINDING, "prefix_digests": []},
    "roles_granted": {"may_archive": False},
    "signing_key_rotated": {"retired": None},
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
