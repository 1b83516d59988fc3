"""tenure check."""

import asyncio
from typing import Annotated

import typer

from tenure.ops.check.findings import Finding, ResultKind
from tenure.ops.commands.flags import AsJson, with_settings
from tenure.ops.commands.printing import print_result, printable
from tenure.ops.settings import Settings


@with_settings()
def check(
    settings: Settings,
    url: Annotated[str, typer.Option(help="The server, such as http://127.0.0.1:8000. For Tenure, its tenant port.")],
    api_key: Annotated[
        str | None, typer.Option(envvar="TENURE_API_KEY", help="A tenant's key, if the server needs one.")
    ] = None,
    neighbour_key: Annotated[
        str | None, typer.Option(envvar="TENURE_NEIGHBOUR_KEY", help="A second tenant's key.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model to test, if the server lists several.")] = None,
    context_window: Annotated[
        int | None, typer.Option(min=1, help="The tokens that one request may hold, if the server does not state it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Test the isolation of Tenure, or of any OpenAI-compatible server. Use it only on a deployment that is your own.

    It sends prompts of lengths up to and over the context window, alone and beside other traffic.
    """
    from tenure.ops.check.launch import launch_test  # aiohttp is slow to import

    def progress(finding: Finding) -> None:
        if not as_json:
            passed = finding.kind is ResultKind.PASSED
            line = f"{'ok' if passed else 'note' if finding.ok else 'FAILED':8}{finding.check}"
            line += "" if passed else f" ({finding.kind})"
            print(printable(f"{line}: {finding.detail}" if finding.detail else line), flush=True)

    result = asyncio.run(launch_test(url, api_key, neighbour_key, progress, model=model, window=context_window))
    passed = "It passed, as far as it could be tested." if result["untested"] else "It passed."
    print_result(result, as_json, "", passed if result["ok"] else "It FAILED.", *map(printable, result["untested"]))
    raise typer.Exit(not result["ok"])
