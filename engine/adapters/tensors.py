"""Reads a safetensors file a little at a time. The library checks it, but gives bfloat16 only to torch."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tenure.engine.adapters.head import CHUNK_NUMBERS
from tenure.engine.adapters.stored import AdapterError

_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}


class FileTensor(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        if self.dtype not in _TYPES:
            raise AdapterError(f"The adapter's tensor {self.name} is {self.dtype}, and must be {', '.join(_TYPES)}.")
        dtype, count = np.dtype(_TYPES[self.dtype]), math.prod(self.shape)
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, count, CHUNK_NUMBERS):
                size = min(CHUNK_NUMBERS, count - done) * dtype.itemsize
                if len(data := file.read(size)) < size:
                    raise AdapterError(f"{self.path} was cut short while it was being read.")
                values = np.frombuffer(data, dtype)
                with np.errstate(over="ignore"):
                    wide = (
                        (values.astype(np.uint32) << 16).view(np.float32)
                        if self.dtype == "BF16"
                        else values.astype(np.float32)
                    )
                yield wide


def tensors_in(path: Path) -> list[FileTensor]:
    with path.open("rb") as file:
        try:
            with safe_open(path, framework="numpy"):
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
        except (SafetensorError, ValueError) as error:
            file.seek(0)
            is_pointer = file.read(64).startswith(b"version https://git-lfs")
            advice = "It is a pointer of Git LFS: run git lfs pull." if is_pointer else "Save or copy it again."
            raise AdapterError(f"{path} is damaged or cut short ({error}). {advice}") from error
    header.pop("__metadata__", None)
    return [
        FileTensor(path, name, entry["dtype"], tuple(entry["shape"]), start=8 + length + entry["data_offsets"][0])
        for name, entry in sorted(header.items())
    ]
