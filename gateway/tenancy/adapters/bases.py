"""Finds an adapter's base model among those that the servers have logged, so that no model has to be loaded."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from tenure.engine.adapters.layers import AdaptableLayers
from tenure.engine.adapters.stored import AdapterError
from tenure.engine.audit.control import registrations
from tenure.engine.audit.records.actions import ModelIdentity
from tenure.engine.audit.switch import identities
from tenure.gateway.tenancy.keys import AccountError


class Base(NamedTuple):
    identity: ModelIdentity
    layers: AdaptableLayers | None  # None if it takes no adapters


def read_bases(connection: Connection) -> list[Base]:
    """The models of the running servers, or else of the last one. Formats 1 and 2 logged too little to count."""
    servers = [boot for boot in registrations(connection) if boot.serves and boot.detail.weights]
    bases: dict[tuple[str, str | None], Base] = {}
    for boot in [boot for boot in servers if not boot.end] or servers[-1:]:
        for identity, setup in zip(identities(boot.models), boot.models.values(), strict=True):
            layers = msgspec.convert(setup.adaptable, AdaptableLayers) if setup.adaptable else None
            bases[identity.name, identity.weights] = Base(identity, layers)
    return list(bases.values())


def choose_base(bases: Sequence[Base], data: bytes, model: str | None) -> ModelIdentity:
    """The one model that the stored adapter fits, among those named `model` if that is given."""
    if not (named := [base for base in bases if model is None or model in base.identity.names]):
        served = ", ".join(repr(base.identity.name) for base in bases)
        raise AccountError(f"The model {str(model)[:200]!r} is not served here. Name one of {served}.", "model")
    fitting, problems = [], []
    for identity, layers in named:
        try:
            if not layers:
                raise AdapterError("That model takes no adapters, as it is served here.")
            layers.check(data)
            fitting.append(identity)
        except AdapterError as error:
            problems.append(f"The adapter does not fit {identity.name!r}. {error}")
    if not fitting:
        raise AdapterError(" ".join(problems))
    if len(fitting) > 1:
        names = " and ".join(repr(identity.name) for identity in fitting)
        advice = "Stop one of their servers first." if model else "Give --model, with the one that it was trained on."
        raise AccountError(f"The adapter fits {names}. {advice}", "model")
    return fitting[0]
