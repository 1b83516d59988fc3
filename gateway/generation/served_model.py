"""Everything that belongs to one model that is being served."""

from dataclasses import dataclass

from tenure.engine.api import Engine, Sampling
from tenure.engine.audit.receipts.bindings import SamplingDefaults
from tenure.gateway.chat.conversation import Conversation
from tenure.gateway.chat.prompting import Prepared, Prompter
from tenure.gateway.errors import ApiError
from tenure.gateway.http.cpu_budget import CpuBudget
from tenure.gateway.tenancy.controls import KillSwitch
from tenure.gateway.tenancy.prices import Prices
from tenure.gateway.text.vocabulary import Vocabulary

_INLINE_CHARACTERS = 1000  # a longer conversation is worth a thread


@dataclass(frozen=True)
class ServedModel:
    name: str
    aliases: tuple[str, ...]
    # The name again if the server has several models, and otherwise None. Metrics and the watchdog go by it.
    label: str | None
    fingerprint: str  # of its weights and kernels
    started: int
    engine: Engine  # its weights, its pools and its context window
    vocabulary: Vocabulary
    end_tokens: frozenset[int]
    sampling_defaults: SamplingDefaults
    prompter: Prompter  # its template, its grammars, and how it writes thinking and tool calls
    switch: KillSwitch
    prices: Prices
    recheck_share: float
    ranks: dict[str, int]  # for each pool, how many devices one of its workers is split over

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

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
        if (least := characters // self.vocabulary.longest) > self.engine.window:
            problem = f"it has at least {least} tokens, and this model's maximum context length is {self.engine.window}"
            raise ApiError(400, "context_length_exceeded", f"The prompt is too long: {problem} tokens.")
