"""States on the Triton kernels, and the other operations that only some families have."""

import pytest
import torch

from tenure.kernels import interface as op
from tenure.kernels.interface import Buffer, KvLayout, Span
from tenure.kernels.reference import ReferenceKernels
from tenure.kernels.shapes import Recurrence
from tests.support.operations import LENGTH, in_steps, whole

WIDTH = 10  # a query and a key of 4 numbers, and a value of 2
STATE = 3 * WIDTH + Recurrence(1, 1, 4, 2, delta_rule=True).state_width


@pytest.fixture(scope="module")
def program(kernels):
    numbers = torch.randn(20, WIDTH, generator=torch.Generator().manual_seed(0))
    x, gates, convolved, shape = Buffer(WIDTH), Buffer(2), Buffer(WIDTH), Recurrence(1, 1, 4, 2, delta_rule=True)
    ops = [
        op.Embed(numbers, x),
        op.Embed(numbers[:, :2], gates),
        op.Convolve(x, numbers[:4], None, convolved, 1, 0),
        op.Scan(convolved, gates, shape, numbers[:3, :1].abs(), Buffer(2), 1, 3 * WIDTH),
    ]
    return kernels.compile(ops, torch.float32, 300)


def with_no_kv(states):
    return [states.new_zeros(2, 0, 2, 0, 512, 0), states]


def span(tokens, start, page, tentative=0):
    return Span(tokens, start, [[0], [page]], len(tokens), tentative)


@pytest.mark.parametrize(
    ("dtype", "quantize", "length", "tolerance"),
    [
        (torch.float32, None, 3, 1e-4),
        pytest.param(torch.float32, None, LENGTH, 1e-4, marks=pytest.mark.long),
        pytest.param(torch.bfloat16, None, LENGTH, 0.1, marks=pytest.mark.long),
        pytest.param(torch.bfloat16, "int8", LENGTH, 0.25, marks=pytest.mark.long),
    ],
)
def test_each_operation_gives_what_the_reference_means(kernels, dtype, quantize, length, tolerance):
    ours, expected = (whole(owner, dtype, quantize, length) for owner in (kernels, ReferenceKernels()))
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)


@pytest.mark.long
def test_no_cut_neighbour_or_rejected_draft_changes_a_bit(kernels):
    assert torch.equal(in_steps(kernels, torch.bfloat16), whole(kernels, torch.bfloat16))


def test_steps_of_one_size_keep_states_apart_however_their_rows_fall_into_spans(kernels, program):
    """On a GPU they share a graph. Each sequence's tokens are its positions, and 19 is a wrong draft."""
    states, done = kernels.memory(5, 1, KvLayout((), STATE, torch.float32)).kv, [0, 0, 0]
    pools, states[4] = with_no_kv(states), torch.nan
    expected = program.run([span(range(18), 0, 3)], pools).clone()
    # By page: how many tokens are sure, and how many are right and wrong drafts.
    for step in (
        {0: (1, 0, 0), 1: (1, 0, 0), 2: (1, 0, 0)},
        {1: (4, 0, 0)},
        {2: (1, 1, 0), 0: (1, 0, 1)},
        {1: (1, 0, 0), 0: (1, 1, 1)},
        {2: (1, 3, 0)},
        {0: (2, 0, 0), 1: (1, 0, 0), 2: (1, 0, 0)},
    ):
        spans = [
            span([*range(done[page], done[page] + sure + right), *[19] * wrong], done[page], page, right + wrong)
            for page, (sure, right, wrong) in step.items()
        ]
        results = program.run(spans, pools).clone().split([len(own.tokens) for own in spans])
        program.settle(spans, [right for _, right, _ in step.values()], pools)
        for (page, (sure, right, _)), rows in zip(step.items(), results, strict=True):
            assert torch.equal(rows[: sure + right], expected[done[page] :][: sure + right])
            done[page] += sure + right
    assert states[4].isnan().all()


@pytest.mark.long
def test_a_state_more_than_two_billion_numbers_in_is_addressed_correctly(kernels, program):
    last = 2**31 // STATE + 1
    states = torch.empty(last + 2, 1, STATE, device=kernels.device)  # the system commits only what is touched
    for page in (0, last):
        states[page] = 0
        program.run([span([1, 2], 0, page)], with_no_kv(states))
    assert states[0].any()
    assert torch.equal(states[last], states[0])


def test_more_drafts_than_there_is_room_for_are_refused(kernels, program):
    from tenure.kernels.gpu.translation import MOST_TENTATIVE

    states, count = kernels.memory(1, 1, KvLayout((), STATE, torch.float32)).kv, MOST_TENTATIVE + 1
    with pytest.raises(ValueError, match="too many tentative tokens"):
        program.run([span([1] * count, 0, 0, tentative=count)], with_no_kv(states))


def test_a_large_state_moves_with_a_standard_checksum_and_is_scrubbed_to_its_end(kernels):
    """On a GPU it has more blocks than the second side of a grid may have."""
    from tenure.kernels.gpu.checksum import Crc32c

    width = 70_000 * 1024 + 5 if kernels.device.type == "cuda" else 5 * 1024 + 5
    memory = kernels.memory(2, 1, KvLayout((), width, torch.float32))
    memory.kv[0].normal_()
    # Bytes that end with their own CRC32C always have this one.
    words = memory.kv[0, 0].view(torch.int32)
    words[-1] = torch.tensor(Crc32c(width, kernels.device)([words[:-1]])[0]).to(torch.int32)
    payload = memory.gather(0, 1)
    assert payload.crc32c() == 0x48674BC7

    memory.scatter(1, 1, payload)
    assert torch.equal(memory.kv[1, 0].view(torch.int32), words)
    memory.zero(0)
    assert (memory.is_zero(0), memory.is_zero(1)) == (True, False)
