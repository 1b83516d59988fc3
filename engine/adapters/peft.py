"""Turns a folder that PEFT saved into an adapter's stored bytes, or says why it cannot be served."""

import math
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from tenure.engine.adapters.head import head_digest
from tenure.engine.adapters.matching import ModuleSettings, settings_of
from tenure.engine.adapters.peft_config import MERGE, PeftConfig
from tenure.engine.adapters.stored import MOST_RANK, AdapterContent, AdapterError, Factor, LayerUpdate, StoredAdapter
from tenure.engine.adapters.tensors import FileTensor, tensors_in
from tenure.engine.tensor_names import OTHER_MODELS, name_before_training, unwrapped_name

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MOST_NUMBERS = 1 << 31  # rank 128 on every layer of a model of 70 billion weights has fewer
_MOST_SIDE = 1 << 20  # the inputs or outputs of one layer
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.default)?\.weight")
_HEAD_COPIES = "lm_head.base_layer.weight", "lm_head.weight"
_REFUSED = {
    "lora_magnitude_vector": "belongs to DoRA",
    "lora_embedding_|embed_tokens|embeddings|trainable_tokens": "changes the embeddings",
    r"\.bias$": "is a bias",
    "": "is not one of LoRA's two matrices",
}


def read_peft(folder: Path) -> StoredAdapter:
    """Whether it fits a model is for `AdaptableLayers.check` to say."""
    try:
        _require_files(folder)
        return _content(PeftConfig.read(folder / _CONFIG), tensors_in(folder / _WEIGHTS)).stored()
    except OSError as error:
        raise AdapterError(f"{error.filename or folder} cannot be read: {error.strerror}.") from error
    except re.error as error:
        raise AdapterError(f"{folder / _CONFIG} has a pattern that is no regular expression: {error}.") from error


def _require_files(folder: Path) -> None:
    if not folder.is_dir():
        raise AdapterError(f"{folder} is not a folder. Give the one that holds {_CONFIG} and {_WEIGHTS}.")
    if not (folder / _CONFIG).is_file():
        advice = "Give the folder that PEFT's save_pretrained() wrote."
        if inner := sorted(folder.glob(f"*/{_CONFIG}")):
            advice = f"Give one of the folders in it, such as {inner[-1].parent}."
        elif (folder / "config.json").is_file():
            advice = "It holds a whole model, which --model serves."
        raise AdapterError(f"{folder} has no {_CONFIG}. {advice}")
    if (folder / _WEIGHTS).is_file():
        return
    if (folder / "adapter_model.bin").exists():
        raise AdapterError(
            f"{folder} has only adapter_model.bin, a pickle, which could run code when it is read. "
            "Save the adapter again with safe_serialization=True."
        )
    raise AdapterError(f"{folder} has no {_WEIGHTS}.")


def _content(config: PeftConfig, tensors: list[FileTensor]) -> AdapterContent:
    factors: dict[str, dict[str, FileTensor]] = defaultdict(dict)  # by the module's name in training, and A or B
    head = None
    for tensor in tensors:
        name = name_before_training(tensor.name)
        if name.startswith(OTHER_MODELS):  # no answer to a text depends on it
            continue
        if (found := _FACTOR.fullmatch(name)) and found["side"] not in factors[found["module"]]:
            factors[found["module"]][found["side"]] = tensor
        elif unwrapped_name(name) in _HEAD_COPIES and not head:
            head = head_digest(tensor.chunks())
        else:
            reason = next(reason for pattern, reason in _REFUSED.items() if re.search(pattern, name))
            raise AdapterError(f"The adapter's tensor {name} {reason}, which Tenure does not support. {MERGE}")
    if not factors:
        raise AdapterError(
            "The adapter changes no layer of a language model. If it was trained with DeepSpeed's ZeRO-3 or FSDP, "
            "gather its weights and save it again."
        )
    if sum(math.prod(tensor.shape) for both in factors.values() for tensor in both.values()) > _MOST_NUMBERS:
        raise AdapterError(
            f"The adapter has more than {_MOST_NUMBERS:,} numbers, which is the most that can be served."
        )
    updates = map(_update, factors, factors.values(), settings_of(config, list(factors)))
    return AdapterContent(tuple(sorted(updates, key=lambda update: update.name)), head)


def _update(module: str, factors: dict[str, FileTensor], settings: ModuleSettings) -> LayerUpdate:
    if lacking := {"A", "B"} - factors.keys():
        raise AdapterError(f"The adapter lacks {module}.lora_{lacking.pop()}.weight.")
    if not settings.is_targeted:
        raise AdapterError(
            f"The adapter has tensors for {module}, which the target_modules, exclude_modules or layers_to_transform "
            f"of its {_CONFIG} leave out. The two files are not from one training."
        )
    a, b, rank = factors["A"], factors["B"], settings.rank
    if 0 in a.shape or 0 in b.shape:
        raise AdapterError(
            f"The adapter's tensors for {module} are empty, as when DeepSpeed's ZeRO-3 or FSDP saves them without "
            "gathering them. Gather the weights, and save them again."
        )
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise AdapterError(f"The adapter changes {module}, which is not a linear layer. {MERGE}")
    if not a.shape[0] == b.shape[1] == rank:
        raise AdapterError(
            f"The adapter's matrices for {module} have the shapes {a.shape} and {b.shape}, but {_CONFIG} gives it "
            f"rank {rank}."
        )
    if rank > MOST_RANK:
        raise AdapterError(f"The adapter's {module} has rank {rank}, and the most that can be served is {MOST_RANK}.")
    if (side := max(a.shape[1], b.shape[0])) > _MOST_SIDE:
        raise AdapterError(f"The adapter's {module} has {side:,} inputs or outputs, which is more than any model has.")
    if not abs(settings.scale) <= np.finfo(np.float32).max.item():
        raise AdapterError(f"The adapter's lora_alpha for {module} is not a finite number.")
    return LayerUpdate(
        name=unwrapped_name(f"{module}.").removesuffix("."),
        inputs=a.shape[1],
        outputs=b.shape[0],
        rank=rank,
        scale=float(np.float32(settings.scale)),
        a=_factor(a),
        b=_factor(b),
    )


def _factor(tensor: FileTensor) -> Factor:
    values = np.concatenate(list(tensor.chunks()))
    if not np.isfinite(values).all():
        raise AdapterError(f"The adapter's tensor {tensor.name} holds NaN or infinity, so its training diverged.")
    lower, upper = values.view(np.uint16).reshape(-1, 2).T
    return (
        Factor("float32", memoryview(values.tobytes()))
        if lower.any()
        else Factor("bfloat16", memoryview(upper.tobytes()))
    )
