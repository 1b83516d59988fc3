"""Many language models are published inside a model for images or sound. Only the language model is loaded."""

from typing import Any, NamedTuple

_OUTER = "architectures", "dtype", "torch_dtype", "quantization_config", "quantization"


class Wrapper(NamedTuple):
    class_name: str
    family: str  # of its language model, where `text_config` names none
    tied: bool | None = None  # where neither level of config.json says. By default, the family decides.

    def language_model(self, fields: dict[str, Any]) -> dict[str, Any]:
        """What the language model's own config.json would hold."""
        inner: dict[str, Any] = fields["text_config"]
        own = {"model_type": self.family} | inner | {name: fields[name] for name in _OUTER if fields.get(name)}
        # Either level may tie the embeddings. If the checkpoint has another head all the same, that one is used.
        said = [tied for level in (fields, inner) if (tied := level.get("tie_word_embeddings")) is not None]
        tied = any(said) if said else self.tied
        return own if tied is None else own | {"tie_word_embeddings": tied}
