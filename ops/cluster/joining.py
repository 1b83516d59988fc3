"""Joins a gateway to a cluster, and starts the cluster's workers if they are not already running."""

import hashlib
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from tenure.engine.api import ROLES, Task, roles_of
from tenure.engine.audit import control
from tenure.engine.audit.writing import Database, fence_dead_chains
from tenure.engine.cluster import roster
from tenure.engine.cluster.trust import Trust
from tenure.engine.guards.launch import LaunchRefused
from tenure.engine.models.files import ModelFiles
from tenure.engine.models.fingerprint import Fingerprint
from tenure.engine.models.vetting import read_config
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.ops import host
from tenure.ops.cluster import quiet_ray
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.build import build_id
from tenure.ops.loading.remote import Remote
from tenure.ops.loading.sampling_defaults import read_sampling_defaults
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import home_of


@contextmanager
def joined(settings: Settings, database: Database) -> Iterator[list[Loaded[Remote]]]:
    local, home, models = settings.ray == "local", home_of(settings, database), settings.each_model()
    quiet_ray.require_installed("--ray")
    if database.file and not local:
        raise BadSettings(
            f"--ray is {settings.ray}, and other hosts cannot reach {database}. Give a PostgreSQL --database-url."
        )
    files = {label: ModelFiles.locate(own.model, own.revision) for label, own in models.items()}
    vocabularies = {label: Vocabulary(files[label]) for label in models}
    templates = {label: ChatTemplate(files[label], vocabularies[label]) for label in models}
    tasks = {label: read_config(files[label]).architecture.task for label in models}

    instance = home.instance()
    digests = home.keys.digests()
    with control.change(database, "server") as change:
        fence_dead_chains(change, instance, and_workers=True)  # a local Ray dies with its gateway
        if local:
            roster.drain_all_but(change, settings.cell, models)
        first = settings.cell not in roster.cells(change.connection)
    # An existing cluster's roster is changed only below, once this gateway is known to have the same model and build.
    workers = _set_counts(database, models, tasks) if local or first else 1
    with database.read() as connection:
        log = control.log_id(connection)

    threads = {
        label: own.threads or max(1, host.usable_cores() // workers // _ranks(own)) for label, own in models.items()
    }
    worker_cpus = max(threads[label] * _ranks(own) for label, own in models.items())
    room = (2 * workers + 2) * worker_cpus  # leaves room to add workers
    with quiet_ray.connected(settings, local_cpus=room), ExitStack() as tending:
        # This import needs the `cluster` extra, and must come after Ray's environment variables have been set.
        from tenure.ops.cluster.fleet import Fleet

        trust = Trust.of(secret := _secret_of(settings.cell, log))
        for label in models:
            _require_same_model(files[label], label, database, trust.cluster)
        _set_counts(database, models, tasks)
        loaded: list[Loaded[Remote]] = []
        for label, own in models.items():
            # A worker that starts later must load the same commit, even if the branch has moved on.
            commit = files[label].commit
            pinned = own.model_copy(update={"revision": commit} | ({"threads": threads[label]} if local else {}))
            owner = instance if local else trust.cluster
            fleet = Fleet(pinned, database, secret, trust.cluster, owner, label, adapters_key=digests.adapters_key())
            fleet.start()
            remote = Remote.found(own, database, trust, digests.instance(), label)
            tending.enter_context(fleet.tended())
            dtype, quantization, kernels = remote.traits["dtype"], remote.traits["quantization"], remote.kernels
            defaults = read_sampling_defaults(own, files[label])
            text = vocabularies[label], templates[label]
            parts = Fingerprint(**remote.traits["fingerprint_parts"])
            loaded.append(Loaded(remote, *text, dtype, kernels, kernels, commit, quantization, None, defaults, parts))
        yield loaded


def _ranks(settings: Settings) -> int:
    return max(map(settings.ranks_of, ROLES))


def _set_counts(database: Database, models: Mapping[str | None, Settings], tasks: Mapping[str | None, Task]) -> int:
    """Returns how many workers the whole cluster then has."""
    with control.change(database, "server") as change:
        for label, own in models.items():
            for pool, count in (("prefill", own.prefill_workers), ("decode", own.decode_workers)):
                roster.set_count(change, pool, count if pool in roles_of(tasks[label]) else 0, own.cell, label)
        return sum(not entry.drained for entry in roster.read_roster(change.connection).values())


def _require_same_model(files: ModelFiles, label: str | None, database: Database, cluster: str) -> None:
    with database.read() as connection:
        running = roster.members_of(control.registrations(connection), cluster)
    members = [member for member in running.values() if member.model == label]
    for name, own in (("model", files.name), ("build", build_id()), ("revision", files.commit)):
        if members and own not in (theirs := [member.traits.get(name) for member in members]):
            raise LaunchRefused(
                f"This gateway's {name} is {own}, and the running workers' is {theirs[0]}. "
                "To change it with no outage, start a new --cell on a Ray cluster of its own, beside the old one."
            )


def _secret_of(cell: str, log: str) -> bytes:
    """Returns the cell's secret. A process cannot connect to one that has another, so no KV leaves its cell.

    It is derived from the cluster's secret, which the first gateway creates. It is safe to keep that in Ray's
    key-value store, because anyone with Ray's token can run code on the workers anyway.
    """
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(b"tenure", log.encode() + secrets.token_bytes(32), overwrite=False)
    stored: bytes = internal_kv._internal_kv_get(b"tenure")
    if not stored.startswith(log.encode()):
        raise BadSettings(
            "This Ray cluster's workers write to another database. Give the same --database-url, or another Ray."
        )
    return hashlib.blake2b(cell.encode(), key=stored).digest()
