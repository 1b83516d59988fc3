"""Asks witnesses what they last saw of a log, in ways that cannot get anything cosigned."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from tenure.engine.audit.proving import Sighting
from tenure.engine.audit.records.witnesses import Witness
from tenure.gateway.watchdog.witness_client import Inconsistent, OtherSize, WitnessClient, WitnessFailed
from tenure.verify.merkle import EMPTY_ROOT
from tenure.verify.notes import SignedNote, VerifierKey

_PATIENCE_SECONDS = 5


def ask_witnesses(witnesses: Sequence[Witness], empty_trees: dict[VerifierKey, SignedNote | None]) -> list[Sighting]:
    """It blocks, and asks them all at once."""

    async def ask_all() -> list[Sighting]:
        return await asyncio.gather(*(_ask(each, *log) for log in empty_trees.items() for each in witnesses))

    return asyncio.run(ask_all())


async def _ask(witness: Witness, log: VerifierKey, empty_tree: SignedNote | None) -> Sighting:
    if not witness.url:
        return Sighting(witness, log, None, None, "Give its URL, as in --witness VERIFIER_KEY@URL.")
    size = checkpoint = failure = None
    async with WitnessClient(witness, _PATIENCE_SECONDS) as client:
        try:
            size = await _size(client, empty_tree) if empty_tree else None
        except WitnessFailed as error:
            failure = str(error)
        try:
            checkpoint = await client.latest_checkpoint(log.name)
        except WitnessFailed as error:
            failure = str(error)
    return Sighting(witness, log, checkpoint, size, failure)


async def _size(client: WitnessClient, empty_tree: SignedNote) -> int:
    """For a witness that has no endpoint for monitors, or is late with it. The stray hash makes each one refuse."""
    try:
        with suppress(Inconsistent):
            await client.add_checkpoint(empty_tree, old_size=0, proof=[EMPTY_ROOT])
    except OtherSize as other:
        return other.size
    return 0
