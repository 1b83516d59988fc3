"""The isolation guards inside the engine. Each stands alone, so each can be tested with the others broken."""

from tenure.engine.api import Failure, Holder


class GuardTripped(Exception):
    """Fails one request. The message names pages and counts, never content."""

    def __init__(self, guard: str, detail: str) -> None:
        super().__init__(detail)
        self.guard = guard

    def failure(self, holder: Holder) -> Failure:
        return Failure(holder, "isolation_guard", str(self), self.guard)
