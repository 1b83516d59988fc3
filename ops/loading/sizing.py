"""Decides the precision, how many pages each pool gets, and what size of step suits a device."""

import bisect
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tenure.engine.api import ROLES
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.models.architecture import Architecture
from tenure.engine.models.config import Config
from tenure.engine.models.files import ModelFiles
from tenure.engine.models.vetting import read_config
from tenure.kernels.shapes import FOUR_BITS
from tenure.ops.settings import BadSettings, Settings, flag

log = logging.getLogger(__name__)

ADAPTER_PAGES = 32  # of each worker, unless memory is short or a setting says otherwise
_LONG_REQUEST_TOKENS = 8192
_TOKENS_FOR_A_STATE = 1024  # of a pool of KV: about one chat
_VECTOR_WINDOWS = 2
_LEAST_STATES = 4
_STATES_BEYOND_MOST_BYTES = 16  # or a large model's states would leave a CPU's pools no room for KV


class DeviceProfile(NamedTuple):
    most_bytes: float  # for the pools together
    share: float  # of free memory. The rest is for frames in flight, and everyone else.
    reserve_bytes: int  # what the pools must leave in any case
    windows: dict[str, int]  # pools are committed at start-up, so they stop at what the device can keep busy
    prefill_share: float
    chunk_tokens: int
    timed_tokens: int  # enough for a step to be bound by arithmetic
    free_rows: int


CPU = DeviceProfile(2e9, 0.6, 0, {"prefill": 2, "decode": 4}, 1 / 2, chunk_tokens=256, timed_tokens=48, free_rows=16)
GPU = DeviceProfile(
    math.inf, 0.95, 2 << 30, {"prefill": 64, "decode": 128}, 1 / 3, 2048, timed_tokens=1024, free_rows=128
)


def profile(model: Architecture, *, on_gpu: bool) -> DeviceProfile:
    """A model that gives vectors keeps a prompt only while it computes it, so it needs room for few.

    An encoder is small, and its prompts cannot be cut, so it takes more tokens to fill one of its steps.
    """
    device = GPU if on_gpu else CPU
    if model.is_encoder:
        device = device._replace(chunk_tokens=4 * device.chunk_tokens, timed_tokens=4 * device.timed_tokens)
    return device._replace(windows={"prefill": _VECTOR_WINDOWS}) if model.pooling else device


def suited(settings: Settings, model: Architecture) -> Settings:
    """A model that gives vectors often shares its settings with one that generates, for which they were meant.

    It drafts nothing. An encoder keeps eight bits, because four would spoil its vectors and save little.
    """
    if not model.pooling:
        return settings
    quantize = "int8" if settings.quantize and model.is_encoder else settings.quantize
    return settings.model_copy(update={"speculate": "off", "draft_model": None, "quantize": quantize})


def loading_order(models: Sequence[Settings]) -> list[int]:
    """Those that give vectors come first. They take less than their share of memory, and the others get the rest."""

    def generates(number: int) -> bool:
        files = ModelFiles.locate(models[number].model, models[number].revision, only_config=True)
        return read_config(files).architecture.task == "generate"

    return sorted(range(len(models)), key=generates) if len(models) > 1 else [0]


def choose_dtype(wanted: str, config: Config, possible: Sequence[str]) -> str:
    """Float16 widens to float32 without loss, and would lose bits as bfloat16. Beside weights of four bits that loss is
    nothing, and in float32 they would be multiplied slowly.
    """
    stored, storage = config.dtype, config.architecture.storage
    if storage and storage.integer_products and storage.encoding in FOUR_BITS:
        stored = "float16" if stored == "float16" and stored in possible else "bfloat16"
    name = wanted if wanted != "auto" else stored if stored == "bfloat16" or stored == "float16" else "float32"
    if name not in possible and wanted != "auto":
        log.warning("These kernels do not compute in %s, so they use float32, which holds it exactly.", name)
    return name if name in possible else "float32"


def group_pages(settings: Settings, groups: Sequence[CacheGroup], pool: str, pages: int) -> list[int]:
    """Each group's pages in a worker whose first group has `pages`. No window gets more than a full batch can use."""
    first, *others = groups
    sizes = {first: pages} | {g: min(pages, settings.max_batch * g.most_pages) for g in others if not g.is_state}
    kv_bytes = sum(count * group.page_bytes for group, count in sizes.items())
    return [_states(settings, groups, pool, pages, kv_bytes) if g.is_state else sizes[g] for g in groups]


def _states(settings: Settings, groups: Sequence[CacheGroup], pool: str, pages: int, kv_bytes: int) -> int:
    """One for each chat that the KV can hold, or more while they take less memory than it does.

    Decode needs one for each running sequence. Prefill keeps snapshots, of which a page can have only one.
    """
    if given := getattr(settings, f"{pool}_pool_states"):
        return int(given)
    wanted = max(pages * settings.page_size // _TOKENS_FOR_A_STATE, kv_bytes // _state_bytes(groups))
    states = max(_LEAST_STATES, min(wanted, pages))
    return min(states, settings.max_batch) if pool == "decode" else states


def _state_bytes(groups: Sequence[CacheGroup]) -> int:
    return sum(group.page_bytes for group in groups if group.is_state)


def pool_bytes(settings: Settings, groups: Sequence[CacheGroup], pool: str, pages: int) -> int:
    sizes = group_pages(settings, groups, pool, pages)
    return sum(count * group.page_bytes for count, group in zip(sizes, groups, strict=True))


def pool_pages(
    settings: Settings,
    positions: int,
    groups: Sequence[CacheGroup],
    free_bytes: int,
    device: DeviceProfile = CPU,
    pools: Sequence[str] = ROLES,
) -> dict[str, int]:
    """The pages of each worker's first cache group. A size that is given is rounded down to whole pages."""
    free_bytes = max(0, free_bytes - device.reserve_bytes)
    size, bytes_of = settings.page_size, functools.partial(pool_bytes, settings, groups)
    given = {pool: getattr(settings, f"{pool}_pool_tokens") for pool in pools}
    pages = {pool: tokens // size for pool, tokens in given.items() if tokens is not None}
    for pool in pages:
        if not pages[pool]:
            raise BadSettings(f"{flag(f'{pool}_pool_tokens')} is {given[pool]}, less than one page of {size} tokens.")
    taken, state_bytes = sum(bytes_of(pool, count) for pool, count in pages.items()), _state_bytes(groups)
    token_bytes = sum(group.slot_bytes for group in groups if not group.is_state)
    of_states = f" A state takes {state_bytes / 1e6:.1f} MB: see --prefill-pool-states and --decode-pool-states."
    of_states *= bool(state_bytes)
    if taken > free_bytes:
        raise BadSettings(
            f"The pools that were asked for need {taken / 1e6:.0f} MB, at {token_bytes} bytes a token, "
            f"and only {free_bytes / 1e6:.0f} MB is free. Make them smaller.{of_states}"
        )

    unsized = [pool for pool in given if pool not in pages]
    most_bytes = device.most_bytes + _STATES_BEYOND_MOST_BYTES * state_bytes
    room = int(min(most_bytes - taken, device.share * (free_bytes - taken)))
    window = -(-max(positions, _LONG_REQUEST_TOKENS) // size)
    for pool in unsized:
        # Prefill comes first. It takes more than its share only for the window's sake, and never more than half.
        half, share = room // 2, max(int(room * device.prefill_share), bytes_of(pool, window))
        part = room if pool == unsized[-1] else min(half, share)
        possible = range(1, device.windows[pool] * window + 1)
        pages[pool] = bisect.bisect_right(possible, part, key=functools.partial(bytes_of, pool))
        room -= bytes_of(pool, pages[pool])
        if pages[pool] < 1:
            raise BadSettings(
                f"There is no room left to size the {pool} pool by itself, with {free_bytes / 1e6:.0f} MB free "
                f"and {taken / 1e6:.0f} MB given to the other. Set {flag(f'{pool}_pool_tokens')}, or free some memory."
                + of_states
            )
    return pages


def pools_and_adapters(
    settings: Settings,
    positions: int,
    groups: Sequence[CacheGroup],
    free_bytes: int,
    device: DeviceProfile,
    pools: Sequence[str],
    *,
    adapter_page_bytes: int,
) -> tuple[dict[str, int], int]:
    """As `pool_pages`, and each worker's pages for adapters.

    By default those take half of the memory that the pools leave, or else what the pools can do without.
    """

    def pools_after(taken: int) -> dict[str, int]:
        return pool_pages(settings, positions, groups, free_bytes - taken, device, pools)

    alone, each_bytes = pools_after(0), adapter_page_bytes * len(pools)
    if not each_bytes:
        return alone, 0
    kv_bytes = sum(pool_bytes(settings, groups, pool, pages) for pool, pages in alone.items())
    spare = min(device.share, 1 / 2) * (free_bytes - device.reserve_bytes - kv_bytes)
    for count in range(ADAPTER_PAGES, 0, -1) if settings.adapter_pages is None else [settings.adapter_pages]:
        taken = count * each_bytes
        if taken <= spare:
            return alone, count
        if settings.adapter_pages or leaves_enough(pools_after, -(-positions // settings.page_size), taken):
            try:
                return pools_after(taken), count
            except BadSettings as error:
                raise BadSettings(f"--adapter-pages {count} needs {taken / 1e6:.0f} MB, which is too much.") from error
    return alone, 0


def leaves_enough(pools_after: Callable[[int], dict[str, int]], window_pages: int, taken_bytes: int) -> bool:
    """Whether that much memory can go elsewhere. It may cost no pool a tenth of its pages, or any of the window."""
    before = pools_after(0)
    try:
        after = pools_after(taken_bytes)
    except BadSettings:
        return False
    return all(after[pool] >= max(0.9 * pages, min(pages, window_pages)) for pool, pages in before.items())
