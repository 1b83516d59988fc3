"""A request's one state, and the one table that says how it may change (G2)."""

from tenure.engine.api import State

_INTERRUPTED = {State.QUEUED, State.CANCELLED, State.FAILED}  # back to QUEUED is preemption

# The two workers report separately, so decode's first token may overtake prefill's Progress messages.
# Only a request that ends at prefill finishes there.
TRANSITIONS: dict[State, frozenset[State]] = {
    State.QUEUED: frozenset({State.PREFILLING, State.DECODING, *_INTERRUPTED}),
    State.PREFILLING: frozenset({State.TRANSFERRING, State.DECODING, State.FINISHED, *_INTERRUPTED}),
    State.TRANSFERRING: frozenset({State.DECODING, *_INTERRUPTED}),
    State.DECODING: frozenset({State.FINISHED, *_INTERRUPTED}),
    State.FINISHED: frozenset(),
    State.CANCELLED: frozenset(),
    State.FAILED: frozenset(),
}


class IllegalTransition(Exception):
    pass


class Lifecycle:
    def __init__(self) -> None:
        self._state = State.QUEUED

    @property
    def state(self) -> State:
        return self._state

    def allows(self, state: State) -> bool:
        return state in TRANSITIONS[self._state]

    def move(self, state: State) -> None:
        if not self.allows(state):
            raise IllegalTransition(f"a request cannot go from {self._state} to {state}")
        self._state = state
