"""The command line of `tenure-verify`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .checkpoints import Policy
from .errors import Refused
from .files import saved_text
from .notes import VerifierKey
from .reports import Trust
from .signatures import PublicKeys, pem_keys


class PinnedWitness(NamedTuple):
    key: VerifierKey
    url: str | None


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Trust]:
    """Exits with status 2 after bad usage."""
    parser = argparse.ArgumentParser(
        prog="tenure-verify",
        description="Check what a Tenure server has signed, against keys that you pinned.",
        epilog="The status is 0 if all that was checked holds, 1 if something does not, and 2 after bad usage.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        one.set_defaults(parser=one, public_key=[], witness=[], proof=None)
        is_of_log = name in ("watch", "breach")
        one.add_argument("--log", type=_key, required=is_of_log, metavar="VERIFIER_KEY", help="the log's key")
        if not is_of_log:
            one.add_argument("--public-key", type=_pem, action="append", metavar="PEM", help="a file of signing keys")
        one.add_argument("--witness", type=_witness, action="append", metavar="KEY[@URL]", help="may be repeated")
        one.add_argument("--quorum", type=int, metavar="N", help="how many witnesses must cosign; by default, all")
        one.add_argument("--json", action="store_true", help="print JSON")
        if name != "watch":
            one.add_argument("file", type=_contents, metavar="FILE", help="or - for the standard input")
        return one

    receipt = command("receipt", "Check a receipt, and with it a saved request, response or proof.")
    receipt.add_argument("--proof", type=_contents, metavar="FILE", help="from /v1/receipts/ID/proof")
    receipt.add_argument("--request", type=_contents, metavar="FILE", help="the JSON that you sent")
    receipt.add_argument("--response", type=_contents, metavar="FILE", help="the JSON or the stream that you got")

    statement = command("statement", "Check that a statement has all of your responses, and hides no finding.")
    for flag, meaning in {
        "--receipts": "receipts that it must have, one in each file, or as saved from /v1/receipts",
        "--ids": "the ids of responses that it must have, one on each line",
        "--earlier": "earlier statements, from which it must have dropped nothing",
    }.items():
        statement.add_argument(
            flag, type=_contents, nargs="+", action="extend", default=[], metavar="FILE", help=meaning
        )

    command("notice", "Check the signature of a notice, in Markdown or in JSON.")
    command("breach", "Check a proof of a fork, a rollback or a removed entry, which `watch` has kept.")

    watch = command("watch", "Follow a server's log, and keep proof if it ever forks or loses something.")
    watch.add_argument("url", type=_url, metavar="URL", help="the server, such as https://llm.example.com")
    watch.add_argument("--state", type=Path, default=Path("tenure-watch"), metavar="DIR", help="default: %(default)s")
    watch.add_argument("--api-key", metavar="KEY", help="a tenant's, to open every leaf; default: $TENURE_API_KEY")
    watch.add_argument("--interval", type=_seconds, default=60, metavar="SECONDS", help="default: %(default)s")
    watch.add_argument("--once", action="store_true", help="look once, and exit")

    arguments = parser.parse_args(argv)
    try:
        return arguments, _trust(arguments)
    except Refused as error:
        raise SystemExit(arguments.parser.error(str(error))) from error


def _trust(arguments: argparse.Namespace) -> Trust:
    witnesses = frozenset(witness.key for witness in arguments.witness)
    signing_keys = {name: key for keys in arguments.public_key for name, key in keys.items()}
    if not arguments.log:
        if witnesses or arguments.quorum is not None or arguments.proof is not None:
            raise Refused("A proof and its witnesses can be checked only against the log's key. Give --log.")
        if not signing_keys:
            raise Refused("There is no key to check it with. Give --log or --public-key.")
        return Trust(None, signing_keys)
    quorum = len(witnesses) if arguments.quorum is None else arguments.quorum
    if witnesses and quorum < 1:
        raise Refused("The quorum must be at least 1. To require no witness, leave out --witness.")
    return Trust(Policy(arguments.log, witnesses, quorum), signing_keys)


def _contents(name: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{name!r} cannot be read: {error.strerror}.") from error


def _pem(name: str) -> PublicKeys:
    try:
        return pem_keys(saved_text(_contents(name)).encode(), repr(name))
    except Refused as error:
        raise argparse.ArgumentTypeError(error) from error


def _key(text: str) -> VerifierKey:
    try:
        return VerifierKey.parse(text)
    except Refused as error:
        raise argparse.ArgumentTypeError(error) from error


def _witness(text: str) -> PinnedWitness:
    """A key's name may have an @ in it, but nothing after the name can."""
    name, plus, rest = text.partition("+")
    key, at, url = rest.partition("@")
    return PinnedWitness(_key(name + plus + key), _url(url) if at else None)


def _url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{text!r} does not begin with http:// or https://.")
    return text.rstrip("/")


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) <= 86_400:
        raise argparse.ArgumentTypeError("It must be more than 0, and at most 86400.")
    return seconds
