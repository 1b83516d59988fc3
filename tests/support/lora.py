"""Random adapters: as PEFT itself saves them, and quickly without it."""

import warnings

import torch

from tenure.engine.adapters.peft import read_peft
from tenure.ops.bench.random_files import write_random_adapter


def saved_by_peft(checkpoint, folder, tokens, dtype=torch.float32, **options):
    """Saves an adapter in the folder, and returns PEFT's logits with it. By default it changes every linear layer."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=dtype, experts_implementation="eager")
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    if model.config.model_type in ("nemotron_h", "granitemoehybrid"):  # PEFT refuses this layer of Mamba's
        linear = [name for name in linear if not name.endswith("out_proj")]
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(model, LoraConfig(**{"target_modules": linear, "r": 5, "lora_alpha": 7} | options))
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(0, 0.05)
        model.save_pretrained(folder)
        return model.eval()(torch.tensor([tokens])).logits[0].float()


def random_adapter(model, folder, rank=16, seed=0, only=""):
    """It changes every layer whose name matches `only`."""
    write_random_adapter(model.adapters.layers, folder, rank=rank, seed=seed, only=only, spread=0.5)
    return read_peft(folder)
