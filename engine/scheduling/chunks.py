"""How much of a prompt one prefill step computes."""

from collections.abc import Callable
from dataclasses import dataclass

LOGITS_COST = 2  # the cost, in tokens, of computing one row of logits and sampling or scoring it


@dataclass(frozen=True)
class ChunkBudget:
    """Decode waits for each prefill step, so a step is sized by its cost, which grows with position."""

    tokens: Callable[[], int]  # one step's budget, in tokens at position 0
    brief_tokens: int  # the budget of a step that makes nobody wait noticeably
    doubling_position: float  # the position at which a token's attention costs as much as the rest of the model
    sent_bytes: int  # about the most that one step transfers. A cached prefix would otherwise go all at once.

    def cost(self, position: int, *, scored: bool) -> float:
        return 1 + position / self.doubling_position + scored * LOGITS_COST
