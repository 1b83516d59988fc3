"""The rules that turn a response's reads into its verdict.

What counts is who wrote a slot, not what its bytes are or who owns its page. Nothing here looks at a guard's record, or
at whether a prompt was too long.
"""

from typing import NamedTuple

from tenure.engine.audit.replay.state import (
    ADAPTER,
    ANY_READ,
    DIFFERED,
    NOBODY_KNOWS,
    RANK,
    AdapterPage,
    Content,
    Exposure,
    Ranges,
    Reading,
    Response,
    Taint,
    Verdict,
    Writer,
    adapter_source,
    union,
)


class Read(NamedTuple):
    """Attention over some slots of one page, or the use of a state."""

    pool: int
    content: Content  # who wrote those slots
    slots: range
    base: int  # the position that slot 0 stood for
    is_state: bool = False  # its slot holds something of every position up to its own


def judge_read(response: Response, reader: Writer, writers: dict[int, Writer], read: Read) -> None:
    pool, content, slots, base, is_state = read

    def borrow(who: object, start: int, end: int) -> None:
        _borrow(response, reader, pool, str(who), (base + start, base + end))

    edges = [slots.start, *(edge for extent in content for edge in extent[:2]), slots.stop]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        if start < end:
            borrow("nobody", start, end)
            _flaw(response, reader, Verdict.BLANK)

    for start, end, key, written_base in content:
        if key == NOBODY_KNOWS:
            borrow("unknown", start, end)
            _flaw(response, reader, Verdict.UNKNOWN)
            continue
        writer, in_place = writers[key], written_base == base
        shared = in_place and writer.tenant == reader.tenant and base + end <= reader.shares.get(key, 0)
        if writer.request == reader.request:
            rejected = any(
                first < written_base + end and written_base + start < last for first, last in writer.discarded
            )
            if rejected or not (shared or (in_place and writer.sequence == reader.sequence)):
                _flaw(response, reader, Verdict.BLANK)
        else:
            borrow(writer.request, start, end)
            if not shared:
                taint = Taint(writer.tenant, 0, [(0 if is_state else written_base + start, written_base + end)])
                _expose(response, reader, writer.request, taint, [(base + start, base + end)], direct=True)

        # Whatever the writer had read is in the slots that it wrote afterwards.
        if writer is not reader:
            for source, taint in writer.taints.items():
                if (first := max(start, taint.since - written_base)) < end and source != reader.request:
                    _expose(response, reader, source, taint, [(base + first, base + end)], direct=False)
            for verdict, since in writer.flaws.items():
                if since < written_base + end:
                    _flaw(response, reader, verdict)


class AdapterUse(NamedTuple):
    """A step's use of one page of a pool of adapters."""

    pool: int
    page: AdapterPage | None  # None if it was never written, or has been scrubbed
    part: int  # its place among those that the step used
    parts: int
    is_known: bool  # False if the records of what it holds are lost


def judge_adapter_use(response: Response, reader: Writer, asked: str | None, use: AdapterUse) -> None:
    """`asked` is the digest of the right adapter. One that is offered to all is nobody's data, but may be wrong."""
    page, place = use.page, (use.part, use.part + 1)
    if page is None:
        _borrow(response, reader, use.pool, "nobody" if use.is_known else "unknown", place)
        _flaw(response, reader, Verdict.BLANK if use.is_known else Verdict.UNKNOWN)
        return
    _borrow(response, reader, use.pool, " ".join(filter(None, (ADAPTER, page.digest, page.owner))), place)
    if page.owner is not None and (page.owner, page.digest) != (reader.tenant, asked):
        source = adapter_source(page.owner, page.digest)
        _expose(response, reader, source, Taint(page.owner, 0, [], page.digest), [], direct=True)
    elif (page.digest, page.part, page.parts) != (asked, use.part, use.parts):
        _flaw(response, reader, Verdict.BLANK)


def judge_without_adapter(response: Response, writer: Writer) -> None:
    """A step used no adapter, though the request asked for one."""
    _misplace(response, writer)


def judge_first_state(response: Response, reader: Writer, writers: dict[int, Writer], read: Read) -> None:
    """A sequence starts from a state of zeros. Any other is out of place, even if the sequence itself left it."""
    if read.content:
        judge_read(response, reader, writers, read)
        _misplace(response, reader)


def judge_span(
    response: Response, reader: Writer, reading: Reading, step: tuple[int, int], span: range, *, first: int
) -> None:
    """A step must read every position from `first` to the last that it wrote. Its reads are logged in that order."""
    reach = reading.reach if reading.read_in == step else first
    if span.start > reach:
        _misplace(response, reader)
    reading.read_in, reading.reach = step, max(reach, span.stop)
    reading.read_short = reading.step == step and reading.reach < reading.writing_to


def judge_step_end(response: Response, reader: Writer, reading: Reading) -> None:
    """The holder's last step can log no more reads, so the response is blank if that step read too few positions."""
    if reading.read_short:
        reading.read_short = False
        _misplace(response, reader)


def judge_open(response: Response, reader: Writer, reading: Reading, pool: int, position: int) -> None:
    """An OPEN also reads earlier positions. Unless logged reads reach up to it, those slots are unknown."""
    if position != (reading.reach if reading.read_in[0] == pool else 0):
        doubt_from(response, reader, position)


def doubt_from(response: Response, reader: Writer, position: int) -> None:
    """The log does not say what the reader's slots were computed from, from that position on."""
    doubt(response)
    reader.flaws.setdefault(Verdict.UNKNOWN, position)


def judge_decode_write(response: Response, writer: Writer, position: int) -> None:
    """Decode writes only after the prompt. A write at a prompt's position has replaced a part of the prompt."""
    if position < prompt_length(response, writer.sequence):
        _misplace(response, writer)


def judge_whole_write(response: Response, writer: Writer, position: int) -> None:
    """An encoder reads its prompt in one step. If a step starts later, earlier positions missed the ones it writes."""
    if position:
        _misplace(response, writer)


def judge_delivery(response: Response, request: int, producer: Writer) -> None:
    """Output of `producer`, another request's writer, went to the socket of `request`."""
    for source, taint in [(producer.request, Taint(producer.tenant, 0, [])), *producer.taints.items()]:
        if source != request:
            _expose(response, None, source, taint, [], direct=source == producer.request)


def judge_end(response: Response, writers: dict[int, Writer]) -> None:
    own = (writers[key] for key in response.writers)
    reach = {one.holder[1:]: min((reading.reach for reading in one.readings.values()), default=0) for one in own}
    unread = (reach.get(holder, 0) < prompt_length(response, holder[0]) for holder in response.delivering)
    if any(unread) and not response.damaged:
        worsen(
            response, Verdict.BLANK
        )  # output was delivered although a part of the prompt was never read, in some group
    if response.verdict is Verdict.PENDING:
        response.verdict = Verdict.CLEAN
    if response.differed and RANK[response.verdict] >= RANK[Verdict.UNKNOWN]:  # it may have read anything
        response.verdict, response.borrowed = Verdict.UNKNOWN, {ANY_READ: {DIFFERED: []}}


def inherit(writer: Writer, earlier: Writer, prompt_tokens: int) -> None:
    """A new attempt inherits an earlier one's taints, since it starts from output that may quote what was read."""
    for source, taint in earlier.taints.items():
        writer.taints[source] = Taint(taint.tenant, max(taint.since, prompt_tokens), taint.tokens, taint.adapter)


def prompt_length(response: Response, sequence: int) -> int:
    return sum(response.prompts[sequence : sequence + 1])


def doubt(response: Response) -> None:
    """Marks the response as unknown, because the log may not show all that it read."""
    worsen(response, Verdict.UNKNOWN)
    response.damaged = True
    response.borrowed[ANY_READ] = {"unknown": []}


def worsen(response: Response, verdict: Verdict) -> None:
    if RANK[verdict] < RANK[response.verdict]:
        response.verdict = verdict


def _borrow(response: Response, reader: Writer, pool: int, who: str, positions: tuple[int, int]) -> None:
    by_writer = response.borrowed.setdefault(f"{pool} {reader.sequence} {reader.attempt}", {})
    by_writer[who] = union(by_writer.get(who, []), [positions])


def _misplace(response: Response, reader: Writer) -> None:
    """A misplaced or missing position makes the response blank, unless lost records could explain it."""
    if not response.damaged:
        _flaw(response, reader, Verdict.BLANK)


def _flaw(response: Response, reader: Writer, verdict: Verdict) -> None:
    worsen(response, verdict)
    reader.flaws.setdefault(verdict, reader.writing_from)


def _expose(
    response: Response, reader: Writer | None, source: int, taint: Taint, slots: Ranges, *, direct: bool
) -> None:
    if taint.tenant is None or response.tenant is None:
        worsen(response, Verdict.UNKNOWN)
    else:
        worsen(response, Verdict.CROSSED if taint.tenant == response.tenant else Verdict.EXPOSED)

    exposure = response.exposures.get(source) or response.exposures.setdefault(source, Exposure())
    exposure.direct |= direct
    exposure.slots = union(exposure.slots, slots)
    exposure.tokens = union(exposure.tokens, taint.tokens)
    if taint.adapter:
        exposure.adapter, exposure.owner = taint.adapter, taint.tenant
    if reader:
        own = reader.taints.get(source) or Taint(taint.tenant, reader.writing_from, [])
        since = min(own.since, reader.writing_from)
        reader.taints[source] = Taint(own.tenant, since, union(own.tokens, taint.tokens), taint.adapter)
