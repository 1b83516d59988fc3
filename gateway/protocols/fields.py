"""Request fields that the APIs share. The validators accept the different forms in which clients send them."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from msgspec.structs import asdict
from pydantic import AliasChoices, BeforeValidator, Field, SkipValidation, TypeAdapter, field_validator, model_validator

from tenure.engine.api import Sampling
from tenure.engine.audit.receipts.bindings import SamplingDefaults
from tenure.gateway.chat.conversation import Conversation, Language, Schema, Turn
from tenure.gateway.chat.languages import GrammarText
from tenure.gateway.errors import ApiError
from tenure.gateway.http.body import Body
from tenure.gateway.protocols.refused import EVERYWHERE, Refusal, refusing

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000

_RANDOM_SEEDS = -1, 2**32 - 1  # llama.cpp and Ollama take these to mean that there is no seed
# Claude Code's system prompt begins with this line. It changes with each request, and would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.{0,500}$\n*", re.MULTILINE)
_OUTPUT_KINDS = "json", "json_object", "regex", "choice", "grammar"
_THINKING_SWITCHES = "enable_thinking", "thinking"
_SWITCHES = TypeAdapter(dict[str, bool])

Name = Annotated[str, Field(min_length=1, max_length=200)]
User = Annotated[str, BeforeValidator(lambda user: str(user) if type(user) is int else user)]
# llama.cpp and Ollama write -1 or -2 for no limit.
Limit = Annotated[int, Field(ge=-2), BeforeValidator(lambda limit: -1 if limit == "inf" else limit)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
]


def _listed(prompt: Any) -> list[str | list[int]]:
    def is_one(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(token) is int for token in item))

    if is_one(prompt):
        return [prompt]
    if not (isinstance(prompt, list) and all(map(is_one, prompt))):
        raise ValueError("Input should be a string, a list of token ids, or a list of either")
    return prompt


Prompts = Annotated[
    SkipValidation[list[str | list[int]]],
    BeforeValidator(_listed, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
]


def most_tokens(*limits: int | None, default: int | None = None) -> int | None:
    """The lowest of the limits that were given. A negative one lifts the default."""
    given = [limit for limit in limits if limit is not None]
    return min((limit for limit in given if limit >= 0), default=None) if given else default


def _parsed(schema: Any) -> Any:
    return json.loads(schema) if isinstance(schema, str) else schema


class StructuredOutputs(Body):
    """Its options for whitespace and additional properties say nothing, since Tenure adds neither unasked."""

    definition: Annotated[Schema, BeforeValidator(_parsed, json_schema_input_type=str | Schema)] | None = Field(
        None, alias="json"
    )
    json_object: bool = False
    regex: GrammarText | None = None
    choice: Annotated[list[str], Field(min_length=1, max_length=10_000, fail_fast=True)] | None = None
    grammar: GrammarText | None = None
    structural_tag: str | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.structural_tag is not None:
            raise ValueError("`structural_tag` is not supported. Mark the tools as `strict` instead")
        given = self.definition, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(value is not None for value in given) != 1:
            raise ValueError(f"it needs exactly one of {', '.join(f'`{kind}`' for kind in _OUTPUT_KINDS)}")
        return self

    @property
    def enforced(self) -> Schema | Language:
        if self.regex is not None:
            return Language("regex", [self.regex])
        if self.grammar is not None:
            return Language("grammar", [self.grammar])
        if self.choice:
            return Language("choice", self.choice)
        return {"type": "object"} if self.definition is None else self.definition


class ModelRequest(Body):
    """A request that a model answers."""

    REFUSED: ClassVar[dict[str, Refusal]] = EVERYWHERE

    model: str | None = None

    @property
    def is_streamed(self) -> bool:
        return False

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, value in fields.items():
            if value is not None and (refusal := cls.REFUSED.get(name)) and value not in refusal.harmless:
                raise ValueError(f"`{name}` is not supported: {refusal.reason}")
        return fields

    def with_defaults(self, defaults: SamplingDefaults) -> Self:
        """Only a request that samples has any use for them."""
        return self


class Generating(ModelRequest):
    stream: bool = False
    temperature: float = Field(1, ge=0)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, gt=0, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty"))
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict, max_length=1024)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    ignore_eos: bool = False
    speculate: bool = True
    cache_salt: str = Field("", max_length=1000)
    structured_outputs: StructuredOutputs | None = None  # as in vLLM

    @property
    def is_streamed(self) -> bool:
        return self.stream

    def with_defaults(self, defaults: SamplingDefaults) -> Self:
        """Fills in the sampling fields that the client left out, or sent as null."""
        left_out = {name: value for name, value in asdict(defaults).items() if name not in self.model_fields_set}
        return self.model_copy(update=left_out)

    def sampling(self, logprobs: int | None = None, *, score_prompt: bool = False) -> Sampling:
        return Sampling(
            self.temperature,
            self.top_k if 0 < self.top_k < 2**31 else 0,
            self.top_p,
            self.min_p,
            None if self.seed in _RANDOM_SEEDS else self.seed,
            logprobs,
            self.ignore_eos,
            score_prompt,
            self.frequency_penalty,
            self.presence_penalty,
            self.repetition_penalty,
            tuple(self.logit_bias.items()),
            speculate=self.speculate,
        )


class Chatting(Generating):
    """A request whose prompt comes from the chat template."""

    REFUSED: ClassVar = EVERYWHERE | refusing("add_special_tokens", "the chat template places them", False)

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict, max_length=64)

    @field_validator("chat_template_kwargs")
    @classmethod
    def _with_boolean_switches(cls, variables: dict[str, Any]) -> dict[str, Any]:
        switches = {name: variables[name] for name in _THINKING_SWITCHES if variables.get(name) is not None}
        return variables | _SWITCHES.validate_python(switches)

    def conversation_of(self, turns: Sequence[Turn], effort: str | None, thinking: bool | None = None) -> Conversation:
        """An `effort` of none turns thinking off. Otherwise the template's own switch decides, and then the rest."""
        variables = self.chat_template_kwargs
        asked = [*map(variables.get, _THINKING_SWITCHES), thinking, True if effort else None]
        thinking = False if effort == "none" else next((switch for switch in asked if switch is not None), None)
        variables = {"reasoning_effort": effort} | variables if effort else variables
        return Conversation(
            list(filter(None, map(_without_billing_header, turns))), thinking=thinking, variables=variables
        )

    def with_schema(self, conversation: Conversation, schema: Schema | None) -> Conversation:
        """`schema` is the one in the protocol's own field."""
        if not self.structured_outputs:
            return conversation._replace(schema=schema)
        if schema is not None:
            problem = "`structured_outputs` and the response's format both say what the answer must be. Give only one."
            raise ApiError(400, "invalid_parameter", problem, param="structured_outputs")
        if isinstance(enforced := self.structured_outputs.enforced, Language):
            return conversation._replace(language=enforced)
        return conversation._replace(schema=enforced)


def _without_billing_header(turn: Turn) -> Turn | None:
    if turn.role != "system" or (text := _BILLING_HEADER.sub("", turn.text)) == turn.text:
        return turn
    return turn._replace(text=text) if text else None
