"""A model's identity is its weights (A10). A name only points to them, and may point to other weights later."""

from collections.abc import Iterable, Mapping, Sequence

from tenure.engine.audit.log.control import Registration
from tenure.engine.audit.records.actions import ModelIdentity, ModelSetup


def identities(models: Mapping[str, ModelSetup]) -> list[ModelIdentity]:
    """Takes what one boot logs of its models, by name."""
    sources = {name: str(detail.settings.get("model")) for name, detail in models.items()}
    names = {name: tuple(detail.settings.get("served_model_name") or [name]) for name, detail in models.items()}
    weights = {name: detail.weights or sources[name] for name, detail in models.items()}
    taken = {alias for aliases in names.values() for alias in aliases}
    return [
        ModelIdentity(
            names=names[name] if sources[name] in taken else (*names[name], sources[name]),
            source=sources[name],
            weights=detail.weights,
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
