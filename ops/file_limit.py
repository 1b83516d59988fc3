"""Shares out the process's file descriptors, so that the audit log and its checkpoints never run out of them."""

import resource
from contextlib import suppress

_WANTED_FILES = 65_536


def raise_file_limit() -> None:
    """Many systems start a process with a soft limit of 1,024 file descriptors, which the process may raise."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def admin_connections() -> int:
    return max(16, _file_limit() // 32)


def tenant_connections() -> int:
    """The descriptors left after the admin port's, and after a reserve for the database, checkpoints and workers."""
    return max(16, _file_limit() - max(96, _file_limit() // 8) - admin_connections())


def requests_of_one_caller() -> int:
    return tenant_connections() * 3 // 4


def _file_limit() -> int:
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _WANTED_FILES)
