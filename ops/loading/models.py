"""Loads a model, tests its kernels, and gives it pools. Importing this imports torch."""

import dataclasses
import functools
from collections.abc import Sequence

import torch

from tenure.engine.api import ROLES, roles_of
from tenure.engine.assembly import AdapterFormat, ModelRuntime
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.models.config import Config
from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.model import Model
from tenure.engine.models.parts.feed_forward import Mixture
from tenure.engine.models.vetting import read_config, require_splittable
from tenure.engine.ranks.group import GroupFailed
from tenure.gateway.chat.formats import turn_ends
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.kernels.bounds import Unsupported
from tenure.kernels.choice import choose_kernels
from tenure.kernels.trial import rehearse
from tenure.ops import host
from tenure.ops.loading import drafting, sizing
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.device import Device
from tenure.ops.loading.ranks.devices import Devices, GroupDevices
from tenure.ops.loading.sampling_defaults import read_sampling_defaults
from tenure.ops.settings import BadSettings, Settings

_BRIEF_SECONDS = 0.045  # a newcomer's first token waits for the step that is running, and a stream for every step
_LEAST_ROWS = 32


def load(
    settings: Settings, pools: Sequence[str] = ROLES, gpu_share: float = 1, models_left: int = 1
) -> Loaded[ModelRuntime]:
    """Pools of no given size take their part of the memory that is free for this model and those still to load."""
    files = ModelFiles.locate(settings.model, settings.revision)
    config = read_config(files)
    settings = sizing.suited(settings, config.architecture)
    if not (pools := [pool for pool in pools if pool in roles_of(config.architecture.task)]):
        raise BadSettings(f"{settings.model} generates no tokens, so it needs no decode worker.")
    ranks, *others = {settings.ranks_of(pool) for pool in pools}
    if others:
        raise BadSettings(
            "In one server, prefill and decode share their ranks. For different numbers, add --ray local."
        )
    require_splittable(files.name, config.architecture, ranks)
    vocabulary = Vocabulary(files)
    template = ChatTemplate(files, vocabulary)
    sampling_defaults = read_sampling_defaults(settings, files)
    try:
        devices = _devices(settings, ranks)
        on_gpu = devices.first.kernels.device.type == "cuda"
        device = sizing.profile(config.architecture, on_gpu=on_gpu)
        chunk = settings.chunk_tokens or device.chunk_tokens
        max_rows = max(chunk, settings.max_batch, config.architecture.positions * config.architecture.is_encoder)
        model = _tested_model(settings, files, config, devices, max_rows)
        source, costs = drafting.given_source(settings, files, devices, model, max_rows), None
        shape, kernels = model.architecture, model.kernels
        # The first rank has the most of each token, if there is a draft model.
        own_groups = _cache_groups(model, source, settings.page_size, ranks)
        own_part = device._replace(share=device.share / models_left)

        def pool_pages(taken: int) -> dict[str, int]:
            free = devices.free_memory(gpu_share) - taken
            return sizing.pool_pages(settings, shape.positions, own_groups, free, own_part, pools)

        if settings.speculate == "auto" and "decode" in pools:
            has_room = functools.partial(sizing.leaves_enough, pool_pages, -(-shape.positions // settings.page_size))
            most_rows = min(2 * device.free_rows, max_rows)
            costs, source = drafting.measured(settings, files, devices, model, source, most_rows, has_room)
    except Unsupported as error:
        raise BadSettings(str(error)) from error
    except GroupFailed as error:
        raise ModelError(f"{settings.model} cannot be loaded, because {error}") from error
    except torch.OutOfMemoryError as error:
        advice = "Lower --chunk-tokens and --max-batch, or free the GPU of other programs."
        raise ModelError(f"The GPU ran out of memory in a trial step of {settings.model}. {advice}") from error

    brief = _brief_chunk(model, settings.page_size, min(device.timed_tokens, chunk, shape.positions))
    tokens = min(len(vocabulary), shape.vocabulary)
    adapters = None
    if layout := model.adapters:
        adapters = AdapterFormat(layout.page.token_bytes, lambda stored, adapter: layout.pack(stored, adapter.digest))
    sizes, adapter_pages = sizing.pools_and_adapters(
        settings,
        shape.positions,
        own_groups,
        devices.free_memory(gpu_share),
        own_part,
        pools,
        adapter_page_bytes=adapters.page_bytes if adapters else 0,
    )
    executors = {
        pool: drafting.executor(
            model,
            source,
            sizing.group_pages(settings, own_groups, pool, pages),
            settings.page_size,
            tokens,
            devices.group,
            adapter_pages,
        )
        for pool, pages in sizes.items()
    }

    runtime = ModelRuntime(
        model.fingerprint.digest,
        shape.positions,
        tokens,
        files.end_tokens() | turn_ends(template.source, vocabulary.added_tokens),
        _cache_groups(model, source, settings.page_size),
        executors,
        doubling_position=shape.doubling_position,
        chunk_tokens=chunk,
        brief_chunk=brief,
        free_rows=device.free_rows,
        step_costs=costs,
        draft=source.model.fingerprint.digest if source and source.cache_groups(settings.page_size) else "",
        weights=model.fingerprint.weights,
        plans_ahead=on_gpu,
        task=shape.task,
        bidirectional=shape.is_encoder,
        dimensions=shape.pooling.dimensions(shape.width) if shape.pooling else 0,
        is_normalized=bool(shape.pooling and shape.pooling.normalised),
        adapters=adapters,
    )
    drafts = "each request's own tokens" + (f", and {source.kind}" if source else "") if costs else None
    return Loaded(
        runtime,
        vocabulary,
        template,
        model.fingerprint.dtype,
        kernels.name,
        kernels.build,
        files.commit,
        shape.quantization,
        drafts,
        sampling_defaults,
        model.fingerprint,
        instruction_set=kernels.instruction_set,
        torch=str(torch.__version__),
        adaptable=layout.layers if layout else None,
    )


def load_all(settings: Settings) -> list[Loaded[ModelRuntime]]:
    models = list(settings.each_model().values())
    if sum(own.ranks_of("decode") > 1 for own in models) > 1:  # a process can lead only one NCCL group
        raise BadSettings(
            "In one server, only one model can be split over ranks. "
            "Set tensor_parallel in that model's own table, or add --ray local."
        )
    order = sizing.loading_order(models)
    loaded = {number: load(models[number], models_left=len(models) - done) for done, number in enumerate(order)}
    return [loaded[number] for number in sorted(loaded)]


def _cache_groups(
    model: Model, source: drafting.DraftSource | None, page_size: int, ranks: int = 1
) -> tuple[CacheGroup, ...]:
    own = model.architecture.of_one(ranks).cache_groups(model.dtype.itemsize, page_size)
    return own + (source.cache_groups(page_size, ranks) if source else ())


def _devices(settings: Settings, ranks: int) -> Devices:
    threads = settings.threads or max(1, host.usable_cores() // ranks)
    kernels = choose_kernels(settings.device, settings.kernels, threads, settings.instruction_set)
    first = Device(kernels, settings.page_size)
    return first if ranks == 1 else GroupDevices(settings, first, ranks, threads)


def _tested_model(settings: Settings, files: ModelFiles, config: Config, devices: Devices, max_rows: int) -> Model:
    kernels = devices.first.kernels
    possible = [str(dtype).removeprefix("torch.") for dtype in kernels.dtypes]
    dtype: torch.dtype = getattr(torch, sizing.choose_dtype(settings.dtype, config, possible))
    shape = dataclasses.replace(config.architecture, quantize=settings.quantize)
    needed, free = shape.rank_weight_bytes(dtype.itemsize, devices.count), devices.free_memory()
    if needed > free:
        halve = "--dtype bfloat16 halves that. " if dtype == torch.float32 and not shape.quantization else ""
        remedy = "Use" if shape.quantization == "int4" else "Try --quantize, or use"
        each = f" for each of {devices.count} ranks" * (devices.count > 1)
        raise ModelError(
            f"The weights of {settings.model} need {needed / 1e9:.1f} GB in {shape.quantization or dtype}{each}, and "
            f"only {free / 1e9:.1f} GB is free on the {kernels.device.type} device. "
            f"{halve}{remedy} a smaller model or a larger machine."
        )
    model = devices.load(files, dtype, max_rows, settings.quantize)
    if kernels.device.type == "cuda":
        most_rows = min(max_rows, shape.positions)
        adapter_page = model.adapters.page if model.adapters else None
        rehearse(model.kernels, model.program, model.layouts, settings.page_size, most_rows, adapter_page)
    return model


def _brief_chunk(model: Model, page_size: int, tokens: int) -> int:
    """By timing a step. No choice of chunk changes any output (G8)."""
    scratch = model.scratch(tokens, page_size)
    times = [drafting.time_step(model, scratch, [0] * tokens, outputs=0) for _ in range(4)]
    # However slow the machine, a step must be worth reading the weights for. Each expert sees only a part of its rows.
    routings = [mixture.routing for mixture in model.architecture.each(Mixture)]
    least = _LEAST_ROWS * max((routing.experts // routing.chosen for routing in routings), default=1)
    return max(least, int(tokens * _BRIEF_SECONDS / min(times)))
