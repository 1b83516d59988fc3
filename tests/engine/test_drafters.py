"""That each drafter drafts what its model would say. Wrong drafts would only be slow, so no other test would notice."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import rms_norm

from tenure.engine.models.model import load_model, load_next_token_layer
from tenure.engine.scheduling.lookup import Lookup
from tenure.engine.scheduling.speculation import Speculator, StepCosts
from tenure.kernels.interface import Span
from tenure.ops.loading import sizing
from tenure.ops.settings import BadSettings
from tests.support.families import with_next_token_layer
from tests.support.forward import random_tokens
from tests.support.models import FASTEST, kernels_named

MEMORY_BOUND = [1 + rows / 100 for rows in range(33)]


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("glm_moe_dsa", FASTEST),
        ("glm_moe_dsa", "reference"),
        pytest.param("glm_moe_dsa", "triton", marks=pytest.mark.long),
        pytest.param("glm4_moe", FASTEST, marks=pytest.mark.long),
        pytest.param("deepseek_v32", FASTEST, marks=pytest.mark.long),
    ],
)
def test_the_next_token_layer_computes_what_its_definition_says(family_checkpoint, tmp_path, family, kernels):
    from transformers import AutoModelForCausalLM

    files, tokens = with_next_token_layer(family_checkpoint(family), tmp_path, family), random_tokens(13)
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    whole, alone = (AutoModelForCausalLM.from_pretrained(path, **options) for path in (tmp_path, tmp_path / "layer"))
    prefix = f"model.layers.{whole.config.num_hidden_layers}."
    own = {name.removeprefix(prefix): value for name, value in load_file(files.weight_files()[0]).items()}
    with torch.no_grad():
        states = whole.model(torch.tensor([tokens[:-1]])).last_hidden_state
        parts = (whole.model.embed_tokens(torch.tensor([tokens[1:]])), "enorm"), (states, "hnorm")
        normed = [rms_norm(part, (72,), own[f"{norm}.weight"], whole.config.rms_norm_eps) for part, norm in parts]
        expected = alone(inputs_embeds=torch.cat(normed, -1) @ own["eh_proj.weight"].T).logits[0]

    model = load_model(files, kernels_named(kernels), torch.float32, 16)
    layer = load_next_token_layer(files, model, 16)
    states = model.program.memory_of(model.hidden)
    model.program.run([Span(tokens[:-1], 0, [[0]], 0)], [model.scratch(16, 16)[0].kv])
    layer.program.memory_of(layer.hidden).copy_(states)
    ours = layer.program.run([Span(tokens[1:], 0, [[0]], 12)], [layer.scratch(16, 16)[0].kv])
    torch.testing.assert_close(ours.cpu(), expected, atol=2e-4, rtol=0)


def test_a_lookup_continues_the_longest_match_and_a_repeating_text():
    assert Lookup([1, 2, 3, 4, 9, 3, 4, 8, 7]).continuation([2, 3, 4], 2) == ([9, 3], 3)
    assert Lookup([5, 6, 5, 6]).continuation([], 5) == ([5, 6, 5, 6, 5], 2)
    assert Lookup([1, 2, 3]).continuation([4], 5) == ([], 0)


def test_drafting_stops_while_drafts_miss_and_is_tried_again_later():
    speculator, output, lengths = Speculator(StepCosts(MEMORY_BOUND, [0.3] * 33), [0]), [1], []
    for token in range(2, 200):
        lengths.append((draft := speculator.draft(output, 1, 100)).length)
        speculator.learn(draft.by_model, [token])
        output.append(token)
    assert lengths[0] > 1
    assert 0 < sum(lengths[20:]) < len(lengths) / 4


def test_nothing_is_drafted_where_rows_cost_their_share():
    costs = StepCosts([max(4, rows) for rows in range(33)])
    assert [costs.has_room(sequences) for sequences in (1, 2, 4, 16, 17)] == [True, True, False, False, False]


def test_a_low_bit_copy_never_costs_the_window_or_a_tenth_of_a_pool():
    def pools(taken):
        if taken > 100:
            raise BadSettings("There is no room.")
        return {"decode": 100 - taken}

    assert [sizing.leaves_enough(pools, 50, taken) for taken in (10, 11, 101)] == [True, False, False]
    assert not sizing.leaves_enough(pools, 98, 3)
