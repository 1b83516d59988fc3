"""Chooses where drafts come from, by what the checkpoint has, what fits, and what is measured to be faster."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tenure.engine.execution.drafters import Drafter, DraftModel, NextTokenLayer
from tenure.engine.execution.executor import Executor
from tenure.engine.execution.pooling import PoolingRunner
from tenure.engine.execution.runner import ModelRunner
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.model import Model
from tenure.engine.models.vetting import read_config, require_generating
from tenure.engine.ranks.group import RankGroup
from tenure.engine.scheduling.speculation import MOST_DRAFTS, StepCosts
from tenure.kernels.cpu.extension import IS_BUILT
from tenure.kernels.interface import Pages, Span
from tenure.kernels.shapes import Precision
from tenure.ops.loading.device import Device
from tenure.ops.loading.ranks.devices import Devices
from tenure.ops.settings import BadSettings, Settings

_STEP_SECONDS = 0.0005  # of Python, for planning, guarding and recording a step
_DRAFT_SECONDS = 0.0002  # and for sampling a draft
_TIMINGS, _ENOUGH_SECONDS = 3, 0.25  # a size of step is timed that often, or for that long
_LEAST_COPIED_BYTES = 64 << 20  # a smaller model lies in the caches, so a low-bit copy of it would be no faster
_COPY_CHANCES: dict[Precision, float] = {"int8": 0.95, "int4": 0.72}  # that its token is kept, as SmolLM2 shows in chat
_TIMED_ROWS = 1, 2, 4, 6, 8, 16, 32, 64, 128, 256


class DraftSource(NamedTuple):
    """A model that drafts."""

    kind: Literal["a low-bit copy", "the draft model", "the next-token layer"]
    model: Model

    def cache_groups(self, page_size: int, ranks: int = 1) -> tuple[CacheGroup, ...]:
        """As the first rank has them. The copy has no KV of its own, and a draft model is not split."""
        if self.kind == "a low-bit copy":
            return ()
        shape = self.model.architecture.of_one(1 if self.kind == "the draft model" else ranks)
        groups = shape.cache_groups(self.model.dtype.itemsize, page_size)
        return tuple(dataclasses.replace(group, name=f"draft_{group.name}") for group in groups)


def given_source(
    settings: Settings, files: ModelFiles, devices: Devices, model: Model, max_rows: int
) -> DraftSource | None:
    """These add cache groups, so all of a cluster's workers must agree. Only settings and files decide."""
    if settings.speculate == "off":
        if settings.draft_model:
            raise BadSettings("--draft-model is given, but --speculate is off. Leave one of them out.")
        return None
    if settings.draft_model:
        own = ModelFiles.locate(settings.draft_model)
        return DraftSource("the draft model", _draft_model(devices.first, own, files, model, max_rows))
    try:
        layer = devices.load_next_token_layer(files, model, max_rows)
    except ModelError as error:
        raise ModelError(f"{error} That is in the next-token layer, which --speculate off leaves out.") from error
    return DraftSource("the next-token layer", layer) if layer else None


def _draft_model(device: Device, own: ModelFiles, files: ModelFiles, model: Model, max_rows: int) -> Model:
    """It sees every token, drafted or not. So it is rounded to int8, which halves that cost and changes few drafts."""
    ours, theirs = (some.read_json("tokenizer.json").get("model", {}).get("vocab") for some in (own, files))
    shape, dtype = read_config(own).architecture, model.dtype
    require_generating(own.name, shape, "--draft-model")
    if ours != theirs or shape.vocabulary < min(len(theirs or ()), model.architecture.vocabulary):
        raise ModelError(
            f"--draft-model {own.name} has another vocabulary than {files.name}, so it cannot draft for it."
        )
    return device.load(own, dtype, max_rows, None if shape.storage else "int8", model.architecture.positions)


def measured(
    settings: Settings,
    files: ModelFiles,
    devices: Devices,
    model: Model,
    source: DraftSource | None,
    most_rows: int,
    has_room_for: Callable[[int], bool],
) -> tuple[StepCosts, DraftSource | None]:
    """The cost of steps on this machine. With no other source, a low-bit copy is made if it fits and gains speed."""
    timed = functools.partial(_timed, page_size=settings.page_size, most_rows=most_rows)
    seconds, per_position = timed(model)
    costs = StepCosts([own + _STEP_SECONDS for own in seconds], model_position=per_position)

    def with_drafts(seconds: list[float], per_position: float, chance: float = costs.draft_chance) -> StepCosts:
        draft = [own + _DRAFT_SECONDS for own in seconds]
        return dataclasses.replace(costs, draft=draft, draft_position=per_position, draft_chance=chance)

    if source:
        return with_drafts(*timed(source.model)), source
    dtype = model.dtype
    read, copies = model.architecture.step_bytes(dtype.itemsize), []
    for precision, chance in _COPY_CHANCES.items():
        shape = dataclasses.replace(model.architecture, quantize=precision)
        gain = _gain(with_drafts([own * shape.step_bytes(dtype.itemsize) / read for own in seconds], 0, chance))
        weight_bytes = shape.rank_weight_bytes(dtype.itemsize, devices.count)
        if gain and IS_BUILT and read >= _LEAST_COPIED_BYTES and has_room_for(weight_bytes):
            copies.append((gain, precision))
    if copies:
        _, precision = max(copies)
        copy = devices.load(files, dtype, most_rows, precision)
        if _gain(drafting := with_drafts(*timed(copy), _COPY_CHANCES[precision])):
            return drafting, DraftSource("a low-bit copy", copy)
    return costs, None


def _gain(costs: StepCosts) -> float:
    """For a lone stream, or 0 if it would not draft."""
    gain, drafts = costs.best(itertools.repeat(costs.draft_chance, MOST_DRAFTS), 1, 0, by_model=True)
    return gain if drafts else 0


def _timed(model: Model, page_size: int, most_rows: int) -> tuple[list[float], float]:
    """The seconds of a step by its number of rows, and what each position that it reads adds."""
    shape, most_rows = model.architecture, min(most_rows, model.architecture.positions)
    scratch = model.scratch(most_rows, page_size)
    sizes, seconds = [rows for rows in _TIMED_ROWS if rows < most_rows] + [most_rows], []
    for rows in sizes:
        tokens = [(7 * n) % shape.vocabulary for n in range(rows)]  # they choose different experts
        times: list[float] = []
        while len(times) < _TIMINGS + (rows == 1) and (rows == 1 or sum(times) < _ENOUGH_SECONDS):
            times.append(time_step(model, scratch, tokens, outputs=rows))
        seconds.append(min(times))
    least = np.minimum.accumulate(seconds[::-1])[::-1]  # more rows are never faster, so that would be noise
    per_position = least[0] * shape.token_bytes(model.dtype.itemsize) / shape.step_bytes(model.dtype.itemsize)
    return np.interp(range(most_rows + 1), sizes, least).tolist(), float(per_position)


def time_step(model: Model, scratch: Sequence[Pages], tokens: Sequence[int], *, outputs: int) -> float:
    start = time.perf_counter()
    span = Span(tokens, 0, [range(pool.pages) for pool in scratch], outputs)
    model.program.run([span], [pool.kv for pool in scratch])
    scratch[0].finish()
    return time.perf_counter() - start


def executor(
    model: Model,
    source: DraftSource | None,
    pages: Sequence[int],
    page_size: int,
    vocabulary: int,
    rank_group: RankGroup | None,
    adapter_pages: int = 0,
) -> Executor:
    """Makes a worker's pools, with that many pages for each cache group, and what runs steps on them."""
    owners = [model, source.model] if source and source.cache_groups(page_size) else [model]
    shapes = [
        (owner.kernels, group.slots, layout)
        for owner in owners
        for group, layout in zip(_groups(owner, page_size), owner.layouts, strict=True)
    ]
    memories = [kernels.memory(n, slots, layout) for (kernels, slots, layout), n in zip(shapes, pages, strict=True)]
    pools = [memory.kv for memory in memories]
    drafter: Drafter | None = None
    if source:
        own_pools = pools[-len(source.model.layouts) :]
        parts = source.model.program, model.kernels, own_pools, vocabulary, _has_states(source.model)
        if source.kind == "the next-token layer":
            states = model.program.memory_of(model.hidden), source.model.program.memory_of(source.model.hidden)
            drafter = NextTokenLayer(*parts, model_hidden=states[0], hidden=states[1])
        else:
            drafter = (DraftModel if source.kind == "the draft model" else Drafter)(*parts)
    adapters = None
    if model.adapters and adapter_pages:
        adapters = model.kernels.memory(adapter_pages, 1, model.adapters.page._replace(is_lazy=True))
    runner = (PoolingRunner if model.architecture.pooling else ModelRunner)(
        model.program,
        model.kernels,
        pools[: len(model.layouts)],
        vocabulary,
        drafter,
        has_states=_has_states(model),
        adapters=adapters.kv if adapters else None,
    )
    return Executor(memories, runner, rank_group, adapter_memory=adapters)


def _groups(model: Model, page_size: int) -> tuple[CacheGroup, ...]:
    return model.architecture.cache_groups(model.dtype.itemsize, page_size)


def _has_states(model: Model) -> bool:
    return any(group.is_state for group in _groups(model, page_size=1))
