"""Makes the random choices of servers and tests repeatable. Keys, salts and ids stay random, as they must differ."""

import random
import secrets
from types import SimpleNamespace

import pytest
import torch

from tenure.engine import assembly
from tenure.gateway.generation import exchange
from tenure.ops.check import launch


def seed_everything(patch):
    chance = random.Random(0)
    for minting_seeds in (assembly, exchange):
        patch.setattr(minting_seeds, "secrets", SimpleNamespace(**vars(secrets) | {"randbits": chance.getrandbits}))
    patch.setattr(random.SystemRandom, "random", random.Random(0).random)  # it chooses the responses to recheck
    patch.setattr(launch, "Random", lambda: random.Random(chance.random()))
    random.seed(0)
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded():
    """It covers this process and forked commands. A request to a server that starts cold must give its own seed."""
    with pytest.MonkeyPatch.context() as patch:
        seed_everything(patch)
        yield
