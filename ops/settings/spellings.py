"""The ordinary ways in which people write a setting's value."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt
from pydantic_settings import NoDecode

from tenure.engine.audit.records.witnesses import Witness
from tenure.gateway.tenancy.readings import listed, require_one_reading, ungrouped

_LEAST_PLAIN_BYTES = 1_000_000  # vLLM and SGLang would take a smaller number for gigabytes


def by_setting(table: Mapping[str, object], where: str) -> dict[str, Any]:
    """Keys may be in any case, and have a flag's hyphens."""
    names = [key.lower().replace("-", "_") for key in table]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{where} sets {twice} twice, in two spellings. Remove one")
    return dict(zip(names, table.values(), strict=True))


def _on_text(read: Callable[[str], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: read(value.strip()) if isinstance(value, str) else value)


def word(**synonyms: str | None) -> BeforeValidator:
    """One of a setting's choices, in any case. TOML's true and false count as those words."""

    def read(value: object) -> object:
        typed = str(value).strip().lower()
        return synonyms.get(typed, typed) if isinstance(value, str | bool) else value

    return BeforeValidator(read)


def _with_unit(units: dict[str, float]) -> Callable[[str], object]:
    def read(text: str) -> object:
        shape = re.fullmatch(r"(\d+(?:\.\d+)?) ?(\D+)", text)
        return float(shape[1]) * units[shape[2]] if shape and shape[2] in units else text

    return read


def _count(text: str) -> object:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    count = _with_unit({"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20})(ungrouped(text))
    return round(count) if isinstance(count, float) else count


def bytes_of(size: str) -> int:
    """4G and 4GB are 4,000,000,000 bytes, and 4Gi and 4GiB are 4,294,967,296."""
    typed = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?(b)?", ungrouped(size).lower())
    if not typed:
        raise ValueError("It should be a size, such as 512MB, 4GB or 4GiB")
    number, prefix, is_binary, unit = typed.groups()
    require_one_reading(number)
    if not (prefix or unit) and 0 < float(number) < _LEAST_PLAIN_BYTES:
        raise ValueError(f"It has no unit. Write {number}GB, or {number}MB")
    return round(float(number) * int((1024 if is_binary else 1000) ** " kmgt".index(prefix or " ")))


def _size(given: object) -> object:
    """It stays as it was written, so that it means the same when it is read again."""
    if given is None:
        return None
    text = "0" if str(given).strip().lower() in ("off", "none") else str(given).strip()
    bytes_of(text)
    return text


def _origins(given: object) -> object:
    items = listed(given)
    return given if items is None else tuple(_origin(word) for item in items for word in item.split())


def _names(given: object) -> object:
    """A tuple has been read already. It may hold a folder's path, in which a comma separates nothing."""
    return given if isinstance(given, tuple) or (names := listed(given)) is None else tuple(names)


def _witnesses(given: object) -> object:
    if (items := listed(given)) is None:
        return given
    texts = tuple(dict.fromkeys(word for item in items for word in item.split()))
    keys = [Witness.parse(text).key for text in texts]
    if twice := next((key for key in keys if [other.public for other in keys].count(key.public) > 1), None):
        raise ValueError(f"It has the key of {twice.name!r} twice. Give each witness once")
    return texts


def _origin(text: str) -> str:
    """Gives it as a browser writes it."""
    url = urlsplit(text.lower())
    if text != "*" and not (url.scheme and url.hostname and url.path in ("", "/") and "*" not in text):
        raise ValueError(f"{text} is not an origin, such as https://app.example.com, or * for all")
    default_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return text if text == "*" else f"{url.scheme}://{url.netloc.removesuffix(default_port)}"


DTYPE = word(
    bf16="bfloat16", fp16="float16", f16="float16", half="float16", fp32="float32", f32="float32", float="float32"
)
COUNT = _on_text(_count)
COUNT_OR_AUTO = _on_text(lambda text: None if text.lower() in ("auto", "none", "-1") else _count(text))
SECONDS = _on_text(_with_unit({"s": 1, "m": 60, "min": 60, "h": 3600}))
SHARE = _on_text(_with_unit({"%": 0.01}))
_GIGABYTES = {"G": 1, "GB": 1, "gb": 1, "Gi": 2**30 / 1e9, "GiB": 2**30 / 1e9, "T": 1e3, "TB": 1e3}

Gigabytes = Annotated[PositiveFloat | None, _on_text(_with_unit(_GIGABYTES))]
Size = Annotated[str | None, BeforeValidator(_size)]  # see `bytes_of`
Tokens = Annotated[PositiveInt | None, COUNT_OR_AUTO]
Price = Annotated[Annotated[float, Field(ge=0, le=1e9)] | None, _on_text(lambda text: text.lstrip("$€£"))]
Address = Annotated[str, Field(min_length=1), _on_text(lambda text: text.removeprefix("[").removesuffix("]"))]
Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_names)]
Origins = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_origins)]
Witnesses = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_witnesses)]
