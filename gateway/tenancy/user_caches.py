"""How a tenant's prefix cache is divided among its end users (G6)."""

from enum import StrEnum


class UserCaches(StrEnum):
    """The tenants table stores a member's place in this order."""

    DIVIDED = "divided"  # each end user has a cache, and the requests that name no user have one among themselves
    ISOLATED = "isolated"  # each end user has a cache, and a request that names no user is not cached
    SHARED = "shared"  # all of the tenant's requests have one cache

    @classmethod
    def stored_as(cls, code: int) -> "UserCaches":
        return list(cls)[code]

    @property
    def code(self) -> int:
        return list(UserCaches).index(self)
