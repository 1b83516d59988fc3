"""What a scheduler works with: its pool, its guards and its recorder."""

from collections import Counter
from dataclasses import dataclass, field

from tenure.engine.api import WorkerStatus
from tenure.engine.guards.access import AccessChecker
from tenure.engine.guards.admission import Admission
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.recorder import Recorder


@dataclass(frozen=True)
class WorkerResources:
    name: str
    number: int  # unique among all workers whose chains are replayed together
    tenant: str | None  # set if the worker is dedicated to one tenant
    role: str  # prefill or decode
    fingerprint: str
    pool: PagePool
    recorder: Recorder
    admission: Admission
    access: AccessChecker
    scrubber: Scrubber
    counts: Counter[str] = field(default_factory=Counter)

    def status(self) -> WorkerStatus:
        census = {state.value: count for state, count in self.pool.census.items()}
        drafted, kept = self.counts["drafted"], self.counts["drafts_kept"]
        own = self.name, self.role, self.pool.page_size, census, self.pool.runs()
        return WorkerStatus(*own, drafted=drafted, drafts_kept=kept, model=self.admission.model)
