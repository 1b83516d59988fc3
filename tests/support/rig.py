"""The engine's core, stepped by hand on the weightless model."""

import struct

import xxhash

from tenure.ops.loading.weightless import weightless_runtime
from tests.support.stepping import Stepper

VOCABULARY = 49_152  # the default model's


def expected_output(prompt, count):
    """What the weightless model says after `prompt`, worked out with no pages at all."""
    tokens = list(prompt)
    for _ in range(count):
        slots = struct.pack(f"<{len(tokens)}i", *(token + 1 for token in tokens))
        tokens.append(xxhash.xxh3_64_intdigest(slots) % VOCABULARY)
    return tokens[len(prompt) :]


class Rig(Stepper):
    def __init__(self, prefill_pages=8, decode_pages=8, page_size=4, **options):
        super().__init__(weightless_runtime(prefill_pages, decode_pages, page_size, 10**6, VOCABULARY), **options)
