"""A broken version of each guard, which behaves as the engine that leaked did."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from tenure.engine.api import Adapter, Holder
from tenure.engine.assembly import Guards
from tenure.engine.guards.access import AccessChecker
from tenure.engine.guards.admission import Admission, Assignment
from tenure.engine.guards.launch import LaunchGate
from tenure.engine.guards.namespace import Namespace
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.tables import Access, Holding, PageRef
from tenure.engine.kv.transfer import Manifest, PageFrame, Seal
from tenure.gateway.watchdog.auditor import Auditor

GUARDS = {"G1": "launch", "G2": "admission", "G3": "transfer", "G4": "access", "G5": "scrub"}


class OpenGate(LaunchGate):
    """Advertises the model's window, whatever the pools hold."""

    def choose_window(self, configured: int | None, model_limit: int, pools: Mapping[str, int]) -> int:
        return configured or model_limit


class SoftRejection(Admission):
    """Swaps a prompt that does not fit for one placeholder token, and lets it run."""

    def confirm(self, assignment: Assignment, pool_tokens: int) -> Assignment:
        if len(assignment.context) <= pool_tokens:
            return assignment
        placeholder = dataclasses.replace(assignment.request, prompt=(0,))
        return dataclasses.replace(assignment, request=placeholder, generated=())


class Credulous(TransferVerifier):
    """Accepts whatever the prefill worker sends, without checking it."""

    def check_frame(self, expected: Manifest, accepted: Sequence[int], frame: PageFrame) -> None:
        pass

    def check_offloaded(self, expected: Manifest, group: int, frame: PageFrame) -> None:
        pass

    def check_destination(self, pool: PagePool, holder: Holder, ref: PageRef) -> None:
        pass

    def check_complete(self, expected: Manifest, written: Sequence[int], seal: Seal) -> None:
        pass


class OwnershipOnly(AccessChecker):
    """Checks that the sequence owns its pages, but not that it wrote the slots that it reads."""

    def check(self, pools: Pools, access: Access) -> None:
        if not all(pool.holds(access.holder, ref) for pool in pools for ref in access.tables[pool.index].pages):
            super().check(pools, access)

    def check_source(self, pool: PagePool, holder: Holder, tenant: str, ref: PageRef) -> None:
        if not pool.holds(holder, ref):
            super().check_source(pool, holder, tenant, ref)


class NoScrub(Scrubber):
    """Frees a page at once, without zeroing it."""

    def _release(self, holding: Holding, open_transfer: int | None) -> None:
        self._pools[holding.group].release(holding)
        self._pools[holding.group].reclaim(holding)


class ForgetsLongStates(Scrubber):
    """Zeroes KV, but frees the state of a sequence of more than one page as it is."""

    def _release(self, holding: Holding, open_transfer: int | None) -> None:
        pool = self._pools[holding.group]
        if pool.group.is_state and any(pool.pages[ref.page].written > pool.group.page_size for ref in holding.pages):
            pool.release(holding)
            pool.reclaim(holding)
        else:
            super()._release(holding, open_transfer)


class OneAdapterName(Namespace):
    """Finds a loaded adapter by its name, in a server where every tenant has given its own the same one."""

    def adapter_key(self, adapter: Adapter) -> Hashable:
        return "the name"


class Asleep(Auditor):
    """Signs checkpoints but gives no verdicts, so the kill switch never trips and forensics has only the raw log."""

    def judge(self) -> None:
        pass


def only(*working: str, scrub: type[Scrubber] = NoScrub, namespace: type[Namespace] = Namespace) -> Guards:
    """Returns guards of which only the named ones, such as "G3", work. With no names, all five are broken."""
    broken = Guards(OpenGate, SoftRejection, Credulous, OwnershipOnly, scrub, namespace)
    return dataclasses.replace(broken, **{GUARDS[name]: getattr(Guards(), GUARDS[name]) for name in working})
