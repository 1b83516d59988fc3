"""Page events from the archive, for the questions that would otherwise find them in the database."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tenure.engine.audit.archive import formats
from tenure.engine.audit.archive.catalog import Catalog, File, Segment
from tenure.engine.audit.archive.folder import ArchiveFolder
from tenure.engine.audit.errors import DamagedFile
from tenure.engine.audit.log.tables import pages
from tenure.engine.audit.records.older import with_cache_group

if TYPE_CHECKING:
    import pyarrow


class ArchivedEvents:
    """A file that is damaged gives no events. It is noted in `problems`, which makes the answer incomplete."""

    def __init__(self, catalog: Catalog, folder: ArchiveFolder) -> None:
        self.segments = catalog.retained
        self.problems = defaultdict[int, list[str]](list)
        self._folder = folder

    def tables(self) -> Iterator["pyarrow.Table"]:
        for segment in self.segments:
            if content := self._read(segment, segment.events):
                yield with_cache_group(formats.from_parquet(content))

    def of_request(self, key: int, request_id: str) -> Iterator[tuple[Any, ...]]:
        """Yields rows of page_events."""
        for segment in self.segments:
            may_have_it = any(low <= key <= high for low, high in segment.requests)
            if may_have_it and (content := self._read(segment, segment.events)):
                yield from formats.events_of(content, request_id)

    def records_on_page(self, chain: int, worker: int, page: int) -> Iterator[dict[str, Any]]:
        """Yields the rows of audit_pages whose runs include the page, in order."""
        for segment in self.segments:
            if chain in segment.after and (content := self._read(segment, segment.records)):
                table = formats.RecordsFile(content).table(pages.name)
                chains, workers, firsts, counts = (
                    table[name].to_numpy() for name in ("chain", "worker", "page", "page_count")
                )
                on_page = (chains == chain) & (workers == worker) & (firsts <= page) & (firsts + counts > page)
                yield from table.filter(on_page).to_pylist()

    def _read(self, segment: Segment, file: File) -> bytes | None:
        try:
            return self._folder.read(file)
        except DamagedFile as error:
            self.problems[segment.lead].append(f"Chain {segment.lead}: {error}.")
            return None
