"""Works out without a model's weights what would fit, with the same pool sizing and launch gate as a real start."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tenure.engine.api import ROLES, roles_of
from tenure.engine.assembly import wanted_window
from tenure.engine.guards.launch import LaunchGate, LaunchRefused
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.models.architecture import Architecture
from tenure.engine.models.config import Config
from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.vetting import read_config, require_splittable
from tenure.engine.tensor_names import OTHER_MODELS
from tenure.ops import host
from tenure.ops.loading import offload, sizing
from tenure.ops.settings import BadSettings, Settings

_NUMBER_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


def plan_all(models: Sequence[Settings], memory: int | None) -> list[dict[str, Any]]:
    """One server loads its models in turn, and each has what those before it left. `memory` is that of one device."""
    plans, taken = {}, Counter[bool]()  # on the first GPU, and on the CPU
    for done, number in enumerate(sizing.loading_order(models)):
        settings = models[number]
        on_gpu, ranks = memory is not None and settings.device != "cpu", settings.tensor_parallel
        sharers = 1 if memory else ranks  # on this machine, all ranks draw on one memory
        size = (memory or host.free_memory()) // sharers
        one = plan(settings, size, on_gpu=on_gpu, taken=taken[on_gpu] // sharers, models_left=len(models) - done)
        taken[on_gpu] += sharers * (one["per_device"]["weight_bytes"] + one["pool_bytes"])
        plans[number] = one
    return [plans[number] for number in sorted(plans)]


def plan(settings: Settings, memory: int, *, on_gpu: bool, taken: int = 0, models_left: int = 1) -> dict[str, Any]:
    """`memory` is what each rank has free, of which the server's earlier models have `taken` a part."""
    files = ModelFiles.locate(settings.model, settings.revision, only_config=True)
    config = read_config(files)
    settings = sizing.suited(settings, config.architecture)
    model = replace(config.architecture, quantize=settings.quantize)
    device, own_roles = sizing.profile(model, on_gpu=on_gpu), roles_of(model.task)
    window = wanted_window(settings.context_window, model.task, model.positions)
    if model.storage:
        model = replace(model, stored_unquantised=_stored_unquantised(files, config))
    possible = list(_NUMBER_BYTES) if on_gpu else ["bfloat16", "float32"]
    dtype = sizing.choose_dtype(settings.dtype, config, possible)
    number_bytes, devices = _NUMBER_BYTES[dtype], settings.tensor_parallel
    page_bytes = 0 if model.pooling else model.rough_adapter_page_bytes(number_bytes)

    def own_part(ranks: int) -> tuple[int, Architecture]:
        """The bytes of one rank's weights with rope's tables, and the model with only that rank's heads."""
        if ranks not in model.possible_ranks:  # it is refused, and an even split shows what is near
            return -(-model.weight_bytes(number_bytes) // ranks) + model.rope_bytes, model
        return model.rank_weight_bytes(number_bytes, ranks) + model.rope_bytes, model.of_one(ranks)

    def launch(workers: Sequence[tuple[Sequence[str], int]], free: int, device: sizing.DeviceProfile) -> dict[str, Any]:
        """Each process has the pools that are listed for it, and that many devices to itself."""
        tokens, longest, taken, largest, refusal = dict.fromkeys(ROLES, 0), {}, 0, 0, None
        states, adapter_pages = dict.fromkeys(ROLES, 0), dict.fromkeys(ROLES, 0)
        try:
            for roles, ranks in workers:
                require_splittable(settings.model, model, ranks)
                if len(workers) > 1:
                    LaunchGate().check_cluster_pages(model.cache_groups(number_bytes, settings.page_size))
                offload.require_room_for_a_page(tiers, max(group.page_bytes for group in whole_groups))
                weights, part = own_part(ranks)
                if weights > free:
                    raise LaunchRefused(f"The weights need {weights / 1e9:,.1f} GB on each device.")
                groups = part.cache_groups(number_bytes, settings.page_size)
                sized, room = sizing.pools_and_adapters(
                    settings, model.positions, groups, free - weights, device, roles, adapter_page_bytes=page_bytes
                )
                taken += room * page_bytes * len(roles) * on_gpu  # a CPU's take up no memory until they are used
                for role, pages in sized.items():
                    adapter_pages[role] = room
                    tokens[role] = pages * settings.page_size
                    group_pages = sizing.group_pages(settings, groups, role, pages)
                    states[role] = min((n for n, g in zip(group_pages, groups, strict=True) if g.is_state), default=0)
                    longest[role] = min(map(CacheGroup.longest_sequence, groups, group_pages))
                    taken += sizing.pool_bytes(settings, groups, role, pages)
            largest = LaunchGate().choose_window(None, model.positions, longest)
            LaunchGate().choose_window(window, model.positions, longest)
        except (BadSettings, LaunchRefused, ModelError) as error:
            refusal = str(error)
        sizes = {"pool_tokens": tokens, "pool_states": states, "pool_bytes": taken, "adapter_pages": adapter_pages}
        return sizes | {"largest_window": largest, "refusal": refusal}

    own_weights, own = own_part(devices)
    tiers, whole_groups = offload.tier_sizes(settings), model.cache_groups(number_bytes, settings.page_size)
    return {
        "model": settings.model,
        "name": settings.names[0],
        "revision": files.commit,
        "family": config.model_type,
        "task": model.task,
        "parameters": model.weights,
        "model_window": model.positions,
        "dtype": dtype,
        "quantization": model.quantization,
        "weight_bytes": model.weight_bytes(number_bytes) + model.rope_bytes,
        "kv_bytes_per_token": model.token_bytes(number_bytes),
        "cache_groups": [
            {"name": group.name, "rule": group.rule, "window": group.window or None, "slot_bytes": group.slot_bytes}
            for group in whole_groups
        ],
        "adapter_page_bytes": page_bytes,
        "offload": {
            name: {"bytes": size, "tokens": size // max(1, model.token_bytes(number_bytes))}
            for name, size in tiers.items()
        },
        "device": "cuda" if on_gpu else "cpu",
        "devices": devices,
        "possible_ranks": model.possible_ranks,
        "per_device": {
            "memory_bytes": memory,
            "weight_bytes": own_weights,
            "kv_bytes_per_token": own.token_bytes(number_bytes),
        },
        "weights_fit": own_weights <= memory - taken,
        **launch([(own_roles, devices)], memory - taken, device._replace(share=device.share / models_left)),
        "cluster": launch([([role], settings.ranks_of(role)) for role in own_roles], memory, device),
    }


def _stored_unquantised(files: ModelFiles, config: Config) -> int:
    """Each library has patterns of its own for the modules that it leaves out, and the tensors show the result."""
    others = "lm_head.", "model.embed_tokens.", *OTHER_MODELS, *(f"{module}." for module in config.unused_modules)
    floats = {
        config.tensor_name(name): shape
        for name, (dtype, shape) in files.tensor_headers().items()
        if dtype in ("BF16", "F16", "F32") and len(shape) > 1
    }
    return sum(
        math.prod(shape) for name, shape in floats.items() if name.endswith(".weight") and not name.startswith(others)
    )
