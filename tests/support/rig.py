"""The engine's core, stepped by hand on the weightless model."""

import hashlib
import struct
from dataclasses import replace

import xxhash

from tenure.engine.api import Sample
from tenure.engine.audit.records.facts import Rule
from tenure.engine.execution.executor import Executor
from tenure.ops.loading.weightless import WeightlessRunner, weightless_group, weightless_runtime
from tests.support.stepping import Stepper

VOCABULARY = 49_152  # the default model's


def expected_output(prompt, count, groups=None, stored=b"", rank=0):
    """What the weightless model with those cache groups and that adapter says after `prompt`, with no pages at all."""
    parts = [xxhash.xxh3_64_intdigest(stored, seed=first // 16) % 2**20 + 1 for first in range(0, rank, 16)]
    shift = 1 + sum(place * part for place, part in enumerate(parts, 1))
    values = [token + shift for token in prompt]
    for _ in range(count):
        read = [value for group in groups for value in _read_in(group, values)] if groups else values
        values.append(xxhash.xxh3_64_intdigest(struct.pack(f"<{len(read)}i", *read)) % VOCABULARY + shift)
    return [value - shift for value in values[len(prompt) :]]


def expected_vector(prompt, dimensions=8, second_text=None, groups=None):
    """What the weightless embedding model gives for `prompt`."""
    values = [token + 1 for token in prompt]
    read = [value for group in groups for value in _read_in(group, values)] if groups else values
    return _hashed(struct.pack(f"<{len(read)}i", *read), dimensions, second_text)


def _hashed(read, dimensions, second_text):
    hashed = hashlib.shake_128(read + str(second_text).encode()).digest(2 * dimensions)
    return struct.pack(f"<{dimensions}f", *(number / 2**15 for number in struct.unpack(f"<{dimensions}h", hashed)))


def _read_in(group, values):
    if group.rule == "state":
        prime = 2**31 - 1
        return [sum(value * pow(48_271, age, prime) for age, value in enumerate(reversed(values))) % prime]
    return values[-group.window :] if group.rule == "window" else values


def groups_of(rules, page_size=4, window=6):
    """Each rule is "all", "state" or "window". A number stands for a window of that many positions."""
    windows = [rule if isinstance(rule, int) else window * (rule == "window") for rule in rules]
    return [
        weightless_group(Rule.WINDOW if width else Rule(rule), page_size, width, f"group_{index}")
        for index, (rule, width) in enumerate(zip(rules, windows, strict=True))
    ]


def plain_runtime(prefill_pages, decode_pages, page_size, positions, vocabulary, groups=None, adapter_pages=0):
    """The weightless model, with pools of one size for all of its cache groups."""
    groups = groups or groups_of(["all"], page_size)
    pages = {"prefill": [prefill_pages] * len(groups), "decode": [decode_pages] * len(groups)}
    return weightless_runtime(groups, pages, positions, vocabulary, adapter_pages)


class WeightlessPooler(WeightlessRunner):
    """An embedding or reranking model, whose vector is a hash of every slot that was read."""

    def __init__(self, groups, memories, dimensions):
        super().__init__(groups, memories, VOCABULARY)
        self._dimensions = dimensions

    def _samples(self, run, tokens):
        return [Sample(0, vector=_hashed(self._read(run, tokens), self._dimensions, run.sample_for.second_text))]


def as_vector_model(runtime, task, dimensions, *, bidirectional=True):
    memories = runtime.executors["prefill"].memories
    executors = {"prefill": Executor(memories, WeightlessPooler(runtime.groups, memories, dimensions))}
    return replace(
        runtime, executors=executors, adapters=None, task=task, dimensions=dimensions, bidirectional=bidirectional
    )


def encoder_runtime(pages, page_size, positions, task="embed", **options):
    runtime = plain_runtime(pages, 1, page_size, positions, VOCABULARY)
    return as_vector_model(runtime, task, 8 if task == "embed" else 1, **options)


class Rig(Stepper):
    def __init__(self, prefill_pages=8, decode_pages=8, page_size=4, groups=None, adapter_pages=0, **options):
        super().__init__(
            plain_runtime(prefill_pages, decode_pages, page_size, 10**6, VOCABULARY, groups, adapter_pages), **options
        )
