"""What one answer may hold, and how it is written."""

from dataclasses import dataclass, field

from tenure.gateway.chat.conversation import Schema
from tenure.gateway.chat.formats.description import ChatFormat

# The start of a JSON call, up to its name. Both Python and llguidance read this pattern.
NAMING = r'\{[ \n]*(?:"type": ?"function",[ \n]*)?"name": ?'


@dataclass(frozen=True)
class Style:
    form: ChatFormat
    tools: dict[str, Schema] = field(default_factory=dict)
    reasons: bool = False  # the output may begin with thinking
    thinking: bool = False  # the prompt has already opened it
    one_call: bool = False
    constrained: bool = False  # the answer is then one call or one value, so a tag inside it is only text
    enforced: frozenset[str] = frozenset()  # the tools whose calls a grammar holds to their narrowed schemas
    tag_tokens: frozenset[int] = frozenset()  # control tokens that must be spelled out, since they divide the parts
