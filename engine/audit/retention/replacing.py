"""Replaces a part of the evidence that is lost or retired, and records that in the log."""

import secrets

from tenure.engine.audit.errors import BadStorage, NotTheOriginal
from tenure.engine.audit.evidence.caveats import COSTS
from tenure.engine.audit.evidence.home import Home
from tenure.engine.audit.evidence.losses import Loss, LostPart, find_losses, require_nothing_lost
from tenure.engine.audit.evidence.survey import survey
from tenure.engine.audit.log import control
from tenure.engine.audit.queries.inquiry import Inquiry
from tenure.engine.audit.records.actions import LogKeyStarted, LossAccepted
from tenure.engine.audit.replay.recovery import fence_dead_chains
from tenure.engine.audit.tree.cosignatures import cosigning, keep_claim
from tenure.engine.audit.tree.log_key import log_key
from tenure.verify.notes import VerifierKey


def accept_losses(home: Home, parts: list[LostPart], actor: str, reason: str) -> list[str]:
    """Records and replaces each lost part, and returns what each loss costs. The caller must hold the server's lock."""
    if copied := home.why_a_copy():
        raise NotTheOriginal(copied)
    losses = [loss for loss in find_losses(home) if loss.part in parts]
    if LostPart.DATABASE in parts and (orphans := home.orphans(survey(home.database, home.checkpoints))):
        losses.append(Loss(LostPart.DATABASE, "", {"since": orphans.period.since}))
    if present := sorted(set(parts) - {loss.part for loss in losses}):
        raise BadStorage(f"Nothing was changed, because {home.path} has not lost its {present[0]}.")
    for part, _, detail in losses:
        with home.change(actor) as change:
            if part is LostPart.DIGEST_KEY:
                # Instance names derive from the lost key, so no later server would close these chains as its own.
                for instance in {str(boot.detail.digests) for boot in control.registrations(change.connection)}:
                    fence_dead_chains(change, instance, and_workers=True)
                home.keys.create_digest_key(unless_usable=True)
                detail = {"digests": home.keys.digests().instance()}
            change.record(LossAccepted(part.value, reason, **detail))
            if part is LostPart.SIGNING_KEY:
                home.keys.rotate_signing_key(change)
    if LostPart.DATABASE in parts and orphans:
        orphans.set_aside()
    return [COSTS[part] for part in dict.fromkeys(parts)]


def rotate_key(home: Home, actor: str) -> str:
    """Returns the id of the new signing key. If the old one was lost, that is recorded too."""
    home.require_original()
    found = survey(home.database, home.checkpoints)
    if found.boots_without_checkpoints and not found.checkpoints:  # no server would find the new public key
        raise BadStorage(f"This log's checkpoints are not in {home.checkpoints.path}. Give --checkpoint-dir.")
    require_nothing_lost(home, LostPart.CHECKPOINTS)
    was_lost = any(loss.part is LostPart.SIGNING_KEY for loss in find_losses(home))
    with home.change(actor) as change:
        if was_lost:
            change.record(LossAccepted(LostPart.SIGNING_KEY.value, reason="rotate-key"))
        return home.keys.rotate_signing_key(change)


def start_new_log_key(inquiry: Inquiry, reason: str) -> VerifierKey:
    """The caller must hold the server's lock. What witnesses hold against the old key is kept first (A11)."""
    if not (home := inquiry.home):
        raise BadStorage(f"Nothing was changed, because {inquiry.original} cannot be written.")
    home.require_original()
    require_nothing_lost(home)
    home.create_first_keys()
    found = survey(home.database, home.checkpoints)
    sightings = inquiry.ask_witnesses(found, inquiry.panel.with_logged(found))
    with cosigning(home.database) as connection:
        testimony = inquiry.testimony(connection, found, sightings)
        for size, log, witness in testimony.claims:
            keep_claim(connection, size, log=log, witness=witness)
    key = log_key(home.keys.digests(), number := 1 + secrets.randbits(52)).verifier
    with home.change(inquiry.actor) as change:
        change.record_signed(home.published_signer().key(), LogKeyStarted(number, str(key), reason))
    return key
