"""What decides the bits of a model's answers (G8).

Fingerprints are stored, and every later release must give the same one for the same model. So the way in which they
are made never changes, and the golden vectors hold it still.
"""

import hashlib
import json
from typing import Any, NamedTuple

from tenure.engine.models.architecture import Architecture
from tenure.kernels.shapes import Precision


class Fingerprint(NamedTuple):
    weights: str  # a digest of the checkpoint's tensors, which no name, precision or release changes
    settings: str  # a digest of the architecture that config.json describes
    dtype: str
    quantize: Precision | None
    arithmetic: str  # as the back end names it

    @property
    def digest(self) -> str:
        return _digest(self)


def settings_digest(architecture: Architecture) -> str:
    return _digest(_canonical(architecture.settings))


def _canonical(value: Any) -> Any:
    """A setting that is None or False is left out, so that adding one for a new family changes no fingerprint."""
    if isinstance(value, dict):
        return {name: _canonical(own) for name, own in value.items() if own is not None and own is not False}
    if isinstance(value, tuple | list):
        return list(map(_canonical, value))
    return float(value) if isinstance(value, int) else value  # config.json may spell one number as 1 or as 1.0


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
