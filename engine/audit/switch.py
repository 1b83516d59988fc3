"""The kill switch: disabling and enabling a model, and finding out which models are stopped."""

from tenure.engine.audit.log.models import identities, pointed_to
from tenure.engine.audit.log.switch import Disabling, disable, disablings_of, last_served, shown, still_enabled
from tenure.engine.audit.replay.alarms import enable
