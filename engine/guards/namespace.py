"""G6, tenant namespace: nothing is found in a cache except by the tenant that put it there."""

from collections.abc import Hashable


class Namespace:
    def key(self, tenant: str, salt: str, parent: Hashable, tokens: tuple[int, ...]) -> Hashable:
        """The whole of it is the key, so a hit has compared the tenant and the tokens, and not just a hash.

        The salt stands beside the tenant and never in its place, so it can only narrow.
        """
        return tenant, salt, parent, tokens
