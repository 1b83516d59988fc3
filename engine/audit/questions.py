"""Asking the log. Each question takes an `Inquiry`, and its `Answer` says what period its evidence covers.

Usage is summed by the gateway's own SQL, over `requests` and `outcomes`.
"""

from tenure.engine.audit.export.feed import export
from tenure.engine.audit.export.ocsf import as_ocsf
from tenure.engine.audit.log.tables import outcomes, requests
from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.inquiry import Answer, Inquiry, ReplayRound
from tenure.engine.audit.queries.pages import page
from tenure.engine.audit.queries.requests import find, request
from tenure.engine.audit.queries.responses import own_requests, require_tenant
from tenure.engine.audit.queries.sql import run_sql
from tenure.engine.audit.queries.tenant import reached, report
from tenure.engine.audit.replay.parallel import Replayed, Spread, Stretch, replay_stretch
from tenure.engine.audit.replay.state import Verdict
