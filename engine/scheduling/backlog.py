"""Holds a request's inputs to an embedding or reranking model until it is their turn to go to a worker.

A request may have more inputs than the server runs at once, so each tenant has only some at the workers. Its requests
take turns, so that a search query does not wait for all the documents that the same tenant is indexing.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tenure.engine.api import Event, Rechecked
from tenure.engine.guards.admission import Admitted


class Queued(NamedTuple):
    """An admitted sequence, and whom to tell about it."""

    admitted: Admitted
    notify: Callable[[Event], None]
    on_recheck: Callable[[Rechecked], None] | None


_Inputs = OrderedDict[int, Queued]  # of one request, by sequence


class Backlog:
    def __init__(self) -> None:
        self.by_tenant: dict[str, OrderedDict[int, _Inputs]] = {}  # each tenant's requests, in their turn
        self._requests: dict[int, _Inputs] = {}

    def __len__(self) -> int:
        """How many requests have an input here."""
        return len(self._requests)

    def add(self, tenant: str, request: int, inputs: Iterable[Queued]) -> None:
        own = self._requests[request] = _Inputs((queued.admitted.sequence, queued) for queued in inputs)
        self.by_tenant.setdefault(tenant, OrderedDict())[request] = own

    def take(self, tenant: str) -> Queued | None:
        """Removes the tenant's next input, if it has any."""
        if not (requests := self.by_tenant.get(tenant)):
            return None
        request, inputs = next(iter(requests.items()))
        requests.move_to_end(request)
        return self.remove(request, next(iter(inputs)))

    def remove(self, request: int, sequence: int) -> Queued | None:
        if not (inputs := self._requests.get(request)) or not (queued := inputs.pop(sequence, None)):
            return None
        if not inputs:
            requests = self.by_tenant[tenant := queued.admitted.tenant]
            del self._requests[request], requests[request]
            if not requests:
                del self.by_tenant[tenant]
        return queued
