"""Has an Arm build of the extension, under qemu, take every call that this process makes of its own.

Weights, activations and KV lie in memory that both processes have at one address. What else a call points to is copied
there and back.
"""

import ast
import contextlib
import ctypes
import functools
import gc
import mmap
import os
import struct
import subprocess
import threading
import weakref
from collections import defaultdict
from typing import NamedTuple

import pytest
import torch

import tenure.kernels.cpu._native as native
from tenure.kernels.cpu import packing
from tenure.kernels.shapes import GROUP

ADDRESS, SIZE = 1 << 40, 4 << 30  # far from where Linux and qemu put anything
NUMBER, REAL, BYTES, LIST = 1, 2, 3, 5  # the kinds of `PyObject` in Python.h
MAP_FIXED = 0x10
LIBC = ctypes.CDLL(None)


def weight_bytes(rows):
    _, count, depth, paired = rows
    return count * depth * (2 if paired else 4)


def quantise_bytes(rows, *_):
    _, count, depth, _ = rows
    groups = count * -(-depth // GROUP)
    return {0: weight_bytes(rows), 1: 4 * depth, 3: GROUP * groups, 4: 2 * groups, 5: 4 * count}


# From a function's arguments: the places of those that point to private memory, and how many bytes each points to.
POINTERS = {
    "sample": lambda _, __, stride, width, draws: {1: 4 * (stride * (len(draws) // 40 - 1) + width)},
    "logprobs": lambda _, __, width, *___: {1: 4 * width},
    "round_weights": lambda _, __, count, paired, ___: {0: 4 * count, 1: 4 * count, 4: count * (2 if paired else 4)},
    "add_squares": lambda rows, _: {0: weight_bytes(rows), 1: 8 * rows[2]},
    "find_balance": lambda _, __, depth, ___: {0: 8 * depth, 1: 4 * depth, 3: 4 * depth},
    "quantise": quantise_bytes,
    "fill_rotations": lambda _, pairs, positions, *__: {0: 4 * pairs, 4: 8 * pairs * positions},
    "penalise": lambda *a: {0: 4 * a[1], 5: 8 * a[7], 6: 8 * a[7], 8: 8 * a[10], 9: 8 * a[10]},
}


class Copy(NamedTuple):
    private: int
    shared: int
    before: bytes


class Emulator:
    def __init__(self, process):
        self._process = process
        self._turn = threading.Lock()  # loading runs on several threads
        self._lasting, self._passing = ADDRESS, ADDRESS + SIZE  # memory is taken from both ends
        self._freed = defaultdict(list)  # addresses, by size

    def map_zeros(self, size):
        room = packing.padded(size, mmap.PAGESIZE)
        with self._turn:
            if not self._freed[room] and self._lasting + room > ADDRESS + SIZE // 2:
                gc.collect()  # programs are in cycles, and each has half a gigabyte
            if self._freed[room]:
                address = self._freed[room].pop()
                assert LIBC.madvise(*map(ctypes.c_size_t, (address, room)), mmap.MADV_REMOVE) == 0
            else:
                address, self._lasting = self._lasting, self._lasting + room
                assert self._lasting < self._passing
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, self._freed[room].append, address)
        return torch.frombuffer(memory, dtype=torch.uint8)

    def call(self, name, *arguments):
        with self._turn:
            moved, copies = list(arguments), []
            for place, size in POINTERS.get(name, lambda *_: {})(*arguments).items():
                is_rows = isinstance(arguments[place], tuple)
                if private := arguments[place][0] if is_rows else arguments[place]:
                    before = ctypes.string_at(private, size)
                    copies.append(Copy(private, shared := self._put(before), before))
                    moved[place] = (shared, *arguments[place][1:]) if is_rows else shared

            print(name, hex(self._put(self._object(tuple(moved)))), file=self._process.stdin, flush=True)
            result = self._process.stdout.readline()
            assert result.endswith("\n"), f"{name} ended the emulator with status {self._process.wait()}"

            for private, shared, before in copies:
                if (after := ctypes.string_at(shared, len(before))) != before:  # an input may be read-only
                    ctypes.memmove(private, after, len(after))
            self._passing = ADDRESS + SIZE
            return ast.literal_eval(result)

    def _object(self, value):
        match value:
            case tuple():
                return struct.pack("iqq", LIST, self._put(b"".join(map(self._object, value))), len(value))
            case str():
                return self._object(value.encode() + b"\0")
            case bytes():
                return struct.pack("iqq", BYTES, self._put(value), len(value))
            case float():
                return struct.pack("idq", REAL, value, 0)
        return struct.pack("iqq", NUMBER, value, 0)

    def _put(self, data):
        """The address of a copy that lasts until the call returns."""
        self._passing -= packing.padded(len(data))
        assert self._lasting < self._passing
        return ctypes.memmove(self._passing, data, len(data))


@contextlib.contextmanager
def emulating(server, processor):
    """The shared memory stays until the next emulator's replaces it, so that a failed test's tensors can be printed."""
    with os.fdopen(os.memfd_create("shared"), "wb") as file, pytest.MonkeyPatch.context() as patch:
        file.truncate(SIZE)
        place, flags = map(ctypes.c_size_t, (ADDRESS, SIZE)), mmap.MAP_SHARED | MAP_FIXED
        assert LIBC.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), 0) != -1
        command = ["qemu-aarch64", "-cpu", processor, server, *map(str, (ADDRESS, SIZE, file.fileno()))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, pass_fds=[file.fileno()], **pipes) as process:
            emulator = Emulator(process)
            for name, value in vars(native).items():
                if callable(value) and name != "with_standard_flags":  # which is for Python's own arithmetic
                    patch.setattr(native, name, functools.partial(emulator.call, name))
            patch.setattr(packing, "limit_weights", native.limit_weights)
            patch.setattr(packing, "map_zeros", emulator.map_zeros)
            patch.setattr("tenure.kernels.memory.map_zeros", emulator.map_zeros)
            try:
                yield
            finally:
                process.kill()
