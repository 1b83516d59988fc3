"""What a server prints when it is ready."""

import json
import shlex
import shutil
import sys

from msgspec.structs import asdict

from tenure.engine.api import ADAPTER_PAGE_RANK, Task
from tenure.engine.assembly import ModelRuntime
from tenure.engine.audit import control
from tenure.engine.audit.receipts.bindings import SamplingDefaults
from tenure.engine.audit.records.facts import ADAPTER_GROUP
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.generation.service import Service
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.keys import Role
from tenure.ops.host import actor
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.offload import folder_of
from tenure.ops.loading.remote import Remote
from tenure.ops.serving.server import Parts

_QUESTION = "What is the capital of France?"
_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    "generate": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "stream": True},
    ),
    "embed": ("/v1/embeddings", {"input": _QUESTION}),
    "rerank": ("/v1/rerank", {"query": _QUESTION, "documents": ["Rome is in Italy.", "Paris is France's capital."]}),
}


def show(parts: Parts, service: Service, url: str, admin_url: str, quickstart: bool) -> None:
    blocks = [_model_rows(parts, *pair) for pair in zip(service.models, parts.loaded, strict=True)]
    blocks[-1] |= {"audit log": str(parts.database), "admin": admin_url, "console": f"{admin_url}/console"}
    if witnesses := parts.settings.witnesses:
        blocks[-1]["witnesses"] = ", ".join(witness.name for witness in witnesses)
    lines = [line for rows in blocks for line in ("", *_aligned(rows))]
    keys = _keys(parts, service.models.find(), url, quickstart)
    print("\n".join([*lines, "", *keys, f"Tenure is ready at {url}"]), flush=True)


def _model_rows(parts: Parts, model: ServedModel, loaded: Loaded[ModelRuntime | Remote]) -> dict[str, str]:
    precision = " and ".join(filter(None, [loaded.quantization, loaded.dtype]))
    rows = {"model": f"{model.name} ({precision})"} | ({"revision": loaded.commit} if loaded.commit else {})
    rows |= {"aliases": ", ".join(model.aliases)} if model.aliases else {}
    rows |= {"kernels": loaded.kernels} | ({"drafts from": loaded.drafts} if loaded.drafts else {})
    if own := sorted(asdict(model.sampling_defaults).items() - asdict(SamplingDefaults()).items()):
        rows["sampling"] = ", ".join(f"{name} {value:g}" for name, value in own) + " (from generation_config.json)"
    for worker in model.engine.workers():
        pages = sum(worker.pages.values())
        tokens = pages * worker.page_size
        _, *groups = ((name, census) for name, census in worker.cache_groups.items() if name != ADAPTER_GROUP)
        others = "".join(f"{sum(census.values())} for {name}, " for name, census in groups)
        rows[worker.name if parts.settings.ray else f"{worker.pool} pool"] = (
            f"{tokens} tokens ({pages} pages of {worker.page_size}, {others}{worker.pool_bytes / 1e6:.0f} MB)"
        )
        for pool, tier in worker.tiers.items():
            place = f"in {folder_of(parts.settings)}, encrypted" if pool == "disk" else "of memory"
            whose = "for each prefill worker" if parts.settings.ray else "for all models" * bool(model.label)
            rows[f"{pool} pool"] = ", ".join(filter(None, [f"{tier.size_bytes / 1e6:,.0f} MB {place}", whose]))
    pools = [worker.cache_groups.get(ADAPTER_GROUP, {}) for worker in model.engine.workers()]
    if room := min((sum(census.values()) for census in pools), default=0):
        rows["adapters"] = f"{room} of rank {ADAPTER_PAGE_RANK} can be loaded at a time"
    return rows | {"window": f"{model.engine.window} tokens"}


def _keys(parts: Parts, model: ServedModel, url: str, quickstart: bool) -> list[str]:
    with control.change(parts.database, actor()) as change:
        tenants = accounts.list_tenants(change.connection)
        if tenants:
            hint = ["For a new key:", "", _command(parts, "keys", "create", tenants[0]["tenant"]), ""]
            return hint if quickstart else []
        if not quickstart:
            command = _command(parts, "tenants", "create", "NAME")
            return ["There is no tenant yet. To create one, with its key:", "", command, ""]
        key = accounts.create_tenant(change, "default").api_key
        admin_key = accounts.create_admin(change, "admin", Role.OPERATOR).api_key

    path, fields = _EXAMPLES[model.task]
    body = json.dumps({"model": model.name, **fields})
    headers = ["-H", f"Authorization: Bearer {key}", "-H", "Content-Type: application/json"]
    curl = shlex.join(["curl", "-N", f"{url}{path}", *headers, "-d", body])
    rows = _aligned({"tenant key": key, "admin key": admin_key})
    return [*rows, "", "These keys are shown only once. Try:", "", curl, ""]


def _aligned(rows: dict[str, str]) -> list[str]:
    return [f"  {name:<14}{value}" for name, value in rows.items()]


def _command(parts: Parts, *words: str) -> str:
    program = "tenure" if shutil.which("tenure") else sys.argv[0]
    database = ["--database-url", "URL"] if parts.settings.database_url else []
    return shlex.join([program, *words, "--data-dir", str(parts.settings.data_dir), *database])
