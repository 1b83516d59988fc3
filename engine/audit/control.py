"""The control chain: recording an action in a change, and reading the boots, tenants and holds that it has."""

from tenure.engine.audit.evidence.holders import is_logged_by_name
from tenure.engine.audit.log.control import (
    Change,
    Entry,
    Registration,
    change,
    entries,
    has_more_than_questions,
    registrations,
)
from tenure.engine.audit.log.pseudonyms import known_name, logged_name
from tenure.engine.audit.log.store import log_id
from tenure.engine.audit.log.tables import tenants
from tenure.engine.audit.retention.holds import active_holds, place_hold, release_hold
