"""Serves the API under the base URLs that people paste, with no /v1, with two, or with a slash at the end."""

from collections.abc import Iterable, Iterator

from aiohttp import web

ALIAS = "{base}"  # this is in the canonical path of each alias

_BASE = "/{base:(?:(?:v1|api|openai|anthropic)?/)*}"


def with_aliases(routes: Iterable[web.AbstractRouteDef]) -> Iterator[web.AbstractRouteDef]:
    for route in routes:
        yield route
        if isinstance(route, web.RouteDef):
            path = _BASE + route.path.removeprefix("/v1").removeprefix("/") + "{end:/*}"
            yield web.route(route.method, path, route.handler)
