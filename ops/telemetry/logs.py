"""The server's own log, on standard error: JSON lines, or text for a terminal."""

import json
import logging
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tenure.engine.audit.times.clock import iso
from tenure.gateway.telemetry.observer import LOG_FIELDS
from tenure.ops.settings import Settings

_BACKLOG_LINES = 10_000


class _Lines(logging.Handler):
    """A background thread writes the lines. If it falls behind they are dropped, so a stuck pipe blocks nothing."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self.backlog = queue.Queue[str | None](_BACKLOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        fields = {**LOG_FIELDS.get({}), **getattr(record, "fields", {})}
        fields = {name: value for name, value in fields.items() if value is not None}
        time, message = iso(int(record.created * 1000)), self.format(record)
        if self._as_json:
            head = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": message}
            line = json.dumps(head | fields)
        else:
            line = " ".join([time, record.levelname, message, *(f"{k}={json.dumps(v)}" for k, v in fields.items())])
        with suppress(queue.Full):
            self.backlog.put_nowait(line)

    def write_all(self) -> None:
        # Unbuffered, since Python cannot exit while a stuck thread holds a buffer's lock.
        with open(sys.stderr.fileno(), "wb", buffering=0, closefd=False) as stream:
            while (line := self.backlog.get()) is not None:
                with suppress(OSError):
                    stream.write(f"{line}\n".encode(errors="backslashreplace"))


@contextmanager
def server_log(settings: Settings) -> Iterator[None]:
    handler = _Lines(not sys.stderr.isatty() if settings.log_format == "auto" else settings.log_format == "json")
    writer = threading.Thread(target=handler.write_all, name="log", daemon=True)
    writer.start()
    earlier, logging.root.handlers = logging.root.handlers, [handler]
    logging.getLogger("tenure").setLevel(settings.log_level.upper())
    # aiohttp logs a malformed request with its bytes, which may be a prompt or a key (A5). The client gets a 400.
    logging.getLogger("aiohttp.server").addFilter(lambda record: not record.exc_info)
    try:
        yield
    finally:
        logging.root.handlers = earlier
        with suppress(queue.Full):
            handler.backlog.put_nowait(None)
        writer.join(1)
