"""Prints the results of forensic queries as text for a terminal."""

import sys
from collections.abc import Mapping, Sequence
from typing import TextIO

from tenure.engine.audit.questions import Answer
from tenure.engine.audit.records.actions import ModelSetup
from tenure.gateway.reports.notice import gap_text, token_ranges, witnessed_text
from tenure.ops.commands.printing import print_records, print_table, printable

_LISTED = 20


def show_affected(answer: Answer) -> None:
    print(answer["headline"])
    _fields({"verdicts": _counts(answer["verdicts"]), "first": answer["first_at"], "last": answer["last_at"]})
    if any(len(boot["models"]) > 1 for boot in answer["boots"]):
        _section("By model", [{"model": name, "affected_responses": n} for name, n in answer["models"].items()])
    if responses := answer["responses"]:
        _section("Whose data reached whom", answer["flows"])
        _section("Recipients", answer["recipients"], "tenant", "requests", "affected_responses", "first_at", "last_at")
        for recipient in answer["recipients"]:
            if recipient["looks_like_probing"]:
                print(f"This looks like probing by {printable(recipient['tenant'])}: {'; '.join(recipient['signs'])}.")
        _section("Live at the time", [_boot(boot) for boot in answer["boots"] if boot["affected_responses"]])
        _section("Responses", responses[:_LISTED], "request_id", "started_at", "tenant", "source_tenants")
        if len(responses) > _LISTED:
            print(f"... and {len(responses) - _LISTED} more. --json lists them all.")
    if responses or answer["differed_request_ids"]:
        _platforms(answer["boots"])
    _section("Crossed and blank responses that were delivered", answer["faults_by_tenant"])
    _evidence(answer)


def show_found(answer: Answer) -> None:
    print(f"{answer['matches']} requests match: {_counts(answer['verdicts'])}.")
    if answer["read_by_others"]:
        print(f"The data of {answer['read_by_others']} of them was read by other responses.")
    title = "Requests" if len(answer["requests"]) == answer["matches"] else f"The newest {len(answer['requests'])}"
    columns = ["request_id", "started_at", "tenant", "outcome", "prompt_tokens", "delivered_tokens", "verdict"]
    columns += (name for name in ("recheck", "reached_responses") if any(row[name] for row in answer["requests"]))
    _section(title, answer["requests"], *columns)
    _evidence(answer)


def show_request(answer: Answer) -> None:
    if reached := answer["reached"]:
        print(f"This request's data was read by {len(reached)} other responses. Its verdict is only of what it read.")
    if answer["verdict"] in ("unknown", "pending"):
        answer = answer | {"affected": "not known"}
    judgement = "request_id", "verdict", "affected", "recheck"
    course = "tenant", "model", "outcome", "code", "started_at", "ended_at", "prompt_tokens", "delivered_tokens"
    adapter = ["adapter"] if answer["adapter"] else []
    _fields({name: answer[name] for name in (*judgement, *course, *adapter, "key_id", "trace_id")})
    for title, name in (("It read the data of", "sources"), ("Its data was read by", "reached")):
        _section(title, [row | {"source_tokens": _source_tokens(row)} for row in answer[name]])
    _section("Timeline", answer["timeline"])

    def writer(entry: Answer) -> str:
        if entry["writer"] == answer["request_id"]:
            return f"itself ({entry['slots']})"
        return f"{entry['writer']}{' of ' + entry['tenant'] if 'tenant' in entry else ''} ({entry['slots']})"

    pages = [
        page | {"positions": token_ranges([page["positions"]]), "written_by": list(map(writer, page["written_by"]))}
        for page in answer["pages"]
    ]
    _section("Pages read, and who wrote how many of their slots", pages)
    if server := answer["server"]:
        _section("Server", [_boot(server)])
        _platforms([server | {"models": {}} | server["models"].get(answer["model"], {}), *server["worker_boots"]])
    _evidence(answer)


def _source_tokens(row: Answer) -> str | None:
    return None if row.get("source_adapter") else token_ranges(row["source_tokens"])


def show_page(answer: Answer) -> None:
    empty = f"The log shows nobody holding page {answer['page']} of {answer['worker']} in this period."
    print_records(answer["holders"], empty)
    _evidence(answer)


def show_reached(answer: Answer) -> None:
    rows = [
        row | {"tokens": token_ranges(row["tokens"]), "recipients": sorted({to["tenant"] for to in row["recipients"]})}
        for row in answer["requests"]
    ]
    if crossed := answer["crossed_responses"]:
        print(
            f"{crossed} of its responses were crossed: they read other requests of its own. `audit find` lists them.\n"
        )
    nothing = "is known to have reached" if not answer["complete"] else "reached"
    if rows or not answer["adapters"]:
        print_records(rows, f"None of {printable(answer['tenant'])}'s data {nothing} another tenant.")
    adapters = [row | {"recipients": sorted({to["tenant"] for to in row["recipients"]})} for row in answer["adapters"]]
    _section("Its adapters that were used for other tenants", adapters)
    _evidence(answer)


def show_rows(answer: Answer) -> None:
    print_table(answer["columns"], [row.values() for row in answer["rows"]])
    _evidence(answer, sys.stderr)


def show_csv(text: str, answer: Answer) -> None:
    sys.stdout.write(text)
    _evidence(answer, sys.stderr)


def show_verification(answer: Answer) -> None:
    print(f"{answer['records']} records verify." if answer["ok"] else "The log does NOT verify.")
    facts = answer["evidence"] | {"problems": answer["problems"]}
    _evidence({"evidence": facts})


def show_receipt(answer: Answer) -> None:
    print("The signature is good." if answer["ok"] else printable(answer["problem"]))
    for sentence in answer.get("checked", ()):
        print(sentence)
    for sentence in answer.get("not_checked", ()):
        print(printable(f"Not checked: {sentence}"))
    receipt = answer.get("receipt", {})
    hidden = "prefix_digests", "computed_with", "conditions", "vouchers"
    shown = {name: receipt[name] for name in receipt if name not in hidden}
    _fields(shown | (receipt.get("computed_with") or {}))
    if statement := answer.get("statement"):
        reach = {True: "yes", False: "no", None: "not known"}[statement["data_reached_others"]]
        shown = {name: statement[name] for name in ("tenant", "since", "until", "status", "issued_at")}
        shown |= {"verdicts": _counts(statement["verdicts"]), "differed": statement.get("differed_request_ids") or None}
        _fields(shown | {"data_reached_others": reach})
        _section("Cleared", statement["cleared"])
        for gap in statement["evidence"]["uncovered"]:
            print(printable(f"Not covered, so not cleared. {gap_text(gap)}"))
        if witnessed := statement["evidence"].get("witnessed"):  # format 2 did not say
            print("The statement says:", *map(printable, witnessed_text(witnessed)))


def _evidence(answer: Answer, out: TextIO | None = None) -> None:
    facts = answer["evidence"]
    period = f"{facts['since'] or 'the start'} to {facts['until'] or 'the end of the evidence'}"
    covers = "from {from} through {through}".format_map(facts["covers"]) if facts["covers"]["through"] else "no time"
    lines = [f"Evidence: {facts['database']}, whose signatures cover {covers}."]
    if any(gap["responses_may_be_missing"] for gap in facts["uncovered"]):
        lines.append(f"For the period from {period}, it is NOT COMPLETE: any count is a lower bound.")
    elif facts["uncovered"]:
        lines.append(f"For the period from {period}, no record is known to be missing, but not all of it is covered.")
    else:
        lines.append(f"For the period from {period}, it is complete.")
    lines += [f"Not covered, so nobody is cleared. {gap_text(gap)}" for gap in facts["uncovered"]]
    lines += witnessed_text(facts["witnessed"])
    lines += [f"Problem: {problem}" for problem in facts["problems"]]
    lines += [f"Note: {caveat}" for caveat in facts["caveats"]]
    if answer.get("truncated"):
        lines.append(f"Note: only the first {len(answer['rows'])} rows are shown. Raise --limit.")
    print("", *map(printable, lines), sep="\n", file=out)


def _boot(boot: Answer) -> Answer:
    pools = [f"{worker['worker']}: {worker['pool_tokens']}" for worker in boot["workers"]]
    windows = [f"{name}: {model['window']}" for name, model in boot["models"].items()]
    sizes = {"window": windows if len(windows) > 1 else boot["window"], "pool_tokens": pools}
    return {name: boot[name] for name in ("boot", "started_at", "ended_at", "build")} | sizes


def _platforms(boots: Sequence[Answer]) -> None:
    """Boots that ran on the same build and kind of processor share a row."""
    alike: dict[tuple[str, ...], dict[int, None]] = {}
    for boot in boots:
        for setup in boot.get("models", {}).values() or [boot]:
            alike.setdefault(tuple(setup[name] for name in ModelSetup.PLATFORM), {})[boot["boot"]] = None
    rows = [dict(zip(ModelSetup.PLATFORM, key, strict=True)) | {"boots": list(own)} for key, own in alike.items()]
    _section("Builds and processors", rows)


def _counts(verdicts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items() if count) or "none"


def _fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields), default=0)
    for name, value in fields.items():
        if value is not None:
            print(f"  {name:<{width}}  {printable(value)}")


def _section(title: str, rows: list[Answer], *columns: str) -> None:
    if rows:
        print(f"\n{title}\n")
        print_table(columns or list(rows[0]), [[row[name] for name in columns or row] for row in rows])
