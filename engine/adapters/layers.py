"""Which linear layers of a model an adapter may change. Every boot logs this, so alike layers are listed once."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from tenure.engine.adapters.stored import AdapterContent, AdapterError, LayerUpdate

_NUMBER = re.compile(r"(?<=^model\.layers\.)\d+(?=\.)")
_ROUTED_EXPERT = re.compile(r"\.experts(\.|$)")


class AlikeLayers(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str  # with a star in place of the block's number
    inputs: int
    outputs: int
    blocks: tuple[int, ...] = ()


class AdaptableLayers(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    layers: tuple[AlikeLayers, ...]
    renamed: tuple[tuple[str, str], ...] = ()  # patterns in the names that PEFT saves, and the model's own words
    unused: tuple[str, ...] = ()  # modules that its checkpoint may have, and that no answer depends on
    head: str | None = None  # the digest of its lm_head

    @classmethod
    def of(
        cls, shapes: Mapping[str, tuple[int, int]], renamed: Mapping[str, str], unused: Sequence[str], head: str | None
    ) -> "AdaptableLayers":
        """`shapes` has the inputs and outputs of each layer."""
        alike: dict[tuple[str, int, int], list[int]] = defaultdict(list)
        for name, (inputs, outputs) in shapes.items():
            alike[_NUMBER.sub("*", name), inputs, outputs] += map(int, _NUMBER.findall(name))
        layers = tuple(AlikeLayers(*kind, blocks=tuple(blocks)) for kind, blocks in alike.items())
        return cls(layers, tuple(renamed.items()), tuple(unused), head)

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {
            alike.name.replace("*", str(block)): (alike.inputs, alike.outputs)
            for alike in self.layers
            for block in alike.blocks or [0]
        }

    def check(self, data: bytes) -> None:
        """Raises AdapterError unless the model can compute with all of the stored adapter."""
        self.match(AdapterContent.decode(data))

    def match(self, adapter: AdapterContent) -> dict[str, LayerUpdate]:
        """The adapter's updates, by the model's own names for their layers."""
        shapes = self.shapes
        matched: dict[str, LayerUpdate] = {}
        for update in adapter.updates:
            name = update.name
            for pattern, own in self.renamed:
                name = re.sub(pattern, own, name)
            if name not in shapes and f"{name}.".startswith(tuple(f"{module}." for module in self.unused)):
                continue
            if name not in shapes:
                raise AdapterError(self._lacking(update.name))
            if shapes[name] != (update.inputs, update.outputs):
                raise AdapterError(
                    f"The adapter was trained for another model: its {update.name} has {update.inputs} inputs and "
                    f"{update.outputs} outputs, and the model's has {shapes[name][0]} and {shapes[name][1]}."
                )
            if name in matched:
                raise AdapterError(f"The adapter changes one layer twice, as {matched[name].name} and {update.name}.")
            matched[name] = update
        if adapter.head and adapter.head != self.head:
            raise AdapterError(
                "The adapter holds a copy of lm_head that differs from the model's, so it was trained on other "
                "weights. Serve the model that it was trained on, or merge it with PEFT's merge_and_unload()."
            )
        return matched

    def _lacking(self, name: str) -> str:
        if _ROUTED_EXPERT.search(name):
            return f"The adapter changes {name}, and routed experts cannot be adapted. Leave them out of its targets."
        known = ", ".join(dict.fromkeys(alike.name.rpartition(".")[2] for alike in self.layers))
        return f"The adapter changes {name}, which is not a linear layer of this model. Its layers are named {known}."
