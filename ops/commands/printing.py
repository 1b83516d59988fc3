"""Prints a command's result as text or as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len, set_cell_size


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_result(document: object, as_json: bool, *lines: str) -> None:
    print(json.dumps(document, indent=2) if as_json else "\n".join(lines))


def print_table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """No cell is ever truncated or wrapped, so that ids can be pasted and lines can be searched."""
    lines = [list(map(printable, row)) for row in (columns, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip())


def print_records(records: Sequence[Mapping[str, object]], empty: str) -> None:
    if records:
        print_table(list(records[0]), [record.values() for record in records])
    else:
        print(empty)


def print_list(
    noun: str, records: Sequence[Mapping[str, object]], as_json: bool, hint: str = "", **more: object
) -> None:
    if as_json:
        print_json(more | {noun: records})
    else:
        print_records(records, hint or f"There are no {noun}. `tenure {noun} create` makes one.")


def print_fields(fields: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        print_json(fields)
        return
    for name, value in fields.items():
        print(f"{name:<{max(map(len, fields))}}  {printable(value) or '-'}")


def printable(value: object) -> str:
    """Escapes control characters, so that text from the database cannot act as terminal escape codes."""
    text = "" if value is None else ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if text.isprintable() else repr(text)
