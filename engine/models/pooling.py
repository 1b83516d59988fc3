"""How an embedding model or a reranker turns its last layer's rows into one vector for a prompt. It needs no torch."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tenure.kernels.shapes import IDENTITY, Activation

Mode = Literal["cls", "mean", "lasttoken"]  # as sentence-transformers names them


class Linear(NamedTuple):
    """A layer that follows the pooling."""

    module: str
    width: int  # of its result
    activation: Activation = IDENTITY
    biased: bool = True
    folder: str | None = None  # set if its weights have a file of their own, as a Dense module's do


@dataclass(frozen=True)
class Pooling:
    task: Literal["embed", "rerank"]
    mode: Mode
    layers: tuple[Linear, ...] = ()
    normalised: bool = False  # to length 1, after the layers
    kept: int | None = None  # how many of the first numbers are kept at the very end
    longest_input: int | None = None  # in tokens, if the checkpoint's files give a limit beside the model's positions

    def dimensions(self, width: int) -> int:
        """Of the vector, in a model of that width."""
        whole = self.layers[-1].width if self.layers else width
        return min(whole, self.kept or whole)

    def weights(self, width: int) -> int:
        depths = width, *(layer.width for layer in self.layers)
        return sum(layer.width * depth for layer, depth in zip(self.layers, depths, strict=False))

    @property
    def settings(self) -> dict[str, Any]:
        """As `Part.settings`."""
        layers = [
            (layer.width, layer.activation.function, layer.activation.limit, layer.biased) for layer in self.layers
        ]
        return {
            "task": self.task,
            "mode": self.mode,
            "layers": layers,
            "normalised": self.normalised,
            "kept": self.kept,
        }
