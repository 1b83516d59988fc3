"""tenure reproduce."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tenure.ops import host
from tenure.ops.commands.access import inquiring
from tenure.ops.commands.flags import AsJson, with_settings
from tenure.ops.commands.printing import print_json, printable
from tenure.ops.settings import Settings

_SHOWN_BY_THE_LOG = "exposed", "crossed", "blank"


@with_settings(
    "model", "revision", "device", "dtype", "quantize", "kernels", "instruction_set", "threads", "tensor_parallel"
)
def reproduce(
    settings: Settings,
    request_id: Annotated[str, typer.Argument(metavar="ID", help="The response's id.")],
    request: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="The request's JSON body.")],
    response: Annotated[
        Path, typer.Option(exists=True, dir_okay=False, help="The response's JSON body, or a stream's saved events.")
    ],
    as_json: AsJson = False,
) -> None:
    """Run a request again, alone and in fresh pools, and compare. Status 1 unless the response is identical.

    The model and its precision are those that the server logged. Give their flags only to override that.
    """
    from tenure.engine.audit.receipts.case import find_cases, record_difference
    from tenure.ops.reproduce.rerun import load_and_rerun  # slow to import

    with inquiring(settings, None) as inquiry:
        [case] = find_cases(inquiry, [request_id.strip()])
    result = load_and_rerun(settings, case, request.read_bytes(), response.read_bytes())
    if result["result"] == "differs" and result["verdict"] not in _SHOWN_BY_THE_LOG:
        with inquiring(settings, None) as inquiry:
            record_difference(inquiry, case, **host.identity())
        kept = "This database is read-only, so that was not recorded" if inquiry.original else "That is now recorded"
        result["explanation"] += f" The log shows no cause. {kept}. Run `tenure models disable`."
    (print_json if as_json else _show)(result)
    raise typer.Exit(result["result"] != "identical")


def _show(result: dict[str, Any]) -> None:
    print(f"{result['result']}\n\n{printable(result['explanation'])}")
    if "expected_token" in result:
        print(f"Alone, that token is {result['expected_token']!r}. --json gives the whole response as `expected`.")
    if result["result"] in ("identical", "differs"):
        print(f"The log's verdict was `{result['verdict']}`.")
    else:
        print("This says nothing about whether data leaked.")
