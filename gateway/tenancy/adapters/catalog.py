"""An in-memory copy of the adapters' names, so that a request finds its adapter without the database."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tenure.gateway.tenancy.adapters.store import Registered


class AdapterCatalog:
    def __init__(self, offered: Iterable[Registered] = ()) -> None:
        self._by_owner = defaultdict[str, dict[str, Registered]](dict)
        for each in sorted(offered, key=lambda each: each.name):
            self._by_owner[each.pseudonym][each.name] = each
        self.adapters = frozenset(each.adapter for own in self._by_owner.values() for each in own.values())

    def of(self, pseudonym: str) -> Mapping[str, Registered]:
        """By name. An owner is known by its pseudonym, so that a new tenant inherits nothing with an old name."""
        return self._by_owner.get(pseudonym, {})
