"""tenure reproduce."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from tenure.engine.adapters.stored import StoredAdapter
from tenure.engine.audit.custody import load_public_keys
from tenure.engine.audit.questions import Inquiry
from tenure.engine.audit.receipts.documents import Receipt
from tenure.gateway.tenancy.adapters.store import EVERYONE, AdapterStore
from tenure.ops import host
from tenure.ops.commands.access import inquiring
from tenure.ops.commands.flags import AsJson, PublicKeys, with_settings
from tenure.ops.commands.printing import print_json, printable
from tenure.ops.settings import BadSettings, Settings


@with_settings(
    "model", "revision", "device", "dtype", "quantize", "kernels", "instruction_set", "threads", "tensor_parallel"
)
def reproduce(
    settings: Settings,
    request: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="The request's JSON body.")],
    response: Annotated[
        Path, typer.Option(exists=True, dir_okay=False, help="The response's JSON body, or a stream's saved events.")
    ],
    request_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="The response's id, to look it up in the log.")
    ] = None,
    receipt: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="The response's receipt, in place of an id and a log."),
    ] = None,
    adapter: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="The PEFT folder of its adapter, unless the log's database has it."),
    ] = None,
    public_keys: PublicKeys = None,
    as_json: AsJson = False,
) -> None:
    """Run a request again, alone and in fresh pools, and compare. Status 1 unless the response is identical.

    A tenant gives --receipt, and needs nothing else of the server's. The operator gives the id.
    The model and its precision are those that the receipt names. Give their flags only to override that.
    """
    from tenure.engine.adapters.peft import read_peft  # slow to import

    stored = read_peft(adapter) if adapter else None
    bodies = {"request": request.read_bytes(), "response": response.read_bytes()}
    if receipt and request_id is None:
        result = _from_receipt(settings, receipt, public_keys or (), bodies, stored)
    elif request_id is not None and not receipt:
        result = _from_log(settings, request_id.strip(), public_keys or (), bodies, stored)
    else:
        raise BadSettings("Give either --receipt FILE or the response's id, but not both.")
    (print_json if as_json else _show)(result)
    raise typer.Exit(result["result"] != "identical")


def _from_receipt(
    settings: Settings, file: Path, keys: Sequence[Path], bodies: dict[str, bytes], adapter: StoredAdapter | None
) -> dict[str, Any]:
    from tenure.ops.reproduce.reading import read_receipt  # these are slow to import
    from tenure.ops.reproduce.rerun import load_and_rerun

    receipt = read_receipt(file.read_bytes(), load_public_keys(keys))
    return load_and_rerun(settings, receipt, None, **bodies, adapter=adapter) | {"signature_checked": bool(keys)}


def _from_log(
    settings: Settings, request_id: str, keys: Sequence[Path], bodies: dict[str, bytes], adapter: StoredAdapter | None
) -> dict[str, Any]:
    from tenure.engine.audit.receipts.case import find_cases, record_difference
    from tenure.ops.reproduce.rerun import load_and_rerun  # slow to import

    with inquiring(settings, keys) as inquiry:
        [case] = find_cases(inquiry, [request_id])
        adapter = adapter or _stored_adapter(inquiry, case.receipt)
    result = load_and_rerun(settings, case.receipt, case.setup, **bodies, adapter=adapter)
    if result["result"] == "differs":
        with inquiring(settings, keys) as inquiry:
            record_difference(inquiry, case, **host.identity())
        if not case.shows_a_cause:
            kept = (
                "This database is read-only, so that was not recorded" if inquiry.original else "That is now recorded"
            )
            result["explanation"] += f" The log shows no cause. {kept}. Run `tenure models disable`."
    return result


def _stored_adapter(inquiry: Inquiry, receipt: Receipt) -> StoredAdapter | None:
    """The tenant's own copy, or the one for all. None if it has been replaced or removed since."""
    if not (receipt.adapter and inquiry.digests):
        return None
    store = AdapterStore(inquiry.database, inquiry.digests.adapters_key())
    with inquiry.database.read() as connection:
        usable = [each.adapter for each in store.offered(connection) if each.tenant in (receipt.tenant, EVERYONE)]
    if not (found := next((each for each in usable if each.digest == receipt.adapter), None)):
        return None
    with suppress(LookupError):
        return StoredAdapter(store.load(found), found.digest, found.rank)
    return None


def _show(result: dict[str, Any]) -> None:
    print(f"{result['result']}\n\n{printable(result['explanation'])}")
    if "expected_token" in result:
        print(f"Alone, that token is {result['expected_token']!r}. --json gives the whole response as `expected`.")
    if result["result"] in ("identical", "differs"):
        differed = ", and it differed when it was computed again" * (result["recheck"] == "differed")
        print(f"Its verdict is `{printable(result['verdict'])}`{differed}.")
    else:
        print("This clears nothing, and says nothing about whether data leaked.")
    if result.get("signature_checked"):
        print("The receipt's signature is good.")
    elif "signature_checked" in result:
        print("The receipt's signature was not checked. To show that the server issued it, give --public-key.")
