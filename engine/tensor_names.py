"""What training, and a model for images or sound, add to the names of a language model's tensors."""

import re

_ENCODERS = (
    "visual",
    "vision_tower",
    "audio_tower",
    "multi_modal_projector",
    "embed_vision",
    "embed_audio",
    "vision_embedder",
)
# The tensors that no answer to a text depends on begin with one of these. A model under `mtp` only drafts.
OTHER_MODELS = tuple(f"{prefix}{name}." for name in (*_ENCODERS, "mtp") for prefix in ("", "model."))
_PREFIX = re.compile(r"^(?:model\.)?language_model\.(?:model\.)?(lm_head\.)?")
# Training wraps a model in torch.compile, DDP, FSDP, activation checkpointing or PEFT, and each adds to its names.
_TRAINING = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+|(_orig_mod|_\w+_wrapped_module)\.")


def name_before_training(tensor: str) -> str:
    return _TRAINING.sub("", tensor)


def unwrapped_name(tensor: str) -> str:
    """The name that a tensor of the language model would have without a wrapper."""
    return _PREFIX.sub(lambda found: found[1] or "model.", tensor)
