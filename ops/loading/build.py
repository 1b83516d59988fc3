"""Identifies the running code, for the audit log."""

import functools
import hashlib
from pathlib import Path

import tenure


@functools.cache
def build_id() -> str:
    """Returns the version plus a digest of the source, which tells apart two builds with the same version."""
    digest = hashlib.sha256()
    for folder in sorted(Path(tenure.__file__).parent.iterdir()):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return f"{tenure.__version__}+{digest.hexdigest()[:12]}"
