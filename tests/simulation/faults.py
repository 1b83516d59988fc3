"""What can go wrong, and the broken guards that the drill has no need of."""

import dataclasses
from dataclasses import replace

from tenure.engine.api import Rejected, Sample
from tenure.engine.assembly import Guards
from tenure.engine.guards.access import AccessChecker
from tenure.engine.guards.namespace import Namespace
from tenure.engine.kv.tables import PageTable
from tenure.engine.kv.transfer import PageFrame, Seal
from tenure.gateway.generation.delivery import DeliveryChecker
from tenure.ops.drill import broken

ALL_GUARDS = ("G1", "G2", "G3", "G4", "G5", "G6", "G7")
CHECKS = (*ALL_GUARDS, "ranks")  # and the check that all ranks of a group did the same


class Lenient(broken.SoftRejection):
    """Lets a prompt that is past even the window run as a placeholder."""

    def admit(self, submission):
        try:
            return super().admit(submission)
        except Rejected:
            return super().admit(replace(submission, prompt=(0,)))

    def check_adapter(self, adapter, tenant, pool_pages):
        pass


class Unchecked(AccessChecker):
    def check(self, pools, run):
        pass

    def check_whole(self, run, tokens):
        pass

    def check_copy(self, pools, tenant, copy):
        pass

    def check_cached(self, pool, tenant, ref, tokens):
        pass

    def check_source(self, pool, holder, tenant, ref):
        pass


class NoTenant(Namespace):
    def key(self, tenant, salt, adapter, parent, tokens):
        return parent, tokens


class ConstantHash(Namespace):
    def key(self, tenant, salt, adapter, parent, tokens):
        return tenant, parent


class NoAdapter(Namespace):
    def key(self, tenant, salt, adapter, parent, tokens):
        return tenant, salt, parent, tokens


class Trusting(DeliveryChecker):
    def check(self, output, tenant, holder, index):
        pass


def guards_without(names, chance):
    parts = {
        "G1": ("launch", broken.OpenGate),
        "G2": ("admission", Lenient),
        "G3": ("transfer", broken.Credulous),
        "G4": ("access", Unchecked),
        "G5": ("scrub", broken.NoScrub),
        "G6": ("namespace", chance.choice([NoTenant, ConstantHash, NoAdapter, broken.OneAdapterName])),
    }
    guards = dataclasses.replace(Guards(), **dict(parts[name] for name in names if name in parts))
    return guards, Trusting() if "G7" in names else DeliveryChecker()


def mangle(frame, chance, other_transfers, truth, visible_only):
    """Returns the fault's name, and what arrives in place of the frame.

    The log records where bytes were said to come from, not the bytes. So it cannot see a frame whose
    payload or header lies, and `visible_only` leaves those out. G3 alone covers them.
    """
    options = {"frame lost": [], "frame repeated": [frame, frame]}
    if isinstance(frame, PageFrame):
        holder = frame.manifest.holder
        if (
            truth._reach.get((holder.request, holder.attempt)) == frame.manifest.tokens
        ):  # or one attempt would run twice
            options["done said early"] = [Seal.of(frame.transfer, frame.manifest, Sample(1))]
        if frame.slots > 1:  # the payload is eight bytes of tag for each slot, then four of KV
            payload = frame.payload[:8] + frame.payload[8 * frame.slots :][:4]
            options["frame shortened"] = [replace(frame, slots=1, payload=payload)]
        if not visible_only:
            options["frame corrupted"] = [replace(frame, payload=frame.payload[:-1] + bytes([frame.payload[-1] ^ 1]))]
            if other_transfers:
                options["frame misdirected"] = [frame, replace(frame, transfer=chance.choice(other_transfers))]
    elif isinstance(frame, Seal) and not visible_only:
        options["frame corrupted"] = [replace(frame, first=Sample(frame.first.token ^ 1))]
    return chance.choice(list(options.items()))


def zero_all_but_the_tail(memory, page):
    """Leaves half of the weightless model's state, as an engine might leave the convolution's part of a real one."""
    memory.kv[page] &= 0xFFFF


def corrupt_table(sequence, neighbour, group, index, chance):
    """A scheduler's own bug, in one cache group. Returns its name, or None if the one chosen does not apply."""
    table = sequence.tables[index]
    pages, first = list(table.pages), table.first
    of_several_pages = [] if group.is_state else ["pages swapped", "page dropped early"]
    fault = chance.choice(["foreign page in table", "foreign page in table", "slot skipped", *of_several_pages])
    if fault == "foreign page in table" and neighbour is not sequence:
        pages[chance.randrange(len(pages))] = chance.choice(neighbour.tables[index].pages)
    elif fault == "pages swapped" and len(pages) > 1:
        pages[0], pages[-1] = pages[-1], pages[0]
    elif fault == "slot skipped" and sequence.length + 1 < sequence.reach:
        sequence.length += 1
    elif fault == "page dropped early" and (first + 1) * group.page_size < sequence.length and len(pages) > 1:
        pages, first = pages[1:], first + 1
    else:
        return None
    sequence.tables = (*sequence.tables[:index], PageTable(tuple(pages), first), *sequence.tables[index + 1 :])
    return fault
