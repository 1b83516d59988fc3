"""What a check is given to trust, and what it reports."""

from dataclasses import dataclass, field

from .checkpoints import Policy, Vouched
from .documents import shown_time
from .errors import Refused
from .signatures import Fields, PublicKeys, raw_key


@dataclass(frozen=True)
class Trust:
    """The keys that you have pinned. Proofs can be checked only with a `policy`, which names the log."""

    policy: Policy | None = None
    signing_keys: PublicKeys = field(default_factory=dict)

    @property
    def keys(self) -> PublicKeys:
        return {**self.signing_keys, **(raw_key(self.policy.log.public) if self.policy else {})}

    def require_no_witnesses(self, reason: str) -> None:
        if self.policy and self.policy.witnesses:
            raise Refused(f"No witness vouches for it, because {reason}")


@dataclass
class Report:
    """Each list holds sentences."""

    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # what the log itself shows to have gone wrong
    proven: Fields | None = None  # how far the proof reaches, if there is one

    def note_checkpoint(self, vouched: Vouched) -> Fields:
        """Says who vouches for a checkpoint, and up to what time. Returns the same for `proven`."""
        head, names = vouched.head, sorted(key.name for key in vouched.witnesses)
        witnessed_at = shown_time(vouched.seconds * 1000) if vouched.seconds else None
        self.checked.append(f"The log {head.origin} signed the checkpoint, of size {head.size}.")
        if witnessed_at:
            self.checked.append(f"It is cosigned by {', '.join(names)}, as of {witnessed_at} by the witnesses' clocks.")
        else:
            self.not_checked.append("Whether others are shown the same log. Give --witness.")
        return {"origin": head.origin, "size": head.size, "witnesses": names, "witnessed_at": witnessed_at}
