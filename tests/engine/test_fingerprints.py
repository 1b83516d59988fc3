"""Each part writes out its own settings for the fingerprint, so it must forget none of its fields."""

import dataclasses

import pytest

from tenure.engine.models.fingerprint import settings_digest
from tenure.engine.models.rope import Rope
from tenure.engine.models.vetting import read_config
from tests.support.families import FAMILIES

# A part's class decides the first. The second has a column of its own in the fingerprint.
ELSEWHERE = "delta_rule", "quantize"
ONLY_MEMORY = "overwrites_kv", "stored_unquantised"  # these say how much room something takes, and decide no bit


def changes(value, path=""):
    """Copies that each differ in one number or switch, with its path. Most strings only name tensors."""
    if isinstance(value, Rope):  # its frequencies are digested, and only some fields bear on them
        yield from (
            (f"{path}.{name}", value._replace(**{name: getattr(value, name) * 2})) for name in ("size", "magnitude")
        )
    elif isinstance(value, bool):
        yield path, not value
    elif isinstance(value, int | float):
        yield path, 7 if value == float("inf") else value + 2
    elif dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        is_tuple = isinstance(value, tuple)
        for name, own in (value._asdict() if is_tuple else vars(value)).items():
            for where, new in changes(own, f"{path}.{name}") if name not in ELSEWHERE + ONLY_MEMORY else ():
                yield where, value._replace(**{name: new}) if is_tuple else dataclasses.replace(value, **{name: new})
    elif isinstance(value, tuple):
        for at, own in enumerate(value):
            yield from ((where, (*value[:at], new, *value[at + 1 :])) for where, new in changes(own, f"{path}.{at}"))


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3_moe in FP8"])
def test_every_number_and_switch_of_an_architecture_changes_its_digest(family_checkpoint, name):
    model = read_config(family_checkpoint(name)).architecture
    digest, changed = settings_digest(model), dict(changes(model))
    assert len(changed) > 15
    assert [path for path, other in changed.items() if settings_digest(other) == digest] == []
