"""Takes each loaded model through the launch gate, and gives it a transport and a place in the gateway."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from tenure.engine.api import AdapterSource, roles_of
from tenure.engine.assembly import Guards, ModelRuntime
from tenure.engine.audit.records.actions import ChainOpened, ModelSetup
from tenure.engine.audit.switch import identities
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.writing import LogWriter
from tenure.engine.cluster.gateway_side import NetworkTransport
from tenure.engine.execution.turns import Turns
from tenure.engine.guards.launch import LaunchRefused
from tenure.engine.in_process import InProcessTransport
from tenure.engine.offload.tier import Tier
from tenure.gateway.chat.grammar import Grammars
from tenure.gateway.chat.prompting import Prompter
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.tenancy.controls import KillSwitch
from tenure.gateway.tenancy.prices import Prices
from tenure.gateway.text.inputs import InputEncoder
from tenure.ops.loading.boot import Loaded, engine_limits, model_setup
from tenure.ops.loading.remote import Remote
from tenure.ops.settings import Settings

Transport = InProcessTransport | NetworkTransport  # runs a dispatcher and its channels to workers


@dataclass(frozen=True)
class Launch:
    """A model that has passed the launch gate."""

    label: str | None
    settings: Settings
    loaded: Loaded[ModelRuntime | Remote]
    window: int

    @property
    def setup(self) -> ModelSetup:
        setup = replace(model_setup(self.settings, self.loaded), window=self.window)
        if isinstance(runtime := self.loaded.runtime, Remote):
            return replace(setup, cluster=runtime.trust.cluster, traits=runtime.traits, adaptable=runtime.adaptable)
        return setup

    def transport(
        self, guards: Guards, writer: LogWriter, turns: Turns, adapters: AdapterSource, tiers: Sequence[Tier]
    ) -> Transport:
        if isinstance(runtime := self.loaded.runtime, ModelRuntime):
            limits = engine_limits(self.settings, runtime)
            return InProcessTransport(runtime, self.window, limits, guards, writer, turns, self.label, adapters, tiers)
        return runtime.transport(self.window, guards, self.settings.max_requests, writer)

    def served(self, transport: Transport, launches: Sequence["Launch"]) -> ServedModel:
        settings, loaded, runtime = self.settings, self.loaded, self.loaded.runtime
        every_model = identities({launch.settings.names[0]: launch.setup for launch in launches})
        [identity] = [model for model in every_model if model.name == settings.names[0]]
        return ServedModel(
            name=settings.names[0],
            aliases=settings.names[1:],
            label=self.label,
            identity=identity,
            fingerprint=runtime.fingerprint,
            started=now_ms(),
            engine=transport.dispatcher,
            vocabulary=loaded.vocabulary,
            end_tokens=runtime.end_tokens,
            sampling_defaults=loaded.sampling_defaults,
            task=runtime.task,
            encoder=self._encoder(),
            dimensions=runtime.dimensions,
            is_normalized=runtime.is_normalized,
            switch=KillSwitch(identity),
            prices=Prices.of(settings.model_dump()),
            recheck_share=settings.recheck_share,
            ranks={pool: settings.ranks_of(pool) for pool in roles_of(runtime.task)},
        )

    def _encoder(self) -> Prompter | InputEncoder:
        loaded, runtime = self.loaded, self.loaded.runtime
        if runtime.task != "generate":
            return InputEncoder(loaded.vocabulary)
        return Prompter(loaded.template, loaded.vocabulary, Grammars(loaded.vocabulary, runtime.end_tokens))


def pass_launch_gate(
    settings: Settings, loaded: Sequence[Loaded[ModelRuntime | Remote]], guards: Guards
) -> list[Launch]:
    launches = []
    for (label, own), model in zip(settings.each_model().items(), loaded, strict=True):
        try:
            launches.append(Launch(label, own, model, model.runtime.window(own.context_window, guards)))
        except LaunchRefused as error:
            raise LaunchRefused(f"The model {label} is refused. {error}" if label else str(error)) from error
    return launches


def opening(launches: Sequence[Launch], *, instance: str, digests: str) -> ChainOpened:
    several = {str(launch.label): launch.setup for launch in launches} if len(launches) > 1 else {}
    return ChainOpened(**asdict(launches[0].setup), instance=instance, digests=digests, models=several)
