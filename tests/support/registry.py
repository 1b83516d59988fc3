"""Adapters for the tiny model, as an operator adds them."""

import asyncio
import json
from functools import partial

import numpy as np
from safetensors.numpy import save_file

from tenure.engine.adapters.layers import AdaptableLayers, AlikeLayers
from tenure.engine.adapters.peft import read_peft
from tenure.engine.audit.log import control
from tenure.gateway.tenancy.adapters.registering import Registry
from tenure.gateway.tenancy.adapters.store import AdapterStore

LAYER = "model.layers.0.mlp.down_proj"
INPUTS, OUTPUTS = 101, 72
WIDE = 40_000  # an adapter for so many inputs takes several chunks


def layers_of(inputs=INPUTS):
    return AdaptableLayers((AlikeLayers(LAYER, inputs, OUTPUTS),))


def adapter_folder(parent, seed, inputs=INPUTS, **config):
    """Its one layer is changed enough to change every answer."""
    (folder := parent / f"lora-{seed}-{inputs}").mkdir(exist_ok=True)
    chance, shapes = np.random.default_rng(seed), {"A": (16, inputs), "B": (OUTPUTS, 16)}
    tensors = {f"base_model.model.{LAYER}.lora_{k}.weight": chance.standard_normal(v, "f") for k, v in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 16, "target_modules": ["down_proj"]} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def registry_of(server):
    store = AdapterStore(server.database, server.service.audit.digests.adapters_key())
    return Registry(store, partial(control.change, server.database, "test"))


async def add(server, tenant, name, folder, model=None):
    """Returns the digest, once the server has noticed."""
    adding = partial(registry_of(server).add, tenant=tenant, name=name, stored=read_peft(folder), model=model)
    added = await asyncio.to_thread(adding)
    await server.service.controls.reloaded()
    return added["digest"]
