"""What `tenure reproduce` can find, each with its explanation. docs/forensics.md describes the fields."""

from collections.abc import Mapping, Sequence

from tenure.engine.adapters.stored import StoredAdapter
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.records.actions import ComputedWith, ModelSetup
from tenure.gateway.protocols.answering import Json

# The parts of a model, each with the fields of `ComputedWith` that name it.
FINGERPRINT_PARTS = {
    "weights": ("weights",),
    "settings": ("settings",),
    "precision": ("dtype", "quantize", "quantization"),
    "arithmetic": ("arithmetic",),
}
TEXT_PARTS = {"tokenizer": ("tokenizer",), "template": ("template",), "end_tokens": ("end_tokens",)}


def result_of(receipt: Receipt, result: str, explanation: str, **more: object) -> Json:
    """A response that differs is `clean` no longer, whatever its receipt said."""
    differs = result == "differs"
    return {
        "result": result,
        "explanation": explanation,
        "compared": None,
        "first_difference": None,
        "differing_parts": [],
        "request_id": receipt.request_id,
        "verdict": "unknown" if differs and receipt.verdict in ("clean", "pending") else receipt.verdict,
        "recheck": "differed" if differs else receipt.recheck,
        **more,
    }


def differing(parts: Mapping[str, Sequence[str]], named: ComputedWith, own: ComputedWith) -> dict[str, str]:
    """Those of `parts` that this machine does not have as the receipt names them, each with a sentence that says so."""
    found = {}
    for part, fields in parts.items():
        if field := next((field for field in fields if getattr(named, field) != getattr(own, field)), None):
            there, here = (getattr(model, field) or "none" for model in (named, own))
            label = part if field == part else f"{part} ({field})"
            found[part] = f"For the {label.replace('_', ' ')}, the receipt has {there}, and this machine has {here}."
    return found


def other_fingerprint(receipt: Receipt, parts: dict[str, str], before: Sequence[str] = (), **more: object) -> Json:
    explanation = " ".join([*before, *parts.values()])
    return result_of(receipt, "other_fingerprint", explanation, differing_parts=list(parts), **more)


def of_other_adapter(receipt: Receipt, adapter: StoredAdapter | None) -> Json | None:
    """Returns None if `adapter` is the one that the receipt names."""
    if receipt.adapter == (adapter.digest if adapter else None):
        return None
    if not adapter:
        problem = (
            f"It was computed with the adapter {receipt.adapter}, which is not at hand. Give the PEFT folder that it "
            "was added from with --adapter."
        )
    elif not receipt.adapter:
        problem = "It was computed with no adapter, so leave out --adapter."
    else:
        problem = f"It was computed with the adapter {receipt.adapter}, and --adapter is another, {adapter.digest}."
    return other_fingerprint(receipt, {"adapter": problem})


def of_format_2(receipt: Receipt, setup: ModelSetup | None) -> Json:
    """`setup` is what the log has of the server that answered, if the log is at hand."""
    if setup:
        model = setup.settings.get("model", receipt.model) + f" at the commit {setup.revision}" * bool(setup.revision)
        precision = " with ".join(filter(None, (setup.dtype, setup.quantization)))
        needed = (
            f"That takes the build {setup.build}, the kernels {setup.kernels}, and {model} in {precision}. It also "
            "takes the release of torch that the server had, on the same kind of processor. The log names neither, "
            f"but with all of those the fingerprint is {receipt.fingerprint}."
        )
    else:
        needed = (
            "Only the operator can do that, with the very build, compiled kernels, instruction set and release of "
            f"torch that gave the fingerprint {receipt.fingerprint}. Given this response's id, `tenure reproduce` "
            "tells the operator what the log has of those."
        )
    explanation = (
        "It was served by format 2, whose bits depend on the build and the machine, so only that release's "
        f"`tenure reproduce` can compute it again, from a backup that was taken before the upgrade. {needed}"
    )
    return other_fingerprint(receipt, {"arithmetic": explanation})
