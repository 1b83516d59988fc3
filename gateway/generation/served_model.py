"""Everything that belongs to a model that is being served, and which of those models a tenant may use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from tenure.engine.api import Adapter, Engine, Sampling, Task
from tenure.engine.audit.receipts.bindings import SamplingDefaults
from tenure.engine.audit.records.actions import ModelIdentity
from tenure.engine.audit.records.identity import Identity
from tenure.gateway.chat.conversation import Conversation
from tenure.gateway.chat.prompting import Prepared, Prompter
from tenure.gateway.errors import ApiError, suspended
from tenure.gateway.http.cpu_budget import CpuBudget
from tenure.gateway.tenancy.adapters.store import EVERYONE, Registered
from tenure.gateway.tenancy.controls import Controls, KillSwitch
from tenure.gateway.tenancy.prices import Prices
from tenure.gateway.text.inputs import InputEncoder
from tenure.gateway.text.vocabulary import Vocabulary

_INLINE_CHARACTERS = 1000  # a longer conversation is worth a thread
_KINDS: dict[Task, str] = {"generate": "a chat model", "embed": "an embedding model", "rerank": "a reranking model"}
_ROUTES: dict[Task, str] = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


@dataclass(frozen=True)
class ServedModel:
    name: str
    aliases: tuple[str, ...]
    # The name again if the server has several models, and otherwise None. Metrics and the watchdog go by it.
    label: str | None
    identity: ModelIdentity
    fingerprint: str  # of its weights and kernels
    started: int
    engine: Engine  # its weights, its pools and its context window
    vocabulary: Vocabulary
    end_tokens: frozenset[int]
    sampling_defaults: SamplingDefaults
    task: Task
    encoder: Prompter | InputEncoder  # makes its prompts. Each task has its own kind.
    dimensions: int  # of its vectors
    is_normalized: bool  # its vectors have a length of 1
    switch: KillSwitch
    prices: Prices
    recheck_share: float
    ranks: dict[str, int]  # for each pool, how many devices one of its workers is split over
    # These two are set in the copy that stands for an adapter. All else, from the log to the prices, is the base's.
    adapter: Adapter | None = None
    adapter_name: str | None = None

    @property
    def reply_name(self) -> str:
        """Only the tenant is shown this, because it may be an adapter's name."""
        return self.adapter_name or self.name

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    @property
    def prompter(self) -> Prompter:
        """Its template, its grammars, and how it writes thinking and tool calls."""
        if not isinstance(self.encoder, Prompter):
            raise self.unfit_for("generate")
        return self.encoder

    @property
    def inputs(self) -> InputEncoder:
        if not isinstance(self.encoder, InputEncoder):
            raise self.unfit_for("embed")
        return self.encoder

    def unfit_for(self, task: Task) -> ApiError:
        message = (
            f"{self.reply_name!r} is {_KINDS[self.task]}, which is used with {_ROUTES[self.task]}. This request needs "
            f"{_KINDS[task]}. /v1/models gives the `task` of each model that is served here."
        )
        return ApiError(400, "wrong_task", message, param="model")

    async def prepare(self, budget: CpuBudget, conversation: Conversation, sampling: Sampling) -> Prepared:
        turns = conversation.turns
        characters = len(conversation.opening) + sum(len(turn.text) for turn in turns)
        self.require_chance_to_fit(characters)
        has_extras = conversation.variables or any(turn.calls or turn.thinking or turn.answers for turn in turns)
        may_need_grammar = conversation.tools or conversation.unlisted or conversation.language
        is_plain = not (may_need_grammar or has_extras) and conversation.schema is None
        is_small = is_plain and characters + 20 * len(turns) <= _INLINE_CHARACTERS
        return await budget.run(lambda: self.prompter.prepare(conversation, sampling), inline=is_small)

    def require_chance_to_fit(self, characters: int) -> None:
        """Spares tokenising a text that could not fit even if every token were the longest."""
        if self.task == "generate" and (least := characters // self.vocabulary.longest) > self.engine.window:
            problem = f"it has at least {least} tokens, and this model's maximum context length is {self.engine.window}"
            raise ApiError(400, "context_length_exceeded", f"The prompt is too long: {problem} tokens.")


class ServedModels:
    def __init__(self, models: Sequence[ServedModel], controls: Controls) -> None:
        self._models = models
        self._controls = controls

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def of(self, tenant: str | None) -> Sequence[ServedModel]:
        """Nothing that a tenant is told may depend on any other model."""
        if (allowed := self._controls.allowed_models.get(tenant or "")) is None:
            return self._models
        return [model for model in self._models if allowed.intersection(model.names)]

    def listed_for(self, tenant: str) -> list[ServedModel]:
        """Those of the tenant's models whose names are not taken by adapters of its own."""
        return [model for model in self.of(tenant) if model.name not in self._own_adapters(tenant)]

    def adapters_of(self, tenant: str) -> dict[str, ServedModel]:
        """The base model of each adapter that the tenant can name."""
        models, own = self.of(tenant), self._own_adapters(tenant)
        taken = {name for model in models for name in model.names} | own.keys()
        shared = [each for name, each in self._controls.catalog.of(EVERYONE).items() if name not in taken]
        return {each.name: base for each in (*own.values(), *shared) if (base := _base_of(each, models))}

    async def look_up(self, name: str | None, tenant: str, identity: Identity, task: Task = "generate") -> ServedModel:
        """Like `find`, but it also finds an adapter that was added since the last reload.

        `identity` is the tenant's when the request began. A slow request may outlast its tenant's hold on the name.
        """

        def find() -> ServedModel:
            if self._controls.identity(tenant) != identity:
                raise suspended()
            return self.find(name, tenant, task)

        with suppress(ApiError):
            return find()
        await self._controls.refreshed()
        return find()

    def find(self, name: str | None = None, tenant: str | None = None, task: Task = "generate") -> ServedModel:
        """With no name, it is the first model that has this task, or failing that the first of all.

        A tenant's own adapter keeps its name even if a later server gives that name to a model.
        """
        models = sorted(self.of(tenant), key=lambda model: model.task != task)
        own = self._own_adapters(tenant).get(name) if name and tenant else None
        for model in () if own else models:
            if name is None or name in model.names:
                return model
        registered = own or (self._controls.catalog.of(EVERYONE).get(name) if name and tenant else None)
        if registered and (base := _base_of(registered, models)):
            return replace(base, adapter=registered.adapter, adapter_name=name)
        if own:
            message = f"Your adapter {name!r} cannot be used, because its base model is not served to you here."
        elif models:
            served = ", ".join(repr(model.name) for model in models)
            more = ", and the adapters that /v1/models lists" if tenant and self._has_adapters(tenant) else ""
            message = f"The model {str(name)[:200]!r} is not served here. This server has {served}{more}."
        else:
            message = "This server has no model for you."
        raise ApiError(404, "model_not_found", message, param="model")

    def obstacle(self) -> str | None:
        """Returns why no enabled model could serve a full context window now, or None if one could."""
        obstacles = [model.engine.obstacle() for model in self._models if not model.switch.reason]
        if None in obstacles or not obstacles:
            return None
        return obstacles[0] if len(self._models) == 1 else "no model has its workers and their pools"

    def _has_adapters(self, tenant: str) -> bool:
        models, shared = self.of(tenant), self._controls.catalog.of(EVERYONE)
        return any(_base_of(each, models) for each in chain(self._own_adapters(tenant).values(), shared.values()))

    def _own_adapters(self, tenant: str) -> Mapping[str, Registered]:
        return self._controls.catalog.of(self._controls.identity(tenant).pseudonym)


def _base_of(registered: Registered, models: Sequence[ServedModel]) -> ServedModel | None:
    base = registered.base_among(model.identity for model in models)
    return next((model for model in models if model.identity is base), None)
