"""Runs a command of `tenure-verify`, and prints what it found."""

import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

from .arguments import parse
from .breaches import Breached, check_breach, read_breach
from .checkpoints import Policy
from .documents import opened
from .errors import Refused
from .files import saved_text, without_repeats
from .memory import Memory, keep_breach
from .notices import check_notice, open_notice
from .receipts import check_receipt
from .remote import Unanswered, WatchedServer
from .reports import Report, Trust
from .signatures import Fields
from .statements import check_statement
from .watching import Watcher

_SHOWN = (
    *("tenant", "request_id", "model", "outcome", "verdict", "recheck", "started_at"),
    *("since", "until", "status", "verdicts", "data_reached_others", "issued_at"),
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments, trust = parse(argv)
    if arguments.command == "watch" and trust.policy:
        return _watch(arguments, trust.policy)
    answer = _answer(arguments, trust)
    _show(answer, as_json=arguments.json)
    return 0 if answer["ok"] else 1


def _answer(arguments: Namespace, trust: Trust) -> Fields:
    kind = arguments.command
    try:
        if kind == "breach" and trust.policy:
            return {"ok": True, **asdict(check_breach(read_breach(arguments.file), trust.policy))}
        fields = open_notice(arguments.file, trust) if kind == "notice" else opened(arguments.file, trust.keys, kind)
        report = _check(arguments, fields, trust)
    except Refused as error:
        return {"ok": False, "problem": str(error)}
    report.checked.insert(0, "The signature is good.")
    return {"ok": True, **asdict(report), kind: {name: fields[name] for name in fields if name != "proof"}}


def _check(arguments: Namespace, fields: Fields, trust: Trust) -> Report:
    if arguments.command == "notice":
        return check_notice(trust)
    if arguments.command == "receipt":
        return check_receipt(
            fields, trust, proof=arguments.proof, request=arguments.request, response=arguments.response
        )
    try:
        request_ids = [name for saved in arguments.ids for name in saved_text(saved).split()]
        receipts = [text for saved in arguments.receipts for text in _receipts_in(saved)]
    except (ValueError, RecursionError) as error:
        raise Refused(f"A file of your receipts or ids cannot be read: {error}.") from error
    return check_statement(
        fields,
        trust,
        receipts=[opened(text, trust.keys, "receipt") for text in receipts],
        request_ids=request_ids,
        earlier=[opened(saved, trust.keys, "statement") for saved in arguments.earlier],
    )


def _receipts_in(saved: bytes) -> list[str]:
    """Takes one receipt, a JSON list of them, a page of /v1/receipts, or one receipt on each line."""
    try:
        whole = json.loads(saved, object_pairs_hook=without_repeats)
    except json.JSONDecodeError:
        return saved_text(saved).strip().split("\n")
    listed = whole.get("data", whole) if isinstance(whole, dict) else whole
    return list(map(json.dumps, listed if isinstance(listed, list) else [listed]))


def _watch(arguments: Namespace, policy: Policy) -> int:
    """Goes on while the server or a witness is merely down. After the first look, it prints only what is new."""
    server = WatchedServer(arguments.url, arguments.api_key or os.environ.get("TENURE_API_KEY"))
    witness_urls = {witness.key: witness.url for witness in arguments.witness if witness.url}
    try:
        watcher = Watcher(server, policy, witness_urls, arguments.state, Memory.load(arguments.state, policy.log))
        shown: Fields = {}
        while True:
            answer, is_at_fault = _look(watcher)
            if not shown or answer["findings"] or answer.get("problem") != shown.get("problem"):
                _show(shown := answer, as_json=arguments.json)
            watcher.memory.save(watcher.folder)  # after printing, so that a crash cannot lose a finding
            if is_at_fault or arguments.once:
                return 0 if answer["ok"] else 1
            time.sleep(arguments.interval)
    except (Refused, OSError) as error:
        _show({"ok": False, "problem": str(error)}, as_json=arguments.json)
        return 1
    except KeyboardInterrupt:
        return 1 if arguments.once else 0


def _look(watcher: Watcher) -> tuple[Fields, bool]:
    """Also returns whether the log is at fault."""
    report = Report()
    try:
        watcher.look(report)
    except Breached as error:
        file = keep_breach(watcher.folder, error.breach)
        problem = f"{error} What it signed is kept in {file}, which `tenure-verify breach` checks."
        return {"ok": False, "problem": problem, "breach": str(file), **asdict(report)}, True
    except (Refused, Unanswered) as error:
        return {"ok": False, "problem": str(error), "breach": None, **asdict(report)}, isinstance(error, Refused)
    return {"ok": True, "breach": None, **asdict(report)}, False


def _show(answer: Fields, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(answer), flush=True)
        return
    document = answer.get("receipt") or answer.get("statement") or answer.get("notice") or {}
    lines = [f"{name}: {json.dumps(document[name], ensure_ascii=False)}" for name in _SHOWN if name in document]
    for label, name in ("Checked", "checked"), ("Not checked", "not_checked"), ("FINDING", "findings"):
        lines += [f"{label}: {sentence}" for sentence in answer.get(name, ())]
    lines.append("Verified, as far as it was checked." if answer["ok"] else f"FAILED: {answer['problem']}")
    for line in lines:  # a file's own text must not be able to begin a line, or to move the terminal's cursor
        escaped = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
        encoding = sys.stdout.encoding or "utf-8"
        print(escaped.encode(encoding, "backslashreplace").decode(encoding), flush=True)
