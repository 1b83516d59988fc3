"""Replay's state is signed at expiry, so no release may read it as less than it says."""

import json

import pytest

from tenure.engine.audit.replay.state import Reading, Taint
from tenure.engine.audit.replay.stored import dump_state, parse_state

_RESPONSE = {"tenant": "a", "prompts": [], "verdict": "exposed", "ended": True, "dedicated": None, "damaged": False}
_RESPONSE |= {"differed": False, "delivering": [[0, 0]], "writers": [7], "producers": [], "holding": [[0, 7]]}
_RESPONSE |= {"transfers": [9], "exposures": {"2": {"direct": True, "slots": [[0, 4]], "tokens": []}}, "borrowed": {}}
_POOL = {"chain": 1, "pages": 8, "page_size": 4, "tenant": None, "decodes": False, "allocated_to": {"0": 7}}
_POOL |= {"unscrubbed": {"0": [1, 0, 0, 1]}, "step": 3, "content": {"0": [[0, 4, 7, 0]]}, "before_open": {}}
_WRITER = {"request": 1, "sequence": 0, "attempt": -1, "tenant": "a", "writing_from": 0, "flaws": {"blank": 2}}
_WRITER |= {"taints": {"2": {"tenant": "b", "since": 1, "tokens": [[0, 4]]}}, "shares": {}, "discarded": []}
_READING = {"step": [0, 3], "writing_to": 4, "read_in": [0, 3], "reach": 4, "read_short": False}
_REST = {"lately_tainted": [7], "clean": 5, "damaged": False}

FORMAT_2 = _REST | {
    "pools": {"0": _POOL},
    "writers": {"7": _WRITER | _READING},
    "responses": {"3": _RESPONSE, "-1": _RESPONSE},
    "in_flight": {"9": {"0": [[0, 4, 7, 0]]}},
}
_TAINTS_2 = {"2": _WRITER["taints"]["2"] | {"adapter": None}}
_EXPOSURES_2 = {"2": _RESPONSE["exposures"]["2"] | {"adapter": None, "owner": None}}
_RESPONSE_2 = _RESPONSE | {"adapter": None, "exposures": _EXPOSURES_2}
_POOL_2 = _POOL | {"is_tier": False, "runs": []}
VERSION_2 = _REST | {
    "offloads": {},
    "pools": {"0": _POOL_2 | {"group": "full_attention", "rule": "all", "window": 0, "adapter_pages": {}}},
    "writers": {"7": _WRITER | {"readings": {"full_attention": _READING}, "taints": _TAINTS_2, "adapted": []}},
    "responses": {"3": _RESPONSE_2},
    "rechecks": {"1": _RESPONSE_2},
    "in_flight": {"9": {"full_attention": {"0": [[0, 4, 7, 0]]}}},
}


def test_format_2s_state_is_read_whole_and_stored_in_the_present_version():
    """If this fails because a class of the state has changed, raise the version and convert this one."""
    state = parse_state(json.dumps(FORMAT_2))
    assert state.writers[7].taints == {2: Taint("b", 1, [(0, 4)])}
    assert state.writers[7].readings == {"full_attention": Reading((0, 3), 4, (0, 3), 4)}
    assert json.loads(dump_state(state)) == {"version": 2, "state": VERSION_2}
    assert parse_state(dump_state(state)) == state


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"version": 2, "state": VERSION_2}).replace('"taints"', '"sources"'),
        json.dumps(FORMAT_2).replace('"taints"', '"sources"'),
        json.dumps({"version": 3, "state": VERSION_2}),
        "[]",
        "{}",
        "None",
    ],
)
def test_a_field_or_a_version_that_is_not_known_is_an_error(text):
    with pytest.raises(ValueError, match=r"validation error|neither|Expecting value"):
        parse_state(text)
