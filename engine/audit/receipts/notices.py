"""Finds the key with which a notice can be signed."""

from tenure.engine.audit.errors import BadKey
from tenure.engine.audit.evidence.secret_keys import Sign
from tenure.engine.audit.queries.inquiry import Inquiry
from tenure.engine.audit.tree.log_key import current_log_key


def notice_signer(inquiry: Inquiry) -> Sign | None:
    """None if this log's signing key is not at hand, as with a snapshot or a forensic role."""
    if not (home := inquiry.home):
        return None
    try:
        if home.keys.signing_key_id() not in home.checkpoints.public_keys():
            return None
        with inquiry.database.read() as connection:
            log_key = current_log_key(connection, inquiry.digests).private if inquiry.digests else None
        return home.keys.signer.for_tenants(log_key)
    except BadKey:
        return None
