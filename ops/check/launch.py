"""Chooses the checks that suit the server, runs them, and collects what they found."""

from collections.abc import Callable
from functools import partial
from random import Random

import aiohttp

from tenure.ops.check.cache import shared_cache
from tenure.ops.check.client import Client, Json
from tenure.ops.check.discovery import ASSUMED_WINDOW, ServerInfo, Target, discover, identify
from tenure.ops.check.findings import Check, CheckFailed, Finding, Result, ResultKind, Untested
from tenure.ops.check.markers import Markers
from tenure.ops.check.neighbours import Neighbours
from tenure.ops.check.receipts import ReceiptCheck
from tenure.ops.check.strict import StrictTest
from tenure.ops.check.vectors import VectorTest
from tenure.ops.check.window import WindowEdge


async def launch_test(
    url: str,
    key: str | None,
    neighbour_key: str | None,
    progress: Callable[[Finding], None],
    *,
    model: str | None = None,
    window: int | None = None,
    rng: Random | None = None,
) -> Json:
    findings: list[Finding] = []
    untested: list[str] = []
    identity, rng = ServerInfo(model or "", 0, is_tenure=False), rng or Random()

    def report(name: str, result: Result) -> None:
        ok = result.kind is ResultKind.PASSED or (result.kind is ResultKind.NONDETERMINISM and not identity.is_tenure)
        findings.append(Finding(name, ok, result.detail, result.kind))
        progress(findings[-1])

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=3600, sock_connect=10)) as http:
        own = Client(http, url, key=key)
        neighbour = Client(http, url, key=neighbour_key) if neighbour_key else own
        try:
            identity = await identify(own, model, window)
            if identity.is_tenure:
                receipts = await ReceiptCheck.of(own)
                if not identity.window:
                    raise CheckFailed(f"it states no context window for the model {identity.model}")
                test = StrictTest if identity.task == "generate" else VectorTest
                checks = test(identity, receipts, rng, own=own, neighbour=neighbour).checks()
            else:
                checks, untested = _plan(identity, await discover(identity, rng, own=own, neighbour=neighbour))
        except CheckFailed as error:
            checks = []
            report("the server answers", Result(error.kind, str(error)))
        for name, check in checks:
            try:
                report(name, await check())
            except CheckFailed as error:
                report(name, Result(error.kind, str(error)))
            except Untested as reason:
                untested.append(str(reason))

    if not neighbour_key:
        untested.append("Isolation between tenants went untested. Give --neighbour-key, a second tenant's API key.")
    return {
        "ok": all(finding.ok for finding in findings),
        "model": identity.model,
        "window": identity.window,
        "is_tenure": identity.is_tenure,
        "checks": [finding._asdict() for finding in findings],
        "untested": untested,
    }


def _plan(identity: ServerInfo, target: Target) -> tuple[list[tuple[str, Check]], list[str]]:
    """Returns the checks for a server other than Tenure, and what it gives no means to test."""
    # Markers go first, before the other checks fill the pages with text that has none.
    checks: list[tuple[str, Check]] = [("no marker comes back to another request", Markers(target).check)]
    untested = ["Receipts went untested, because the server does not identify itself as Tenure."]
    if not identity.window:
        untested.append(
            f"The window's edge, and prompts of over {ASSUMED_WINDOW} tokens, went untested, because the server does "
            "not state its context window. Give --context-window."
        )
    elif not target.prompts.is_calibrated:
        untested.append("The window's edge went untested, because the server does not count a prompt's tokens.")
    else:
        checks += WindowEdge(target).checks()
    if not target.has_logprobs:
        untested.append(
            "Movement too small to change the text went untested, because the server gives no log-probabilities."
        )
    if target.neighbour is not target.own:
        checks.append(("the two keys share no prefix cache", partial(shared_cache, target)))
    checks.append(("the output beside other requests", Neighbours(target).check))
    return checks, untested
