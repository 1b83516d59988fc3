"""Writes a model with random weights, in a folder that the server can serve, or an adapter."""

import itertools
import json
import re
import string
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from tenure.engine.adapters.layers import AdaptableLayers
from tenure.engine.models.architecture import Architecture
from tenure.engine.models.builder import Builder
from tenure.engine.models.decoder import forward
from tenure.engine.models.vetting import vetted
from tenure.kernels.weights import Weight, dense, rows_of
from tenure.ops.bench.random_models import RandomCheckpoint


class _KeptCheckpoint(RandomCheckpoint):
    """Keeps each tensor that it hands out, in bfloat16."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__(shape, torch.bfloat16, torch.device("cpu"))
        self._norms_add_one = shape.norms_add_one
        self.tensors: dict[str, Tensor] = {}

    def matrix(self, module: str, *shape: int, rows: range | None = None) -> Weight:
        whole = self.tensors[f"{module}.weight"] = dense(super().matrix(module, *shape))
        return rows_of(whole, rows)

    def vector(self, name: str, *shape: int) -> Tensor:
        values = super().vector(name, *shape)
        if name.endswith("dt_bias"):
            values -= 4  # a state then remembers some dozens of tokens
        elif self._norms_add_one and name.endswith("norm.weight") and "linear_attn" not in name:
            values -= 1
        self.tensors[name] = values.bfloat16()
        return values


def write_random_checkpoint(config: dict[str, Any], folder: Path) -> None:
    """`config` is what the folder's config.json holds, and describes no quantised model."""
    shape = vetted(folder.name, config).architecture
    checkpoint = _KeptCheckpoint(shape)
    for _ in forward(Builder(shape, checkpoint, torch.bfloat16)):  # it asks for every tensor
        pass
    folder.mkdir(parents=True)
    save_file(checkpoint.tensors, folder / "model.safetensors")
    _tokenizer(shape.vocabulary).save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": shape.vocabulary - 1}))


def write_random_adapter(
    layers: AdaptableLayers, folder: Path, *, rank: int, seed: int, only: str = "", spread: float = 0.05
) -> None:
    """As PEFT saves one, for the layers whose names match `only`. `spread` is that of an update to inputs of size 1."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (inputs, outputs) in layers.shapes.items():
        if re.search(only, name):
            a = torch.randn(rank, inputs, generator=generator) * inputs**-0.5
            b = torch.randn(outputs, rank, generator=generator) * rank**-0.5 * spread
            tensors[f"base_model.model.{name}.lora_A.weight"] = a.bfloat16()
            tensors[f"base_model.model.{name}.lora_B.weight"] = b.bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def _tokenizer(size: int) -> Tokenizer:
    """It has the bytes, then words of four letters, and last the end token. So the sampler has a real model's work."""
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.islice(itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words), size - 1)
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer
