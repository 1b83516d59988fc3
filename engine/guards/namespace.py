"""G6, tenant namespace: nothing is found in a cache except by the tenant that put it there."""

from collections.abc import Hashable

from tenure.engine.api import Adapter


class Namespace:
    def key(self, tenant: str, salt: str, adapter: str | None, parent: Hashable, tokens: tuple[int, ...]) -> Hashable:
        """The key is the whole tuple, so a cache hit has compared the tenant and the tokens, and not just a hash.

        The salt is added to the tenant and never replaces it, so a client's salt can only narrow the namespace.
        KV depends on the adapter that computed it, so `adapter` is that one's digest, or None for the base model.
        """
        return tenant, salt, adapter, parent, tokens

    def adapter_key(self, adapter: Adapter) -> Hashable:
        """A loaded adapter is found by its owner and its digest, so two tenants' equal bytes never share a page."""
        return adapter
