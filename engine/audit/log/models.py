"""A model's identity is its weights (A10). A name only points to them, and may point to other weights later."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from tenure.engine.audit.log.control import Registration


class ModelIdentity(msgspec.Struct, frozen=True):
    """One model, as one boot served it. This is a stored format."""

    names: tuple[str, ...]  # the one that clients know, its aliases, and its source unless that is another's name
    source: str  # a hub name or a folder
    weights: str | None = None  # formats 1 and 2 logged no digest, so the source stands in for it
    twins: tuple[str, ...] = ()  # the boot's other models with the same weights, which the operator told apart

    @property
    def name(self) -> str:
        return self.names[0]

    def is_served_as(self, other: "ModelIdentity") -> bool:
        """Whether `other` is this model, under whatever name."""
        is_same = self.weights == other.weights if self.weights and other.weights else self.source == other.source
        return is_same and other.name not in self.twins


def identities(models: Mapping[str, Mapping[str, Any]]) -> list[ModelIdentity]:
    """Takes what one boot logs of its models, by name."""
    sources = {name: str(detail["settings"].get("model")) for name, detail in models.items()}
    names = {name: tuple(detail["settings"].get("served_model_name") or [name]) for name, detail in models.items()}
    weights = {name: detail.get("weights") or sources[name] for name, detail in models.items()}
    taken = {alias for aliases in names.values() for alias in aliases}
    return [
        ModelIdentity(
            names=names[name] if sources[name] in taken else (*names[name], sources[name]),
            source=sources[name],
            weights=detail.get("weights"),
            twins=tuple(other for other in models if other != name and weights[other] == weights[name]),
        )
        for name, detail in models.items()
    ]


def pointed_to(name: str, boots: Iterable[Registration], seq: int | None = None) -> list[ModelIdentity]:
    """The models that the name stood for at a record of the control chain, or by default now.

    Those are the ones that running servers had under it, or else the one that last had it.
    """
    running: list[ModelIdentity] = []
    last: list[ModelIdentity] = []
    for boot in boots:
        if boot.serves and (seq is None or boot.chain < seq) and (named := _named(name, boot)):
            last = named
            if boot.closed_by is None or (seq is not None and boot.closed_by > seq):
                running += named
    return list(dict.fromkeys(running or last))


def servings_of(name: str, boots: Sequence[Registration]) -> list[tuple[int, str]]:
    """Each boot that served a model which ever had this name, with the name that it had in that boot."""
    servers = [boot for boot in boots if boot.serves]
    wanted = {model for boot in servers for model in _named(name, boot)}
    return [
        (boot.chain, served.name)
        for boot in servers
        for served in identities(boot.models)
        if any(model.is_served_as(served) for model in wanted)
    ]


def _named(name: str, boot: Registration) -> list[ModelIdentity]:
    return [model for model in identities(boot.models) if name in model.names]
