"""Sizes the offload tiers and opens their stores."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tenure.engine.assembly import ModelRuntime
from tenure.engine.offload.disk import DiskStore
from tenure.engine.offload.folder import OwnFolder
from tenure.engine.offload.host import HostStore
from tenure.engine.offload.tier import Tier, TierName
from tenure.ops import host
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.settings.spellings import bytes_of

_FLAGS = {"host": "--offload-memory", "disk": "--offload-disk"}
_PART_OF_FREE_DISK = 10


def folder_of(settings: Settings) -> Path:
    return settings.offload_dir or settings.data_dir / "offload"


def tier_sizes(settings: Settings) -> dict[TierName, int]:
    """In bytes, for each tier that is on, the faster first."""
    sizes: dict[TierName, int] = {
        "host": bytes_of(settings.offload_memory or "0"),
        "disk": bytes_of(settings.offload_disk or "0"),
    }
    if settings.offload_dir and settings.offload_disk is None:
        sizes["disk"] = _free_bytes(settings.offload_dir) // _PART_OF_FREE_DISK
    return {name: size for name, size in sizes.items() if size}


def require_a_cache_to_offload(settings: Settings) -> None:
    if tier_sizes(settings) and not any(own.prefix_cache_seconds for own in settings.each_model().values()):
        raise BadSettings(
            "Only the prefix cache is offloaded, and --prefix-cache-seconds 0 turns that off. "
            "Raise it, or leave out the --offload settings."
        )


def require_room_for_a_page(sizes: dict[TierName, int], page_bytes: int) -> None:
    for name, size in sizes.items():
        if size < page_bytes:
            raise BadSettings(
                f"{_FLAGS[name]} allows {size:,} bytes, and one page of the cache takes {page_bytes:,}. "
                "Give it more, or 0 to turn it off."
            )


@contextmanager
def opened_tiers(settings: Settings, runtimes: Sequence[ModelRuntime], *, parts: int = 1) -> Iterator[list[Tier]]:
    """The tiers of one process, which takes one of that many equal `parts` of each size."""
    sizes = {name: size // parts for name, size in tier_sizes(settings).items()}
    require_room_for_a_page(sizes, max(group.page_bytes for runtime in runtimes for group in runtime.groups))
    with ExitStack() as stack:
        tiers = []
        if size := sizes.get("host"):
            if size > (free := host.free_memory()):
                raise BadSettings(
                    f"--offload-memory asks for {size / 1e9:.1f} GB, and only {free / 1e9:.1f} GB is free beside "
                    "the weights and the pools. Make it smaller, or use --offload-disk."
                )
            tiers.append(Tier("host", size, stack.enter_context(closing(HostStore()))))
        if size := sizes.get("disk"):
            tiers.append(Tier("disk", size, stack.enter_context(closing(DiskStore(_own_folder(settings))))))
        yield tiers


def _own_folder(settings: Settings) -> OwnFolder:
    try:
        return OwnFolder(folder_of(settings))
    except OSError as error:
        raise BadSettings(
            f"Pages cannot be offloaded to {folder_of(settings)}: {error.strerror}. Give another --offload-dir."
        ) from error


def _free_bytes(folder: Path) -> int:
    try:
        return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    except OSError as error:
        raise BadSettings(f"--offload-dir is {folder}, which cannot be read: {error.strerror}.") from error
