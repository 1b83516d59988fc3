"""Says what a thing is that was given as a model and cannot be loaded, and what to do about it.

It goes by the names of files, so a folder and a hub repository get the same answers.
"""

from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import PurePosixPath

_ARCHIVES = ".zip", ".tar", ".gz", ".tgz", ".xz", ".zst"
_GGUF = (
    "in llama.cpp's GGUF format, which Tenure does not read. Give the safetensors model that it was made from. "
    "To save memory, add --quantize int8 or int4."
)
_ADD_OR_MERGE = (
    "Serve its base model, and give the adapter to a tenant with `tenure adapters add TENANT NAME FOLDER`. Or merge it "
    "into that model, with PEFT's merge_and_unload(), Unsloth's save_pretrained_merged() or `axolotl merge-lora`."
)
# Each row has patterns for the names of weights that cannot be loaded, and what such weights are. The first fit counts.
_OTHER_WEIGHTS = (
    (
        ("pytorch_model*.bin", "pytorch_model*.bin.index.json"),
        "Its weights are pickled, and Tenure reads only safetensors, since a pickle can run code. "
        "If you trust them, load the model with transformers, and call save_pretrained(FOLDER).",
    ),
    (
        ("*.distcp", "pytorch_model_fsdp*"),
        "It is a sharded checkpoint of FSDP. Join the shards with `accelerate merge-weights`.",
    ),
    (
        ("zero_to_fp32.py", "global_step*/*"),
        "It is a checkpoint of DeepSpeed. Join the shards with its zero_to_fp32.py, and give --safe_serialization.",
    ),
    (
        ("consolidated*.safetensors", "consolidated*.pth"),
        "It is in Mistral's or Meta's own format. Use the release for transformers, which has model*.safetensors.",
    ),
    (("*.gguf",), f"Its weights are {_GGUF}"),
    (("*.onnx",), "Its weights are in ONNX's format. Give the safetensors model that they were exported from."),
)


def of_a_file(name: str) -> str:
    if name.lower().endswith(".gguf"):
        return f"{name} is a file {_GGUF}"
    if name.lower().endswith(_ARCHIVES):
        return f"{name} is an archive. Unpack it, and give the folder that has config.json."
    return f"{name} is a file. Give the folder that has the model's config.json, tokenizer and safetensors weights."


def of_an_adapter(name: str, base: object, listing: Collection[str]) -> str:
    advice = _models_inside(listing, "model*.safetensors") or _ADD_OR_MERGE
    return f"{name} is an adapter for {base or 'another model'}, such as LoRA makes, and not a whole model. {advice}"


def of_missing_config(listing: Collection[str]) -> str:
    if found := _models_inside(listing, "config.json") or _other_weights(listing):
        return found
    if adapters := _folders_with(listing, "adapter_config.json"):
        return f"It has only adapters, in {adapters}. {_ADD_OR_MERGE}"
    if any(name.endswith(".safetensors") for name in listing):
        return "If it is a fine-tuned model, copy that file from its base model."
    return "It is not a model as transformers saves one. Give a folder that save_pretrained() wrote, or a hub name."


def of_missing_weights(listing: Collection[str]) -> str:
    if found := _other_weights(listing) or _models_inside(listing, "model*.safetensors"):
        return found
    if misnamed := sorted(name for name in listing if name.endswith(".safetensors")):
        return f"It has {misnamed[0]}. If that holds the whole model, rename it to model.safetensors."
    return "Save the trained model there with save_pretrained(FOLDER), or copy its weights in."


def of_missing_tokenizer(listing: Collection[str]) -> str:
    if older := sorted({"tokenizer.model", "vocab.json", "tekken.json"}.intersection(listing)):
        return (
            f"Its tokenizer is only in another form, {older[0]}. Convert it with transformers: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
        )
    return (
        "Its tokenizer was not saved with it. Call tokenizer.save_pretrained(FOLDER), or copy tokenizer.json, "
        "tokenizer_config.json and any chat_template.jinja from its base model."
    )


def _other_weights(listing: Collection[str]) -> str | None:
    for patterns, advice in _OTHER_WEIGHTS:
        if any(fnmatch(name.lower(), pattern) for name in listing for pattern in patterns):
            return advice
    return None


def _models_inside(listing: Collection[str], pattern: str) -> str | None:
    folders = _folders_with(listing, pattern)
    return f"Give one of the folders inside it that has a model: {folders}." if folders else None


def _folders_with(listing: Collection[str], pattern: str) -> str:
    found = {str(path.parent) for path in map(PurePosixPath, listing) if fnmatch(path.name, pattern)}
    folders = [folder for folder in found if not folder.startswith(".")]  # neither the top one, nor a hidden one
    return ", ".join(sorted(folders, key=lambda folder: (len(folder), folder)))  # checkpoint-900, checkpoint-1000
