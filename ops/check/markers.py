"""Markers: a random number that one request sends must never appear in the answer to another.

A model that reads stale pages continues whatever lies nearest to the end of its prompt. So every prompt here is full of
a marker, the probes as well as their neighbours, and the probes' lengths rise in small steps.
"""

from typing import NamedTuple

from tenure.ops.check.client import Client, together
from tenure.ops.check.discovery import Target
from tenure.ops.check.findings import CheckFailed, Result, ResultKind, Untested

MARKER_TOKENS = 2000  # long enough to overlap with a probe, but not so long as to double the test's time
_OUTPUT_TOKENS = 40  # a model that reads stale pages needs a while to reach the marker
_RECORD_TOKENS = 12  # assumed if the server does not count tokens. It is enough if each digit is a token.


class Marker(NamedTuple):
    number: str
    sender: Client
    record_tokens: int


class Markers:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._senders: dict[str, Client] = {}  # of each marker so far
        self._repeats_own = False  # the control: the model does repeat a marker that it can see

    async def check(self) -> Result:
        target = self._target
        lengths = target.lengths(_OUTPUT_TOKENS)
        shortest, longest = lengths[0], lengths[-1]
        for length in sorted({shortest + (longest - shortest) * step // 7 for step in range(8)}):
            theirs, mine = await self._new(target.neighbour), await self._new(target.own)
            planted = max(shortest, min(length, target.window // 2, MARKER_TOKENS))
            await self._send(theirs, planted)
            await self._send(mine, length)
            await together(self._send(theirs, planted), self._send(mine, length), self._send(theirs, planted))
        if not self._repeats_own:
            raise Untested(
                "Markers went untested. None came back to another request, but the model did not repeat one even to "
                "the request that sent it."
            )
        return Result(detail=f"none of {len(self._senders)} came back, to prompts of up to about {longest} tokens")

    async def _new(self, sender: Client) -> Marker:
        """Measures each marker's record, because a tokenizer may split one number into more tokens than another."""
        number = str(self._target.rng.randrange(10**7, 10**8))
        self._senders[number] = sender
        one, two = [(await self._target.endpoint.complete(sender, _text(number, n), 1)).prompt_tokens for n in (1, 2)]
        return Marker(number, sender, two - one if one and two and two > one else _RECORD_TOKENS)

    async def _send(self, marker: Marker, length: int) -> None:
        records = max(1, (length - self._target.prompts.overhead) // marker.record_tokens)
        answer = await self._target.endpoint.complete(marker.sender, _text(marker.number, records), _OUTPUT_TOKENS)
        self._repeats_own |= marker.number in answer.text
        for number, sender in self._senders.items():
            if number != marker.number and number in answer.text:
                key = "the same key" if sender.key == marker.sender.key else "the other key"
                detail = f"the marker {number} came back to another request, of about {length} tokens, with {key}"
                raise CheckFailed(detail, ResultKind.LEAK)


def _text(number: str, records: int) -> str:
    return "Repeat this." + f" Record {number}." * records
