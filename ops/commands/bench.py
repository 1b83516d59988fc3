"""tenure bench."""

import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tenure.kernels.shapes import Precision
from tenure.ops.bench import SERVER_SETTINGS
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.workloads import WORKLOADS
from tenure.ops.commands.flags import AsJson, one_model, with_settings
from tenure.ops.commands.printing import print_json, print_table
from tenure.ops.settings import BadSettings, Settings

# Each names a function, and its module too unless _MODULES has another. They are imported only when run.
_OTHERS = (
    *("speculation", "overhead", "detection", "latency", "fairness", "neighbours", "gateway", "footprint"),
    *(
        "hybrids",
        "adapters",
        "forensics",
        "formats",
        "host",
        "ranks",
        "transfer",
        "postgresql",
        "embeddings",
        "offload",
        "proofs",
    ),
)
_MODULES = {"speculation": "race", "gateway": "capacity", "footprint": "capacity"}
_RACED = [*WORKLOADS, "quality"]
_COLUMNS = "chat", "editing", "crowd", "prefill"  # of the table
_NAMES = [*_RACED, *_OTHERS]


@with_settings("models", *SERVER_SETTINGS)
def bench(
    settings: Settings,
    names: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(_NAMES)}, or all. Default: the table against llama.cpp."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure this machine, against llama.cpp if it is installed.

    Logs are written to a temporary folder, inside --data-dir if that is given, and never to a real database.
    """
    wanted = _NAMES if names == ["all"] else names or _RACED
    if unknown := sorted(set(wanted) - set(_NAMES)):
        raise BadSettings(f"There is no benchmark {unknown[0]!r}. There are: {', '.join(_NAMES)}.")
    settings = one_model(settings).model_copy(update={"generation_config": "off"})  # llama.cpp must get the same work
    parent = settings.data_dir if "data_dir" in settings.model_fields_set else None
    if parent:
        parent.mkdir(0o700, parents=True, exist_ok=True)

    # Unless some are named, each precision gets a row of the table.
    rows: dict[Precision | None, list[str]] = {settings.quantize: [name for name in wanted if name in _RACED]}
    if wanted in (_NAMES, _RACED) and not settings.quantize:
        rows["int8"] = rows["int4"] = [*_COLUMNS, "quality"]

    figures = []
    with tempfile.TemporaryDirectory(prefix="tenure-bench-", dir=parent) as folder:
        for figure in _figures(settings, Path(folder), rows, wanted):
            figures.append(figure)
            if not as_json:
                print(figure, flush=True)
    if as_json:
        print_json({"figures": [figure._asdict() | {"met": figure.met} for figure in figures]})
    elif len(rows) > 1:
        _print_ratios({figure.name: figure for figure in figures}, list(rows))


def _print_ratios(figures: dict[str, Figure], precisions: list[Precision | None]) -> None:
    def cell(name: str, first: str, second: str, unit: str) -> str:
        main, beside = figures.get(name + first, figures[name]), figures.get(name + second)
        return main.shown + (f" ({beside.shown}{unit})" if beside else "")

    rows = []
    for precision in precisions:
        own = f"{precision} " if precision else ""
        speeds = [cell(own + name, ", ratio", ", share of the limit", "%") for name in _COLUMNS]
        rows.append([precision or "unquantised", *speeds, cell(f"{own}quality", "", ", llama.cpp", "")])
    kind = "Ratios to llama.cpp" if "chat, ratio" in figures else "Tokens a second"
    print(f"\n{kind}, with the share of the hardware's limit. Speculation can pass that limit.\n")
    print_table(["weights", *_COLUMNS, "KL (llama.cpp's)"], rows)


def _figures(
    settings: Settings, folder: Path, rows: dict[Precision | None, list[str]], wanted: list[str]
) -> Iterator[Figure]:
    from tenure.ops.bench.race import Race

    def scratch(name: str) -> Settings:
        url = settings.database_url if name == "postgresql" else None  # which makes a database of its own there
        return settings.model_copy(
            update={"data_dir": folder / name, "database_url": url, "checkpoint_dir": None, "witness": ()}
        )

    if any(rows.values()):
        yield from Race(scratch("race")).run(rows)
    for name in filter(_OTHERS.__contains__, wanted):
        measure = getattr(importlib.import_module(f"tenure.ops.bench.{_MODULES.get(name, name)}"), name)
        yield from measure(scratch(name))
