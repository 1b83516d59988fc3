"""A custom tool takes free text. The model gives that as the only argument of a function."""

import json
import re

_START = re.compile(r'\{"(?:[^"\\]|\\.)*": "')
_IN_STRING = re.compile(r'(?:[^"\\]|\\.)*+')


def custom_input(arguments: str) -> str:
    values = list(json.loads(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments if values else ""


class InputStream:
    """Follows the first argument's string through the parts of a long call. No part ends inside an escape."""

    def __init__(self) -> None:
        self.sent: list[str] = []
        self._is_open: bool | None = None

    @property
    def is_unused(self) -> bool:
        return self._is_open is None

    def add(self, arguments: str) -> str:
        if self._is_open is None:
            start = _START.match(arguments)
            self._is_open, arguments = bool(start), arguments[start.end() if start else 0 :]
        if not (self._is_open and (match := _IN_STRING.match(arguments))):
            return ""
        self._is_open = match.end() == len(arguments)
        self.sent.append(json.loads(f'"{match[0]}"'))
        return self.sent[-1]
