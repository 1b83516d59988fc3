"""The commands of `tenure audit` that check and look after the evidence."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from sqlalchemy import true

from tenure.engine.audit.custody import LostPart, accept_losses, rotate_key, take_snapshot
from tenure.gateway.tenancy.adapters.store import sweep
from tenure.ops.commands import answers
from tenure.ops.commands.access import copying, inquiring
from tenure.ops.commands.flags import AsJson, Commands, Partial, PublicKeys, Ray, Reason
from tenure.ops.commands.printing import print_json, print_result
from tenure.ops.host import actor
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import checkpoints_of, home_of, require_no_snapshot
from tenure.ops.storage.opening import open_database, open_home, server_lock
from tenure.verify.documents import opened
from tenure.verify.errors import Refused
from tenure.verify.receipts import check_receipt
from tenure.verify.reports import Report, Trust
from tenure.verify.signatures import Fields
from tenure.verify.statements import check_statement

evidence = Commands()


@evidence.add(settings=["witness"])
def verify(settings: Settings, public_keys: PublicKeys = None, ray: Ray = None, as_json: AsJson = False) -> None:
    """Check every link, archive file, checkpoint and stored verdict, and ask the witnesses. Status 1 if one fails."""
    with inquiring(settings, public_keys, ray) as inquiry:
        answer = inquiry.verify()
    (print_json if as_json else answers.show_verification)(answer)
    raise typer.Exit(not answer["ok"])


@evidence.add()
def snapshot(settings: Settings, folder: Path, partial: Partial = False, as_json: AsJson = False) -> None:
    """Copy the evidence, without secrets, into a new folder that --data-dir can open. The server may be running."""
    with copying(settings, folder) as (inquiry, draft):
        missing = take_snapshot(inquiry, draft, folder, partial=partial)
    result = {"snapshot": str(folder.absolute()), "missing": missing}
    print_result(result, as_json, f"The evidence is in {folder.absolute()}.", *missing)


@evidence.add("rotate-key")
def rotate(settings: Settings, as_json: AsJson = False) -> None:
    """Sign checkpoints and receipts with a new key from now on. Earlier signatures still verify."""
    require_no_snapshot(settings)
    with open_home(settings) as home:
        key_id = rotate_key(home, actor())
    print_result({"key_id": key_id}, as_json, f"The signing key is now {key_id}.")


@evidence.add(settings=("ray", "host", "port"))
def accept_loss(
    settings: Settings,
    parts: Annotated[list[LostPart], typer.Argument(help="The lost parts, as named in the error from `tenure serve`.")],
    reason: Reason = "",
    as_json: AsJson = False,
) -> None:
    """Continue without evidence that cannot be restored. The loss is logged, and later answers state its effect."""
    with (
        open_database(settings, create=LostPart.DATABASE in parts, even_if_lost=True) as database,
        server_lock(settings),
    ):
        costs = accept_losses(home_of(settings, database), parts, actor(), reason)
        if LostPart.DIGEST_KEY in parts:  # no adapter can be decrypted any more
            sweep(database, true())
    result = {"lost": list(dict.fromkeys(parts)), "costs": costs}
    print_result(result, as_json, "The loss is recorded in the log.", *costs)


@evidence.add()
def verify_receipt(
    settings: Settings,
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, allow_dash=True)],
    request: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Also check this JSON body of the request.")
    ] = None,
    response: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Also check this JSON body of the response, or saved stream."),
    ] = None,
    public_keys: PublicKeys = None,
    as_json: AsJson = False,
) -> None:
    """Check a receipt or a statement offline. It needs only a public key. `tenure-verify` checks proofs too."""
    keys = dataclasses.replace(checkpoints_of(settings), pinned_keys=public_keys or ()).public_keys()
    if not keys:
        raise BadSettings("There is no key to check it with. Give --public-key.")
    answer: dict[str, Any] = {}
    try:
        text = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
        fields = opened(text, keys, "receipt", "statement")
        kind = fields["object"].removeprefix("tenure.")
        answer[kind] = {name: value for name, value in fields.items() if name != "signature"}
        report = _report(fields, Trust(signing_keys=keys), request=request, response=response)
        answer = {"ok": True, **answer, "checked": report.checked, "not_checked": report.not_checked}
    except Refused as error:
        answer = {"ok": False, **answer, "problem": f"The signature is good. {error}" if answer else str(error)}
    (print_json if as_json else answers.show_receipt)(answer)
    raise typer.Exit(not answer["ok"])


def _report(fields: Fields, trust: Trust, *, request: Path | None, response: Path | None) -> Report:
    if fields["object"] == "tenure.receipt":
        asked, answered = (file.read_bytes() if file else None for file in (request, response))
        return check_receipt(fields, trust, request=asked, response=answered)
    if request or response:
        raise Refused("A statement binds no request and no response, so neither can be checked against it.")
    return check_statement(fields, trust)
