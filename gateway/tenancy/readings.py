"""Rules that every reader of an operator's numbers and lists follows, so that none is taken for another value."""

import re
from typing import get_args

# In much of the world, a point separates thousands.
_TWO_READINGS = re.compile(r"[$€£]?([1-9][0-9]{0,2})\.([0-9]{3})")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{2,3})*,[0-9]{3}(?![0-9,])")  # India groups by two, as in 1,00,000


def require_one_reading(given: object) -> None:
    if isinstance(given, str) and (number := _TWO_READINGS.fullmatch(given.strip())):
        small, large = f"{float(f'{number[1]}.{number[2]}'):g}", number[1] + number[2]
        spelled = small + "0" * bool(_TWO_READINGS.fullmatch(small))
        raise ValueError(f"That has two readings, {small} and {large}. Write {spelled} or {large}")


def float_or_text(text: str) -> float | str:
    """For a parser's `parse_float`. A number with two readings stays as it was written, for its setting to judge."""
    return text if _TWO_READINGS.fullmatch(text) else float(text)


def ungrouped(text: str) -> str:
    """Drops the commas between thousands. Any other comma stays, so that the number is refused."""
    grouped = _GROUPED.match(text)
    return grouped[0].replace(",", "") + text[grouped.end() :] if grouped else text


def is_numeric(annotation: object) -> bool:
    return annotation is int or annotation is float or any(map(is_numeric, get_args(annotation)))


def require_plain_number(given: object) -> None:
    """Pydantic would take both true and 1.000 for 1."""
    if isinstance(given, bool):
        raise ValueError("It should be a number, and not true or false")
    require_one_reading(given)


def listed(given: object) -> list[str] | None:
    """The items of a list, of a text with commas in it, or of a list of such texts. None if it is none of those.

    The text may also be an array as JSON or TOML writes it, as it often is in a variable.
    """
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        return None
    bare = (re.sub(r"(?s)^\[(.*)]$", r"\1", text.strip()) for text in texts)
    items = (item.strip().strip("\"'").strip() for text in bare for item in re.split(r"[,;\n\uff0c]", text))
    return list(dict.fromkeys(filter(None, items)))
