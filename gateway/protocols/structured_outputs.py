"""vLLM's `structured_outputs`, which every route takes."""

import json
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tenure.gateway.chat.conversation import Language, Schema
from tenure.gateway.chat.languages import GrammarText
from tenure.gateway.http.body import Body

_KINDS = "json", "json_object", "regex", "choice", "grammar"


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
            raise ValueError(f"it needs exactly one of {', '.join(f'`{kind}`' for kind in _KINDS)}")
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
