"""Reads a checkpoint's tensors. The files are mapped, so a rank reads only the rows that it asks for."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tenure.engine.adapters.head import CHUNK_NUMBERS, head_digest
from tenure.engine.models.config import Config
from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.unpacking import FLOATS, StoredMatrix
from tenure.engine.tensor_names import OTHER_MODELS, name_before_training
from tenure.kernels.loading import rounded
from tenure.kernels.ranks import ALONE, Ranks
from tenure.kernels.weights import Weight, rows_of

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
# A checkpoint's own scales for activations and for KV. ActivationSettings says why they are not used.
_UNUSED = re.compile(
    r"\.(input_(global_)?scale|(input|q|k|v)_zero_point|(activation|q|k|v|kv|prob)_scale|k_proj\.k_bias|v_proj\.v_bias)$"
)
_COUNTERS = "model.embeddings.position_ids", "model.embeddings.token_type_ids"  # older encoders saved these
_VALUE_HEAD = "v_head."  # TRL saves it beside a policy, and only training uses it


class _Stored(NamedTuple):
    file: safe_open
    name: str

    def read(self) -> Tensor:
        tensor: Tensor = self.file.get_tensor(self.name)
        return tensor


def _opened(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(
            f"{path} is damaged or cut short ({error}). Delete {path.resolve()}, and save, copy or download it again."
        ) from error


class Weights:
    """Hands out tensors one at a time, and keeps a digest of them that is the same for any number of ranks.

    The digest is a sum of named hashes. Each tensor is hashed by only one rank, the one that has hashed least so far.
    """

    def __init__(self, files: ModelFiles, dtype: torch.dtype, config: Config, ranks: Ranks = ALONE) -> None:
        self._name = files.name
        self._dtype = dtype
        self._scheme = config.quantization_config
        self._ranks, self._hashed_bytes = ranks, [0] * ranks.count
        self._hashes = torch.zeros(2, dtype=torch.int64)
        self._taken: set[str] = set()
        self._files: dict[str, _Stored] = {}
        for path in files.weight_files():
            file = _opened(path)
            names = file.keys()
            self._files |= {config.tensor_name(name_before_training(name)): _Stored(file, name) for name in names}
        pooling = config.architecture.pooling
        for layer in pooling.layers if pooling else ():
            if layer.folder:
                file = _opened(files.module_weights(layer.folder))
                names = file.keys()
                self._files |= {f"{layer.module}.{name.removeprefix('linear.')}": _Stored(file, name) for name in names}
        if unmerged := next((name for name in sorted(self._files) if ".lora_" in name), None):
            raise ModelError(
                f"The weights of {files.name} have {unmerged}, so they were saved with a LoRA adapter that is not "
                "merged. Call PEFT's merge_and_unload(), and save the model that it returns."
            )
        # safetensors stores a shared tensor once, and some tools keep the head's name for it.
        only_head = _HEAD in self and _EMBEDDING not in self and not self._has_quantised_head
        if config.tie_word_embeddings and only_head:
            self._files[_EMBEDDING] = self._files.pop(_HEAD)

    def matrix(self, module: str, *shape: int, rows: range | None = None) -> Weight:
        if self._scheme:
            stored = StoredMatrix(self, module, shape, rows or range(shape[-2]), self._dtype)
            if quantised := stored.read(self._scheme):
                return quantised
        return rounded(rows_of(self.take(f"{module}.weight", shape, *FLOATS), rows), self._dtype)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.take(name, shape, *FLOATS).float()

    def has_own_head(self) -> bool:
        """Some checkpoints say that their embeddings are tied, and store another head, which transformers then uses."""
        if self._has_quantised_head or not self._files.keys() >= {_HEAD, _EMBEDDING}:
            return self._has_quantised_head
        return not torch.equal(*(self._files[name].read() for name in (_HEAD, _EMBEDDING)))

    def head_digest(self, *, tied: bool) -> str | None:
        """To compare with an adapter's copy. No copy can be that of a quantised head."""
        name = _EMBEDDING if tied else _HEAD
        if name not in self or (head := self.peek(name)).dtype not in FLOATS:
            return None
        chunks = head.flatten().split(CHUNK_NUMBERS)
        is_narrow = head.dtype == torch.bfloat16
        return head_digest((chunk.view(torch.uint16) if is_narrow else chunk.float()).numpy() for chunk in chunks)

    def require_all_taken(self, unused_modules: list[str]) -> None:
        unused = _HEAD, _VALUE_HEAD, *_COUNTERS, *OTHER_MODELS, *(f"{module}." for module in unused_modules)
        untaken = [name for name in self._files.keys() - self._taken if not _UNUSED.search(name)]
        if left := sorted(name for name in untaken if not name.startswith(unused) and "rotary_emb" not in name):
            raise ModelError(f"The weights of {self._name} have {left[0]}, for which config.json leaves no place.")

    def digest(self) -> str:
        return self._ranks.total(self._hashes).numpy().tobytes().hex()

    def peek(self, name: str) -> Tensor:
        """Without taking it."""
        return self._files[name].read()

    def take(self, name: str, shape: tuple[int, ...], *types: torch.dtype) -> Tensor:
        if name not in self._files:
            advice = " If the embeddings are tied, set tie_word_embeddings to true in config.json."
            raise ModelError(f"The weights of {self._name} lack {name}.{advice * (name in (_HEAD, _EMBEDDING))}")
        tensor = self._files[name].read()
        if tensor.numel() == 0 < math.prod(shape):
            raise ModelError(
                f"{name} is empty, as when DeepSpeed's ZeRO-3 or FSDP saves a model without gathering it. "
                "Gather the weights, and save them again."
            )
        if "_scale" in name and tensor.squeeze().shape == tuple(size for size in shape if size > 1):
            tensor = tensor.view(shape)  # each library gives its scales other dimensions of size one
        if tensor.shape != shape:
            resized = name in (_HEAD, _EMBEDDING) and tensor.shape[1:] == shape[1:]
            advice = f" If tokens were added in training, set vocab_size to {len(tensor)}." if resized else ""
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}.{advice}")
        if tensor.dtype not in types:
            raise ModelError(
                f"{name} is {tensor.dtype}, which the quantization_config in config.json does not explain."
            )
        if name not in self._taken:
            self._taken.add(name)
            self._hash(name, tensor)
        return tensor

    @property
    def _has_quantised_head(self) -> bool:
        return "lm_head.weight_scale" in self or "lm_head.qweight" in self

    def _hash(self, name: str, tensor: Tensor) -> None:
        rank = self._hashed_bytes.index(min(self._hashed_bytes))
        self._hashed_bytes[rank] += tensor.nbytes
        if rank == self._ranks.number:
            digest = xxhash.xxh3_128(f"{name} {tensor.dtype}".encode())
            digest.update(tensor.view(torch.uint8).numpy().data)
            self._hashes += torch.frombuffer(bytearray(digest.digest()), dtype=torch.int64)
