"""The section "Adapters", for a PEFT folder whose layers all have one rank."""

import json

import numpy as np

from tests.arithmetic.plain.model import PlainModel
from tests.arithmetic.plain.numbers import f32, narrow
from tests.arithmetic.plain.operations import Adapted, product
from tests.arithmetic.plain.weights import tensors_in


class Stored(list):
    """A matrix as the checkpoint has it, with the adapter's A and B for it, if any."""

    factors = None


class AdaptedModel(PlainModel):
    def __init__(self, checkpoint, dtype, quantize=None):
        super().__init__(checkpoint, dtype, quantize)
        config = json.loads((checkpoint.folder / "adapter" / "adapter_config.json").read_text())
        self.scale = f32(config["lora_alpha"] / (np.sqrt(config["r"]) if config["use_rslora"] else config["r"]))
        self.adapter = dict(tensors_in((checkpoint.folder / "adapter" / "adapter_model.safetensors").read_bytes()))

    def stored(self, name, rows=slice(None)):
        stored = Stored(super().stored(name, rows))
        a, b = (self.adapter.get(f"base_model.model.{name}.lora_{side}.weight") for side in "AB")
        if a is not None:
            stored.factors = narrow(a, self.dtype), narrow(b[rows] * self.scale, self.dtype)
        return stored

    def matrices(self, stored, spread=None, width=None):
        both = zip(super().matrices(stored, spread, width), stored, strict=True)
        return [Adapted(matrix, *own.factors) if own.factors else matrix for matrix, own in both]

    def unquantised(self, name, x):
        factors = self.stored(name).factors
        return product(Adapted(self.held(name), *factors), x, self.dtype) if factors else super().unquantised(name, x)

    def head_matrices(self, name, plain):
        (keys, values), (a, b) = super().head_matrices(name, plain), self.stored(name).factors
        b = b.reshape(self.heads, -1, len(a))
        return Adapted(keys, b[:, :plain].swapaxes(1, 2), a.T), Adapted(values, a, b[:, plain:])
