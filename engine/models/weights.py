"""Reads a checkpoint's tensors."""

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tenure.engine.models.checkpoint import Checkpoint, ModelError


class Weights:
    """Hands out tensors one at a time, and keeps a digest of those it has handed out."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._name = checkpoint.name
        self._dtype = dtype
        self._digest = xxhash.xxh3_128()
        self._files: dict[str, safe_open] = {}
        for path in checkpoint.weight_files():
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise ModelError(f"{path} is damaged or cut short ({error}). Download it again.") from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise ModelError(f"The weights of {self._name} lack {name}.")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ModelError(f"{name} is {tensor.dtype}. Quantised weights are not supported.")
        tensor = tensor.to(self._dtype)
        self._digest.update(tensor.view(torch.uint8).numpy().data)
        return tensor

    def digest(self) -> str:
        return self._digest.hexdigest()
