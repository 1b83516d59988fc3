"""Finds what a `$ref` refers to within its own schema. Nothing is ever fetched."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from tenure.gateway.chat.conversation import Json
from tenure.gateway.chat.schemas.refusals import Budget, Pointer, Unenforceable

_ROOT = "https://schema.invalid/"  # relative ids need a base, and this one can name no real host


class References:
    def __init__(self, root: Json, budget: Budget) -> None:
        self._budget = budget
        self._bases: dict[int, str] = {}  # of the objects that could hold a reference
        self._named: dict[tuple[str, str], tuple[Any, Pointer]] = {(_ROOT, ""): (root, Pointer())}  # by URI and anchor
        draft = str(root.get("$schema"))
        id_key = "id" if ("draft-03" in draft or "draft-04" in draft) and "$id" not in root else "$id"
        pending: list[tuple[Any, Pointer, str]] = [(root, Pointer(), _ROOT)]
        for value, pointer, base in pending:
            budget.spend(1)
            if isinstance(value, dict):
                is_ignored = "draft-0" in draft and "$ref" in value and value is not root  # as it is up to draft 7
                if isinstance(value.get(id_key), str) and not is_ignored:
                    base, anchor = self._resolved(base, value[id_key])
                    self._named.setdefault((base, "" if value is root else anchor), (value, pointer))
                for key in ("$anchor", "$dynamicAnchor"):
                    if isinstance(value.get(key), str):
                        self._named.setdefault((base, value[key]), (value, pointer))
                self._bases[id(value)] = base
            children = value.items() if isinstance(value, dict) else enumerate(value)
            pending += ((child, pointer / key, base) for key, child in children if isinstance(child, dict | list))
        self._has_one_base = len(set(self._bases.values())) == 1

    def target(self, schema: Json, keyword: Pointer) -> tuple[Any, Pointer]:
        reference = schema[keyword.key]
        if keyword.key != "$ref" and not self._has_one_base:
            raise Unenforceable(keyword, "is enforced only in a schema that has no `$id` below its root.")
        base, fragment = self._resolved(self._bases[id(schema)], reference)
        # Generators often give a part an id, and still mean the whole schema by `#`.
        for uri in (base, _ROOT) if reference.startswith("#") else (base,):
            if (uri, fragment) in self._named:
                return self._named[uri, fragment]
            with suppress(LookupError, TypeError, ValueError):
                (value, pointer), (first, *keys) = self._named[uri, ""], fragment.split("/")
                for key in (key.replace("~1", "/").replace("~0", "~") for key in keys):
                    value, pointer = value[int(key) if isinstance(value, list) else key], pointer / key
                if not first:
                    return value, pointer
        raise Unenforceable(keyword, f"refers to {reference[:100]!r}, which is not in this schema. Nothing is fetched.")

    def _resolved(self, base: str, reference: str) -> tuple[str, str]:
        self._budget.spend(5 + (len(base) + len(reference)) // 20)
        address, _, fragment = reference.partition("#")
        with suppress(ValueError):
            address = urljoin(base, address) if address else base
        return address, unquote(fragment)
