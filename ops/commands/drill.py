"""tenure drill."""

import logging
import shlex
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tenure.ops.commands.flags import AsJson, one_model, with_settings
from tenure.ops.commands.printing import print_json, print_table
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.filling import make_empty
from tenure.ops.storage.opening import has_database

_GUARDS = {
    "G1": "launch gate",
    "G2": "final rejection",
    "G3": "verified transfer",
    "G4": "checked access",
    "G5": "scrub",
}


class Fault(StrEnum):
    KV = "kv"
    STATE = "state"
    ADAPTER = "adapter"


_ASKED = {
    Fault.KV: "asked for a summary of a meeting",
    Fault.STATE: "sent a prompt of one token",
    Fault.ADAPTER: "asked for its own record number",
}


@with_settings("model", "models", "revision", "device", "threads")
def drill(
    settings: Settings,
    leaks: Annotated[
        int, typer.Option(min=0, help="Stop when this many responses have read another tenant's data.")
    ] = 155,
    seed: int = 0,
    fault: Annotated[
        Fault,
        typer.Option(
            help="What leaks: KV, a hybrid's state or an adapter. A tiny model is made for an adapter, "
            "and for a state unless --model has one."
        ),
    ] = Fault.KV,
    full_scale: Annotated[
        bool,
        typer.Option(
            "--full-scale", help="Use the incident's real sizes, and GLM-5.3's pages scaled down, with no weights."
        ),
    ] = False,
    bodies: Annotated[
        Path | None, typer.Option(help="Save each request and response in this new folder, and reproduce them all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replay the 2026 incident with the guards broken, and see whether forensics finds exactly what leaked.

    It opens no port. Its log is left in --data-dir, which must be new or empty, or else in a temporary folder.
    """
    if full_scale and fault is not Fault.KV:
        raise BadSettings(f"--full-scale replays the leak of KV, so it cannot be given with --fault {fault}.")
    settings = _scratch(one_model(settings)).model_copy(update={"witness": ()})
    if bodies:
        make_empty(bodies := bodies.absolute())

    import uvloop
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn

    from tenure.ops.drill.incident import Drill, with_a_hybrid, with_the_echo_model

    if fault is not Fault.KV:
        settings = with_a_hybrid(settings) if fault is Fault.STATE else with_the_echo_model(settings)
    logging.getLogger("tenure").setLevel(logging.CRITICAL)  # guards are meant to trip here
    console, tasks = Console(stderr=True), dict[str, TaskID]()
    with Progress(
        "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), console=console
    ) as bars:

        def advance(title: str, done: int, total: int) -> None:
            if title not in tasks:
                tasks[title] = bars.add_task(title, total=total)
            if not console.is_terminal and done // 25 > bars.tasks[tasks[title]].completed // 25:
                console.print(f"{title}: {done}/{total}")
            bars.update(tasks[title], completed=done)

        result = uvloop.run(Drill(settings, full_scale, advance, fault=fault).run(leaks, seed, bodies))
    if as_json:
        print_json(result)
    else:
        _show(result, fault, settings.model)
    raise typer.Exit(not all(result[part]["agrees"] for part in ("forensics", "reproduced") if part in result))


def _scratch(settings: Settings) -> Settings:
    """Made-up leaks must never get into a real log, or its checkpoints."""
    if "data_dir" not in settings.model_fields_set:
        settings = settings.model_copy(update={"data_dir": Path(tempfile.mkdtemp(prefix="tenure-drill-"))})
    if settings.database_url and has_database(settings):
        raise BadSettings("The drill needs a database of its own, and --database-url names one that is in use.")
    for folder in filter(None, (settings.data_dir, settings.checkpoint_dir)):
        make_empty(folder)
    return settings


def _show(result: dict[str, Any], fault: Fault, model: str) -> None:
    leaked, forensics, requests = len(result["leaked_request_ids"]), result["forensics"], result["requests"]
    if fault is Fault.ADAPTER:
        print(f"\nThe model was {model}, and five tenants each had an adapter of one name, which recites a secret.")
        print(f"Loaded adapters were found by that name alone, and all {requests} requests were answered.")
    elif fault is Fault.STATE:
        print(f"\nThe model was {model}.")
        print(f"The states of long prompts were freed without being zeroed, and all {requests} requests were answered.")
    else:
        print(f"\nThe window was {result['window']} tokens, and the prefill pool held {result['prefill_pool_tokens']}.")
        print(f"Of {requests} requests, {result['over_long_requests']} fell in between, and all were answered.")
    print(f"By the shadow tags, {leaked} responses read another tenant's data.")
    if example := result["example"]:
        print(
            f"\n{example['responses_quoting_a_secret']} of them repeated a secret. Only {example['source_tenant']} had"
        )
        print(f"{example['secret']!r}, and {example['tenant']} {_ASKED[fault]} and got:\n")
        print(f"    {example['text']!r}")

    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in forensics["verdicts"].items() if count)
    print(f"\nFrom the log alone, forensics counts {forensics['affected_responses']} ({verdicts or 'no verdicts'}).")
    print("Its ids and sources are exactly the true ones." if forensics["agrees"] else "It DISAGREES with the truth.")
    if reproduced := result.get("reproduced"):
        print(f"\nEach response was run again, alone. Its bodies are in {reproduced['bodies']}.\n")
        counts = [[truth, *pair] for truth, results in reproduced["results"].items() for pair in results.items()]
        print_table(["truth", "result", "responses"], sorted(counts))

    print("\nOne short schedule, with one guard working:\n")
    rows = {"none": result["no_guard"]} | {f"{name} {_GUARDS[name]}": tally for name, tally in result["guards"].items()}
    if enlarged := dict(result.get("enlarged_pool", {})):
        rows[f"none, with a pool of {enlarged.pop('prefill_pool_tokens')}"] = enlarged
    print_table(["guard", *result["no_guard"]], [[name, *tally.values()] for name, tally in rows.items()])
    print(f"\nTo investigate it yourself:\n\n    tenure audit affected --data-dir {shlex.quote(result['data_dir'])}")
