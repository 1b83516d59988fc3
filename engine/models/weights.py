"""Reads a checkpoint's tensors. The files are mapped, so a rank reads only the rows that it asks for."""

import math
import re
from typing import NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tenure.engine.models.config import Config
from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.schemes import CompressedTensorsScheme, Scheme
from tenure.engine.models.wrappers import OTHER_MODELS
from tenure.kernels.loading import rounded
from tenure.kernels.ranks import ALONE, Ranks
from tenure.kernels.weights import Scaled, Weight, rows_of

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_FLOATS = torch.bfloat16, torch.float16, torch.float32
_UNUSED_ENDINGS = ".input_scale", ".input_zero_point"  # ActivationSettings says why
# Training wraps a model in torch.compile, DDP, FSDP, activation checkpointing or PEFT, and each adds to its names.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+|(_orig_mod|_\w+_wrapped_module)\.")
_VALUE_HEAD = "v_head."  # TRL saves it beside a policy, and only training uses it


class _Stored(NamedTuple):
    file: safe_open
    name: str

    def read(self) -> Tensor:
        tensor: Tensor = self.file.get_tensor(self.name)
        return tensor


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
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise ModelError(
                    f"{path} is damaged or cut short ({error}). "
                    f"Delete {path.resolve()}, and save, copy or download it again."
                ) from error
            names = file.keys()
            self._files |= {config.tensor_name(_WRAPPERS.sub("", name)): _Stored(file, name) for name in names}
        if unmerged := next((name for name in sorted(self._files) if ".lora_" in name), None):
            raise ModelError(
                f"The weights of {files.name} have {unmerged}, so they were saved with a LoRA adapter that is not "
                "merged. Call PEFT's merge_and_unload(), and save the model that it returns."
            )
        # safetensors stores a shared tensor once, and some tools keep the head's name for it.
        only_head = _HEAD in self and _EMBEDDING not in self and "lm_head.weight_scale" not in self
        if config.tie_word_embeddings and only_head:
            self._files[_EMBEDDING] = self._files.pop(_HEAD)

    def matrix(self, module: str, *shape: int, rows: range | None = None) -> Weight:
        """A quantised checkpoint leaves some of its matrices as they were, so each one's name and type decide."""
        scheme = self._scheme
        if isinstance(scheme, CompressedTensorsScheme) and f"{module}.weight_packed" in self:
            if self._take(f"{module}.weight_shape", (len(shape),), torch.int32, torch.int64).tolist() != list(shape):
                raise ModelError(f"{module}.weight_shape is not {shape}, which config.json implies.")
            return self._packed(module, shape, rows or range(shape[-2]), scheme)
        small = [torch.float8_e4m3fn if scheme.storage.encoding == "e4m3" else torch.int8] if scheme else []
        stored = self._take(f"{module}.weight", shape, *_FLOATS, *small)
        if not scheme or stored.dtype in _FLOATS:
            return rounded(rows_of(stored, rows), self._dtype)
        return rows_of(self._scaled(module, stored.view(torch.int8), scheme), rows)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._take(name, shape, *_FLOATS).float()

    def has_own_head(self) -> bool:
        """Some checkpoints say that their embeddings are tied, and store another head, which transformers then uses."""
        if "lm_head.weight_scale" in self or not self._files.keys() >= {_HEAD, _EMBEDDING}:
            return "lm_head.weight_scale" in self
        return not torch.equal(*(self._files[name].read() for name in (_HEAD, _EMBEDDING)))

    def require_all_taken(self, unused_modules: list[str]) -> None:
        unused = _HEAD, _VALUE_HEAD, *OTHER_MODELS, *(f"{module}." for module in unused_modules)
        untaken = [name for name in self._files.keys() - self._taken if not name.endswith(_UNUSED_ENDINGS)]
        if left := sorted(name for name in untaken if not name.startswith(unused) and "rotary_emb" not in name):
            raise ModelError(f"The weights of {self._name} have {left[0]}, for which config.json leaves no place.")

    def digest(self) -> str:
        return self._ranks.total(self._hashes).numpy().tobytes().hex()

    def _scaled(self, module: str, numbers: Tensor, scheme: Scheme) -> Scaled:
        (encoding, block, _), (*stack, columns, depth) = scheme.storage, numbers.shape
        blocks = (*stack, -(-columns // block[0]), -(-depth // block[1]))
        if not isinstance(scheme, CompressedTensorsScheme):
            scales = self._take(f"{module}.weight_scale_inv", blocks, *_FLOATS, torch.float8_e8m0fnu)
        else:
            scales = self._take(f"{module}.weight_scale", blocks, *_FLOATS)
        return Scaled(numbers, scales.float(), encoding, block, self._dtype)

    def _packed(self, module: str, shape: tuple[int, ...], rows: range, scheme: CompressedTensorsScheme) -> Scaled:
        (*outer, depth), own, bits = shape, slice(rows.start, rows.stop), scheme.group.weights.num_bits
        packed = self._take(f"{module}.weight_packed", (*outer, -(-depth * bits // 32)), torch.int32)
        numbers = _unpacked(packed[..., own, :], bits, depth)
        unread = self._scaled(module, torch.zeros((), dtype=torch.int8).expand(shape), scheme)
        if not scheme.group.weights.symmetric:  # the zero points are packed along the other side
            *stack, columns, groups = unread.scales.shape
            packed = self._take(f"{module}.weight_zero_point", (*stack, -(-columns * bits // 32), groups), torch.int32)
            zeros = _unpacked(packed.mT, bits, columns).mT[..., own, :]
            numbers = numbers - zeros[..., torch.arange(depth) // unread.block[1]]
        part = rows_of(unread, rows)
        return part.holding(numbers, part.scales)

    def _take(self, name: str, shape: tuple[int, ...], *types: torch.dtype) -> Tensor:
        if name not in self._files:
            advice = " If the embeddings are tied, set tie_word_embeddings to true in config.json."
            raise ModelError(f"The weights of {self._name} lack {name}.{advice * (name in (_HEAD, _EMBEDDING))}")
        tensor = self._files[name].read()
        if tensor.numel() == 0 < math.prod(shape):
            raise ModelError(
                f"{name} is empty, as when DeepSpeed's ZeRO-3 or FSDP saves a model without gathering it. "
                "Gather the weights, and save them again."
            )
        if tensor.numel() == 1 == math.prod(shape):  # a lone scale is stored with one dimension, or with none
            tensor = tensor.view(shape)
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

    def _hash(self, name: str, tensor: Tensor) -> None:
        rank = self._hashed_bytes.index(min(self._hashed_bytes))
        self._hashed_bytes[rank] += tensor.nbytes
        if rank == self._ranks.number:
            digest = xxhash.xxh3_128(f"{name} {tensor.dtype}".encode())
            digest.update(tensor.view(torch.uint8).numpy().data)
            self._hashes += torch.frombuffer(bytearray(digest.digest()), dtype=torch.int64)


def _unpacked(words: Tensor, bits: int, length: int) -> Tensor:
    """Numbers lie in int32 words from the low bits up, each raised by half of its range."""
    raised = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 4:
        raised = torch.stack([raised & 15, raised >> 4], -1).flatten(-2)
    return (raised - (1 << bits - 1)).view(torch.int8)[..., :length].contiguous()
