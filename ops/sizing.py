"""Decides how many pages each pool gets."""

from tenure.ops.settings import BadSettings, Settings, flag

_CPU_POOL_BYTES = 2_000_000_000
_SHARE_OF_FREE_MEMORY = 0.6  # the rest is for activations, frames in flight and everyone else

# Pools are committed at start-up, so they stop at what a CPU can keep busy: a few long requests, or a full batch.
_WINDOWS = {"prefill": 2, "decode": 4}
_LONG_REQUEST_TOKENS = 8192


def pool_pages(settings: Settings, positions: int, token_bytes: int, free_bytes: int) -> dict[str, int]:
    """A size that is given is rounded down to whole pages. The launch gate judges the result."""
    size, page_bytes = settings.page_size, settings.page_size * token_bytes
    given = {"prefill": settings.prefill_pool_tokens, "decode": settings.decode_pool_tokens}
    pages = {pool: tokens // size for pool, tokens in given.items() if tokens is not None}
    for pool in pages:
        if not pages[pool]:
            raise BadSettings(f"{flag(f'{pool}_pool_tokens')} is {given[pool]}, less than one page of {size} tokens.")
    taken = sum(pages.values()) * page_bytes
    if taken > free_bytes:
        raise BadSettings(
            f"The pools that were asked for need {taken / 1e6:.0f} MB, at {token_bytes} bytes a token, "
            f"and only {free_bytes / 1e6:.0f} MB is free. Make them smaller."
        )

    unsized = [pool for pool in given if pool not in pages]
    room = int(min(_CPU_POOL_BYTES - taken, _SHARE_OF_FREE_MEMORY * (free_bytes - taken))) // page_bytes
    window = -(-max(positions, _LONG_REQUEST_TOKENS) // size)
    for index, pool in enumerate(unsized):  # prefill comes first, and leaves decode at least as much
        pages[pool] = min(_WINDOWS[pool] * window, room // (len(unsized) - index))
        room -= pages[pool]
        if pages[pool] < 1:
            raise BadSettings(
                f"There is no room left to size the {pool} pool by itself, with {free_bytes / 1e6:.0f} MB free "
                f"and {taken / 1e6:.0f} MB given to the other. Set {flag(f'{pool}_pool_tokens')}, or free some memory."
            )
    return pages
