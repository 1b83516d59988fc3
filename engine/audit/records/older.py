"""Gives the documents that earlier formats wrote the shape that they have now. No other code knows an older shape."""

from typing import Any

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
