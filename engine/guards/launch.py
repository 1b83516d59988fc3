"""G1, the launch gate: no window is advertised that the pools cannot hold."""

import logging
from collections.abc import Iterable, Mapping

from tenure.engine.kv.groups import CacheGroup

log = logging.getLogger(__name__)

LONGEST_MESSAGE = 1 << 30  # in bytes, between the processes of a cluster
_SMALLEST_WINDOW = 2  # one token in, one out


class LaunchRefused(Exception):
    pass


class LaunchGate:
    def choose_window(self, configured: int | None, model_limit: int, pools: Mapping[str, int]) -> int:
        """`pools` gives the longest sequence that each worker's pools hold, as they were really allocated."""
        if configured is not None and configured > model_limit:
            raise LaunchRefused(
                f"The context window is {configured} tokens, but the model has only {model_limit} positions. "
                "Lower --context-window."
            )
        smallest = min(pools, key=pools.__getitem__)
        window = configured or max(min(model_limit, pools[smallest]), _SMALLEST_WINDOW)
        for pool, tokens in pools.items():
            self.check_worker(window, pool, tokens)

        if configured is None and window < model_limit:
            log.warning(
                "The context window is reduced from the model's %d tokens to %d, which is all that the %s pool holds.",
                *(model_limit, window, smallest),
            )
        for pool, tokens in pools.items():
            if tokens < 2 * window:
                log.warning(
                    "The %s pool holds %d tokens, less than twice the window of %d: one long request can hold up "
                    "all others. Raise --%s-pool-tokens or lower --context-window.",
                    *(pool, tokens, window, pool),
                )
        return window

    def check_worker(self, window: int, pool: str, tokens: int) -> None:
        """Applies to every worker, whenever it joins."""
        if tokens < window:
            raise LaunchRefused(
                f"The context window is {window} tokens, but the {pool} pool holds only {tokens}. "
                f"Raise --{pool}-pool-tokens, or lower --context-window or leave it out."
            )

    def check_cluster_pages(self, groups: Iterable[CacheGroup]) -> None:
        """A page travels between a cluster's processes in one message, and so does a whole state."""
        for group in groups:
            if group.page_bytes > LONGEST_MESSAGE:
                remedy = "Serve this model without a cluster" if group.is_state else "Lower --page-size"
                raise LaunchRefused(
                    f"A page of the cache group {group.name!r} takes {group.page_bytes:,} bytes, and a cluster can "
                    f"send at most {LONGEST_MESSAGE:,} in one. {remedy}."
                )

    def check_traits(self, expected: Mapping[str, object], actual: Mapping[str, object]) -> None:
        """A request may move between workers, so all of them must give bit-identical results (G8)."""
        for name, value in expected.items():
            if actual.get(name) != value:
                raise LaunchRefused(
                    f"A worker's {name} is {actual.get(name)!r}, and the cluster's is {value!r}. All need the same "
                    "model, settings and version of Tenure, and on GPUs the same kind of GPU, Triton and torch."
                )
