"""The graph that a schema is narrowed to: one definition for each value, with the plain schemas that it may fit."""

import functools
import json
from dataclasses import dataclass, field

from tenure.gateway.chat.conversation import Json
from tenure.gateway.chat.schemas.refusals import Pointer
from tenure.gateway.chat.schemas.shapes import ANYTHING, Node


@dataclass(eq=False)
class Definition:
    """All that one value may be."""

    nodes: tuple[Node, ...]
    options: list[Json] = field(default_factory=list)  # each inner value in these is a definition
    gap: Pointer | None = None  # a keyword for which options had to be left out
    is_satisfiable: bool = False

    @functools.cached_property
    def is_small(self) -> bool:
        """If so, it is written out wherever it is used."""
        return all(map(is_scalar, self.options)) and len(json.dumps(self.options)) < 1000

    @functools.cached_property
    def usable(self) -> list[Json]:
        """The options that some value fits. It is read only once all satisfiable definitions are marked."""
        return [option for option in self.options if obstacle(option) is None]

    @property
    def node(self) -> Node:
        """The one to name in a message."""
        nodes = self.nodes or (Node(Pointer(), ANYTHING),)
        return next((node for node in nodes if node.shape is not ANYTHING), nodes[0])

    def place(self, *keywords: str) -> Pointer:
        """The nearest of these keywords that applies to this value, or else the last keyword of its own schema."""
        nodes, seen = list(self.nodes), set(self.nodes)
        for node in nodes:  # the list grows as it is read
            if keyword := next((keyword for keyword in keywords if keyword in node.keywords), None):
                return node.pointer / keyword
            inner = dict.fromkeys([*node.parts, *(branch for union in node.shape.unions for branch in union)])
            nodes += [part for part in inner if part not in seen]
            seen.update(inner)
        own = list(self.node.keywords)
        return self.node.pointer / own[-1] if own else self.node.pointer


def is_scalar(option: Json) -> bool:
    return option.get("type") not in ("array", "object")


def unnamed(option: Json) -> list[Definition]:
    """The values of an object's properties whose names the model chooses."""
    return list(filter(None, [*option.get("patternProperties", {}).values(), option.get("additionalProperties")]))


def obstacle(option: Json) -> Definition | None:
    """An inner value that the option needs, and that is not known to be satisfiable."""
    prefix, least = option.get("prefixItems", []), option.get("minItems", 0)
    needed = prefix[:least] + ([option["items"]] if least > len(prefix) else [])
    needed += (option["properties"][name] for name in option.get("required", ()))
    if option.get("minProperties", 0) > len(option.get("required", ())):
        required = set(option["required"])
        spare = [inner for name, inner in option["properties"].items() if name not in required] + unnamed(option)
        needed += [] if any(inner.is_satisfiable for inner in spare) else spare[:1]
    return next((inner for inner in needed if not inner.is_satisfiable), None)
