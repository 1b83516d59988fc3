"""Shares the stretches of a replay among the nodes of a Ray cluster."""

from collections.abc import Iterable

from tenure.engine.audit.questions import Spread, Stretch, replay_stretch
from tenure.ops.cluster import quiet_ray
from tenure.ops.host import usable_cores
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.spread import Results, in_order


def over_ray(settings: Settings, is_sqlite: bool) -> Spread:
    """Every node must reach the database and the archive. Ray is joined only when a log is long enough to need it."""
    quiet_ray.require_installed("--ray")
    if is_sqlite and settings.shares_cluster:
        raise BadSettings(f"--ray is {settings.ray}, and other hosts cannot reach a SQLite file. Use `--ray local`.")

    def spread(stretches: Iterable[Stretch]) -> Results:
        with quiet_ray.connected(settings, local_cpus=usable_cores()):
            import ray

            # A task reserves no CPU, since serving workers may hold all of them, and it would then wait for ever.
            task = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(replay_stretch)
            cores = int(ray.cluster_resources()["CPU"])
            try:
                yield from in_order(stretches, lambda stretch: task.remote(stretch).future(), cores // 2 or 1)
            except ray.exceptions.RayError as error:
                raise OSError(f"A node could not replay its part: {str(error).strip().splitlines()[-1]}") from error

    return spread
