"""What a server or a worker starts from, and what it says of itself in the log."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from tenure.engine.adapters.layers import AdaptableLayers
from tenure.engine.assembly import Limits, ModelRuntime
from tenure.engine.audit.receipts.bindings import SamplingDefaults
from tenure.engine.audit.records.actions import ComputedWith, ModelSetup
from tenure.engine.models.fingerprint import Fingerprint
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.ops import host
from tenure.ops.loading.build import build_id
from tenure.ops.loading.remote import Remote
from tenure.ops.settings import Settings

B = TypeVar("B", bound=ModelRuntime | Remote, covariant=True)

_WEIGHTLESS = Fingerprint(weights="none", settings="none", dtype="none", quantize=None, arithmetic="none")


@dataclass(frozen=True)
class Loaded(Generic[B]):
    runtime: B
    vocabulary: Vocabulary
    template: ChatTemplate
    dtype: str
    kernels: str
    kernel_build: str
    commit: str | None = None  # of a model from the hub
    quantization: str | None = None
    drafts: str | None = None  # where they come from, in words
    sampling_defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    fingerprint: Fingerprint = _WEIGHTLESS  # the parts of the runtime's
    instruction_set: str | None = None
    torch: str | None = None  # its version. A gateway does not use it
    adaptable: AdaptableLayers | None = None  # None if the model takes no adapters


def engine_limits(settings: Settings, runtime: ModelRuntime, **more: int) -> Limits:
    sizes = settings.max_requests, settings.max_batch, settings.chunk_tokens or runtime.chunk_tokens
    return Limits(*sizes, settings.prefix_cache_seconds, settings.min_batch or runtime.free_rows, **more)


def computed_with(settings: Settings, loaded: Loaded[ModelRuntime | Remote]) -> ComputedWith:
    return ComputedWith(
        repository=settings.model if loaded.commit else None,
        commit=loaded.commit,
        **loaded.fingerprint._asdict(),
        quantization=loaded.quantization,
        tokenizer=loaded.vocabulary.digest,
        template=loaded.template.digest,
        end_tokens=tuple(sorted(loaded.runtime.end_tokens)),
    )


def model_setup(settings: Settings, loaded: Loaded[ModelRuntime | Remote]) -> ModelSetup:
    shown = settings.model_dump(mode="json", exclude={"database_url", "models", "witness"})  # a URL may hold a password
    place = host.identity()
    return ModelSetup(
        build=build_id(),
        kernels=loaded.kernel_build,
        instruction_set=loaded.instruction_set,
        processor=host.processor(),
        torch=loaded.torch,
        dtype=loaded.dtype,
        revision=loaded.commit,
        quantization=loaded.quantization,
        weights=loaded.runtime.weights,
        machine=place["machine"],
        kernel=place["kernel"],
        settings=shown,
        computed_with=computed_with(settings, loaded),
        task=loaded.runtime.task,
        adaptable=msgspec.to_builtins(loaded.adaptable),
    )
