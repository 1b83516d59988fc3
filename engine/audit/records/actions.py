"""The kinds of record in the control chain. Times are in the log's milliseconds, or in ISO 8601 if they are text."""

from typing import Any, ClassVar, Literal, Self

import msgspec

from tenure.engine.audit.records.stored import Signed, Stored

_UNREADABLE = "record {} of the control chain, which cannot be read"


class Action(Stored, frozen=True, kw_only=True):
    """A kind that names a `subject` is a restriction, and is also kept in a file so that it outlives a restore."""

    subject: ClassVar[str | None] = None  # the field that says what is restricted. A later record of it replaces this
    effect: ClassVar[str | None] = None  # what an operator is told when a restore applies it again
    lifts: ClassVar["type[Action] | None"] = None  # the restriction that this kind ends
    restriction: str | None = None  # in a record that applies a restriction again, the id that it had before


class Act(Action, frozen=True, kw_only=True):
    """A signed action, by which something leaves the log (A9). Signing gives these fields their values."""

    object: str = ""
    log: str = ""
    previous: str | None = ""  # the digest of the act before this one, or None for the first
    key_id: str = ""
    signature: str = ""


# Boots and workers


class ComputedWith(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The model, as a receipt names it to a tenant. So it has no path, and nothing else about the host."""

    repository: str | None  # on the hub. None if the model came from a folder
    commit: str | None
    weights: str  # from here to `arithmetic`, these are the parts of the fingerprint
    settings: str
    dtype: str
    quantize: str | None
    arithmetic: str
    quantization: str | None  # of the weights as they ran, whether they were published so or rounded at load
    tokenizer: str  # a digest, as is `template`
    template: str
    end_tokens: tuple[int, ...]


class ModelSetup(Stored, frozen=True, kw_only=True):
    """How a process runs one model, and on which host."""

    # What it ran on, for an investigation. Only the arithmetic decides any bit.
    PLATFORM: ClassVar = "build", "kernels", "instruction_set", "processor", "torch", "arithmetic"

    build: str = ""
    kernels: str = ""  # their build. A gateway has none, and lists those of the workers that it found
    instruction_set: str | None = None
    processor: str | None = None
    torch: str | None = None
    dtype: str = ""
    revision: str | None
    quantization: str | None
    weights: str | None  # their digest
    machine: str | None
    kernel: str | None  # with `machine`, a digest that names the host
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    computed_with: ComputedWith | None = None  # formats 1 and 2 did not log it
    window: int | None = None  # a worker has none
    cluster: str | None = None
    traits: dict[str, Any] | None = None  # what a gateway requires of its workers
    task: str = "generate"
    adaptable: dict[str, Any] | None = None  # the `AdaptableLayers` that an adapter is checked against

    @property
    def arithmetic(self) -> str | None:
        return self.computed_with.arithmetic if self.computed_with else None


class Member(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One start of a worker, as it describes itself once its pool is allocated."""

    name: str
    pool: str
    tenant: str | None  # logged as a pseudonym
    host: str
    port: int
    pool_tokens: int
    positions: int
    token_bytes: int
    traits: dict[str, Any]  # all that must be equal across workers for them to work together, to the same bits
    ranks: int = 1
    model: str | None = None
    longest_sequence: int = 0  # that its pools hold. With a sliding window, that may be more than `pool_tokens`.


class ChainOpened(ModelSetup, frozen=True, kw_only=True):
    """The inherited fields describe the first or only model."""

    instance: str  # a name that lasts across restarts
    digests: str | None = None  # names a server's digest key
    models: dict[str, ModelSetup] = msgspec.field(default_factory=dict)  # by name, if there are several
    worker: Member | None = None
    log_key: str | None = None  # the verifier key of a server's checkpoints
    witnesses: tuple[str, ...] = ()  # each as `Witness.logged` gives it


class ChainClosed(Action, frozen=True):
    chain: int
    seq: int
    hash: str
    fenced: bool


class ClockStepped(Action, frozen=True):
    chain: int
    milliseconds: int


class WorkerAdded(Action, frozen=True):
    name: str
    pool: str
    tenant: str | None
    pool_tokens: int | None
    cell: str
    model: str | None


class WorkerDrained(Action, frozen=True):
    name: str


class WorkerRefused(Action, frozen=True):
    chain: int
    name: str
    reason: str


# Tenants and keys


class TenantCreated(Action, frozen=True):
    tenant: str
    others: dict[str, Any]  # its settings


class TenantUpdated(TenantCreated, frozen=True):
    pass


class DefaultsUpdated(Action, frozen=True):
    others: dict[str, Any]


class TenantSuspended(Action, frozen=True):
    subject, effect = "tenant", "The tenant {tenant!r} is suspended."
    tenant: str


class TenantResumed(Action, frozen=True):
    lifts = TenantSuspended
    tenant: str


class TenantClosed(Action, frozen=True):
    subject, effect = "tenant", "The tenant {tenant!r} is closed."
    tenant: str


class TenantErased(Act, frozen=True):
    subject, effect = "tenant", "The tenant {tenant!r} is erased."
    tenant: str


class KeyCreated(Action, frozen=True):
    key_id: str
    expires: str | None
    tenant: str | None = None
    admin: str | None = None
    role: str | None = None


class KeyRotated(Action, frozen=True):
    key_id: str
    successor: str


class KeyRevoked(Action, frozen=True):
    subject, effect = "key_id", "The key {key_id} is revoked."
    key_id: str


class KeyExpirySet(Action, frozen=True):
    subject, effect = "key_id", "The key {key_id} expires at {expires}."
    key_id: str
    expires: str | None  # None lifts the restriction
    is_grace: bool  # the key is being rotated out


class KeyExpired(Action, frozen=True):
    key_id: str


# Adapters. A record has no adapter's name, which erasure must be able to destroy.


class AdapterAdded(Action, frozen=True):
    tenant: str
    adapter_id: str
    digest: str
    weights: str | None  # of its base model. None if no server had started


class AdapterBound(AdapterAdded, frozen=True):
    """A server has started, and has the base model of an adapter that was waiting for one."""


class AdapterRemoved(Action, frozen=True):
    subject, effect = "adapter_id", "The adapter {adapter_id} of {tenant!r} is removed."
    tenant: str
    adapter_id: str
    digest: str


# The kill switch, and faults


class ModelIdentity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One model, as one boot served it. Its identity is its weights, to which a name only points (A10)."""

    names: tuple[str, ...]  # the one that clients know, its aliases, and its source unless that is another's name
    source: str  # a hub name or a folder
    weights: str | None = None  # formats 1 and 2 logged no digest, so the source stands in for it
    twins: tuple[str, ...] = ()  # the boot's other models with the same weights, which the operator told apart

    @property
    def name(self) -> str:
        return self.names[0]

    def is_served_as(self, other: "ModelIdentity") -> bool:
        """Whether `other` is this model, under whatever name."""
        is_same = self.weights == other.weights if self.weights and other.weights else self.source == other.source
        return is_same and other.name not in self.twins


class ModelDisabled(Action, frozen=True):
    """It is a restriction with no one subject. log/switch.py works out which of these still stop something."""

    effect = "{model} is disabled: {reason!r}."
    model: str | None  # None is every model
    reason: str
    stopped: tuple[ModelIdentity, ...] = ()  # listed if it was carried over a restore, which may have lost their boots

    @classmethod
    def assumed(cls, seq: int) -> Self:
        return cls(None, _UNREADABLE.format(seq))


class ModelEnabled(Action, frozen=True):
    model: str | None
    reason: str | None


class VerdictSeen(Action, frozen=True):
    verdict: str


class CanaryBaseline(Action, frozen=True):
    fingerprint: str
    question: str
    answer: str
    chain: int | None = None  # the boot that gave it. Formats 1 and 2 did not say


class CanaryBaselinesDropped(Action, frozen=True):
    pass


class ReproductionDiffered(Action, frozen=True):
    request_id: str
    chain: int
    fingerprint: str | None = None
    machine: str | None = None  # with `kernel`, the host that computed it again
    kernel: str | None = None


class DifferenceExplained(Action, frozen=True):
    """A response differed when it was reproduced, and its verdict says why. So that puts no boot in doubt."""

    request_id: str


class FaultRecalled(Action, frozen=True):
    effect = "{request_id} differed when it was computed again, so boots like its own are in doubt."
    request_id: str
    fingerprint: str | None
    machine: str | None
    kernel: str | None
    fingerprint_format: int  # 2 stands for format 1 too. Fingerprints of two formats cannot be compared


class FaultRepaired(Action, frozen=True):
    request_id: str


# The evidence


class ForensicQuery(Action, frozen=True):
    question: str
    others: dict[str, Any]  # its terms
    resumed: bool | None = None  # of an export, whether it went on from a cursor


class HoldPlaced(Action, frozen=True):
    subject, effect = "name", "The legal hold {name!r} stands."
    name: str
    period: tuple[int | None, int | None]
    reason: str

    @classmethod
    def assumed(cls, seq: int) -> Self:
        return cls(f"record {seq}", (None, None), _UNREADABLE.format(seq))


class HoldReleased(Action, frozen=True):
    lifts = HoldPlaced
    name: str


class SigningKeyRotated(Action, frozen=True):
    subject, effect = "key_id", "The signing keys before {key_id} are retired."
    key_id: str
    retired: str | None


class LossAccepted(Action, frozen=True):
    kind = "evidence_lost"
    what: Literal["digest.key", "signing.key", "checkpoints", "database"]
    reason: str
    digests: str | None = None  # names the new digest key
    boots: tuple[int, ...] = ()  # those whose checkpoints were lost
    log: str | None = None  # the log that was lost, if this one began in its place
    since: int | msgspec.UnsetType | None = msgspec.UNSET  # when the time that was lost with a database begins


class BackupRestored(Signed, frozen=True, omit_defaults=False):
    """An operator accepts a copy as the log (A10). Format 2's servers wrote it unsigned, with only `through`."""

    through: int | None = None  # the last moment that the copy's evidence reaches
    nothing_ran: bool = False  # the operator's word that the log was only moved
    reason: str = ""
    log: str = ""
    heads: tuple[tuple[int, int], ...] = ()  # the last record of the control chain, and of each open chain
    data_dir: str | None = None
    checkpoint_dir: str | None = None  # where the checkpoints are from now on, unless in the data directory
    missing_files: tuple[str, ...] = ()  # those of the archive that the original had removed since the copy
    restrictions: tuple[str, ...] = ()  # the ids of those that were dealt with, but are not in force here

    @classmethod
    def assumed(cls, seq: int) -> Self:
        return cls()


class ForkFound(Action, frozen=True):
    """A witness has shown a checkpoint under the log's own key that is not in its tree (A12)."""

    subject, effect = "checkpoint", "The log was found to be forked or rolled back, by the witness {witness!r}."
    log_key: str
    witness: str  # its name
    checkpoint: str
    size: int  # the checkpoint's
    own_size: int  # this log's tree's, at the time
    # The time and the control chain's last record, at the last leaf that both histories are known to share.
    parted_after: tuple[int, int] | None


class LogKeyStarted(Signed, frozen=True):
    """An operator gives the log a new key and origin, under which witnesses begin afresh."""

    number: int  # it is random, so that no copy of the log chooses it again
    log_key: str
    reason: str
    log: str = ""


class BackupTaken(Action, frozen=True):
    folder: str


class RolesGranted(Action, frozen=True):
    serving: str
    forensic: str
    may_archive: bool


class ArchiveChosen(Action, frozen=True):
    location: str


class SegmentRewritten(Act, frozen=True):
    subject = "segment"
    segment: str
    events: tuple[str, int, str]  # the name, size and SHA-256 of its new file
    of_records: str | None = msgspec.field(default=None, name="of")  # the SHA-256 of its file of records


class SegmentExpired(Act, frozen=True):
    segment: str
    remainder: str  # the digest of what replay must still know of it
    kept: str | None  # the digest of what stays in the database. None if its bindings stay too


ACTIONS = [each for each in list(globals().values()) if isinstance(each, type) and issubclass(each, Action)]
