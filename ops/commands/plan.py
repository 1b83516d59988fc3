"""tenure plan."""

import logging
import re
from typing import Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter

from tenure.gateway.tenancy.readings import require_one_reading, ungrouped
from tenure.ops.commands.flags import AsJson, with_settings
from tenure.ops.commands.printing import print_fields, print_json, print_table
from tenure.ops.settings import BadSettings, Settings

_WEIGHTS = "model", "models", "revision", "device", "dtype", "quantize"
_RANKS = "tensor_parallel", "prefill_tensor_parallel", "decode_tensor_parallel"
_POOLS = "page_size", "max_batch", "context_window", "prefill_pool_tokens", "decode_pool_tokens"
_STATES = "prefill_pool_states", "decode_pool_states"
_TIERS = "offload_memory", "offload_dir", "offload_disk"


@with_settings(*_WEIGHTS, *_RANKS, *_POOLS, *_STATES, *_TIERS, "adapter_pages")
def plan(
    settings: Settings,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Of each device, such as 141GB or 80GiB. They are GPUs unless --device is cpu. "
            "Default: this machine's free memory, for the CPU.",
        ),
    ] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="How many to split it over, as --tensor-parallel.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say what would fit: the weights, the pools and the largest context window. No weights are read.

    The exit status is 1 if a server would refuse to start.
    """
    from tenure.ops.loading import planning

    logging.getLogger("tenure.engine.guards").setLevel(logging.ERROR)  # the plan says the same in its own words
    if devices and devices != settings.tensor_parallel > 1:
        raise BadSettings(f"--devices is {devices} and --tensor-parallel is {settings.tensor_parallel}. Give only one.")
    models = (settings.model_copy(update={"tensor_parallel": devices}) if devices else settings).chosen_models()
    if memory is None and any(own.device == "cuda" for own in models):
        raise BadSettings("With --device cuda, give the memory of one GPU, as in --memory 80GB.")
    plans = planning.plan_all(models, _bytes(memory) if memory else None)
    refusal = next(filter(None, (one["refusal"] for one in plans)), None)
    if as_json:
        print_json(plans[0] | ({"refusal": refusal, "models": plans} if len(plans) > 1 else {}))
    else:
        for number, one in enumerate(plans):
            print("\n" * bool(number), end="")
            _show(one)
    raise typer.Exit(refusal is not None)


def _bytes(size: str) -> int:
    """As in `80`, `80G` and `80Gi`, people leave out the B, or the whole unit when it is gigabytes."""
    mistake = BadSettings(f"--memory is {size!r}. Give a size such as 141GB or 80GiB.")
    # Pydantic reads as far as it can, and would take 1,5GB for one byte.
    if not (typed := re.fullmatch(r"(\d+(?:\.\d*)?) ?([A-Za-z]*)", ungrouped(size.strip()))):
        raise mistake
    unit = typed[2] or ("GB" if float(typed[1]) < 100_000 else "B")
    try:
        require_one_reading(typed[1])
        return TypeAdapter(ByteSize).validate_python(typed[1].rstrip(".") + re.sub(r"(?i)([kmgt]i?)$", r"\1B", unit))
    except ValueError as error:
        raise mistake from error


def _show(result: dict[str, Any]) -> None:
    own, window, kind = result["per_device"], result["model_window"], "GPU" if result["device"] == "cuda" else "CPU"
    name = f"{result['name']}: " * (result["name"] != result["model"])
    precision = " and ".join(filter(None, [result["quantization"], result["dtype"]]))
    whole, part = (f"{size / 1e9:,.1f} GB" for size in (result["weight_bytes"], own["weight_bytes"]))
    fields = {
        "model": f"{name}{result['model']} ({result['family']}, {result['parameters'] / 1e9:,.2f}B parameters)",
        "devices": f"{result['devices']} {kind}, with {own['memory_bytes'] / 1e9:,.1f} GB each",
        "possible ranks": ", ".join(map(str, result["possible_ranks"])),
        "weights": f"{whole} in {precision}, {part} a device",
        "KV of a token": f"{result['kv_bytes_per_token']:,} bytes, {own['kv_bytes_per_token']:,} a device",
        "cache groups": ", ".join(
            group["name"]
            + (f" ({group['window']:,} tokens)" if group["window"] else "")
            + (f" ({group['slot_bytes']:,} bytes a sequence)" if group["rule"] == "state" else "")
            for group in result["cache_groups"]
        ),
        "model's window": f"{window:,} tokens",
    }
    for pool, tier in result["offload"].items():
        fields[f"{pool} pool"] = f"{tier['bytes'] / 1e9:,.1f} GB, for up to {tier['tokens']:,} offloaded tokens"
    print_fields(fields, as_json=False)
    print()
    layouts = {"one server": result, "a cluster, where each worker has its own devices": result["cluster"]}
    rows = [
        [name, *(f"{n:,}" for n in (*x["pool_tokens"].values(), x["largest_window"]))] for name, x in layouts.items()
    ]
    print_table(["in tokens", "prefill pool", "decode pool", "largest window"], rows)
    if any(result["pool_states"].values()):
        print()
        rows = [[name, *(f"{n:,}" for n in x["pool_states"].values())] for name, x in layouts.items()]
        print_table(["in states", "prefill pool", "decode pool"], rows)
    if page_bytes := result["adapter_page_bytes"]:
        print()
        rows = [[name, *(f"{n:,}" for n in x["adapter_pages"].values())] for name, x in layouts.items()]
        print_table(
            [f"in adapters of rank 16, of about {page_bytes / 1e6:,.0f} MB", "prefill pool", "decode pool"], rows
        )
    print()
    if result["refusal"]:
        print(f"A server would refuse to start. {result['refusal']}")
    elif result["largest_window"] < window:
        print(f"The model loads, but its pools are smaller than its window of {window:,} tokens.")
        print(f"One server would advertise at most {result['largest_window']:,}, and refuse any longer request.")
    else:
        print("The model loads, and its whole window fits.")
