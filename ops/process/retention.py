"""Archives and expires the log of a running server, as --archive-after and --expire-after ask.

The work is done by the `tenure audit` commands, in a process of low priority, so it cannot slow or stop the server.
"""

import asyncio
import json
import logging
import os
import sys
from contextlib import suppress

from tenure.engine.audit.times.clock import iso, now_ms
from tenure.engine.audit.times.parsing import moment
from tenure.ops.settings import STORAGE, Settings

log = logging.getLogger(__name__)

_SHORTEST_SECONDS, _LONGEST_SECONDS = 2, 3600  # between two runs, which otherwise come ten times in each span


async def keep_log_short(settings: Settings) -> None:
    spans = [span for span in (settings.archive_after, settings.expire_after) if span]
    while spans:
        now = now_ms()
        before = max(moment(span, now) for span in spans)  # only what has been archived can expire
        await _run(settings, "archive", "--before", iso(before))
        if settings.expire_after:
            await _run(settings, "expire", "--before", iso(moment(settings.expire_after, now)), "--yes")
        await asyncio.sleep(min(max(_SHORTEST_SECONDS, (now - before) / 10_000), _LONGEST_SECONDS))


async def _run(settings: Settings, verb: str, *flags: str) -> None:
    # The settings go through the environment, since a command line would show the database's password to every user.
    storage = {f"TENURE_{name.upper()}": str(getattr(settings, name) or "") for name in STORAGE}
    command, pipe = (sys.executable, "-P", "-m", "tenure.ops", "audit", verb, *flags, "--json"), asyncio.subprocess.PIPE
    try:
        child = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe, env=os.environ | storage)
    except OSError as error:
        log.error("Cannot %s the audit log: %s", verb, error)
        return
    try:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, child.pid, 10)
        printed, errors = await child.communicate()
    finally:
        if child.returncode is None:  # the server is stopping, and the next run will finish what this one began
            child.kill()
            await child.wait()
    try:
        result = json.loads(printed)
    except ValueError:
        log.error("Cannot %s the audit log. %s", verb, errors.decode(errors="replace").strip()[-1000:])
        return
    if result["segments"]:
        log.info("%sd %d segments of the audit log.", verb.capitalize(), result["segments"])
        for note in result["notes"]:
            log.info(note)
    for problem in result["problems"]:
        log.warning("A part of the audit log was not %sd. %s", verb, problem)
