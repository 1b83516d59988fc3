"""Finds the run that made a step raise, so that it alone fails."""

import logging
import traceback
from collections.abc import Callable, Mapping, Sequence

from tenure.engine.api import Failure, Holder
from tenure.engine.execution.step import Run, RunResult
from tenure.engine.ranks.group import GroupFailed

log = logging.getLogger(__name__)

Results = Mapping[Holder, RunResult]


def failing_only_culprits(work: Callable[[Sequence[Run]], Results], runs: Sequence[Run]) -> Results:
    """If `work` raises, it is done again for each run alone. So it must be safe to repeat."""
    try:
        return work(runs)
    except GroupFailed:
        raise
    except Exception as error:
        if len(runs) > 1:
            return {holder: result for run in runs for holder, result in failing_only_culprits(work, [run]).items()}
        return {runs[0].holder: blame(runs[0], error)}


def blame(run: Run, error: Exception) -> Failure:
    # Log only the exception's type and traceback, because its message may quote tokens (A5).
    log.error("%s in a step:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return Failure(run.holder, "model_error", f"the model raised {type(error).__name__}")
