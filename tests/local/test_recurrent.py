"""The ragged convolution and scans, against their definitions applied a token at a time."""

import random

import pytest
import torch
from torch.nn import functional

from local_backend.kernels.recurrent import RecurrentStep, StateCache

CPU = torch.device("cpu")
GROUPS, HEADS, KEY, VALUE, SLOTS = 2, 6, 5, 3, 7


def random_steps(seed):
    """Each has some of the slots, in any order, and spans of every class of length."""
    rng, used = random.Random(seed), set()
    for _ in range(8):
        slots = rng.sample(range(SLOTS), rng.randint(1, SLOTS))
        lengths = [rng.choice([1, 1, 1, 2, 3, 16, 17, 30, 64, 65, 100, 131]) for _ in slots]
        yield slots, lengths, [slot for slot in slots if slot not in used or rng.random() < 0.2]
        used.update(slots)


def scan_by_token(state, query, key, value, log_decay, beta=None):
    query, key = (part.repeat_interleave(HEADS // GROUPS, 1) for part in (query, key))
    for at in range(len(value)):
        state *= log_decay[at, :, None, None].exp()
        update = value[at]
        if beta is not None:
            update = beta[at, :, None] * (update - torch.einsum("hk,hkv->hv", key[at], state))
        state += key[at, :, :, None] * update[:, None]
        yield torch.einsum("hk,hkv->hv", query[at], state)


@pytest.mark.parametrize("rate", [0.01, 1, 300])
@pytest.mark.parametrize("is_delta_rule", [False, True])
def test_scans_continue_from_their_slots(is_delta_rule, rate):
    torch.manual_seed(0)
    cache, states = StateCache(SLOTS), {}
    for slots, lengths, fresh in random_steps(rate):
        count = sum(lengths)
        inputs = [
            torch.randn(count, GROUPS, KEY),
            functional.normalize(torch.randn(count, GROUPS, KEY), dim=2),
            torch.randn(count, HEADS, VALUE),
            -rate * torch.rand(count, HEADS) ** 4,
        ]
        if is_delta_rule:
            inputs.append(2 * torch.rand(count, HEADS))
        found = RecurrentStep(cache, slots, lengths, fresh, CPU).scan(*inputs)
        states |= {slot: torch.zeros(HEADS, KEY, VALUE, dtype=torch.float64) for slot in fresh}
        spans = zip(slots, *(part.double().split(lengths) for part in inputs), strict=True)
        expected = [output for slot, *parts in spans for output in scan_by_token(states[slot], *parts)]
        torch.testing.assert_close(found, torch.stack(expected).float(), atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("taps", [1, 2, 4])
def test_convolutions_continue_from_their_slots(taps):
    torch.manual_seed(0)
    cache, texts, weight, bias = StateCache(SLOTS), {}, torch.randn(taps, 5), torch.randn(5)
    for slots, lengths, fresh in random_steps(taps):
        inputs = torch.randn(sum(lengths), 5)
        found = RecurrentStep(cache, slots, lengths, fresh, CPU).convolve(inputs, weight, bias)
        texts |= {slot: torch.zeros(taps - 1, 5) for slot in fresh}
        for slot, new, output in zip(slots, inputs.split(lengths), found.split(lengths), strict=True):
            texts[slot] = torch.cat([texts[slot], new])
            expected = functional.conv1d(texts[slot].T, weight.T[:, None], bias, groups=5).T
            torch.testing.assert_close(output, expected[-len(new) :])


def test_a_state_that_is_not_a_number_harms_no_other_slot_and_no_later_owner():
    def scan(slots, fresh, value):
        ones = torch.ones(len(slots), 1, 1)
        step = RecurrentStep(cache, slots, [1] * len(slots), fresh, CPU)
        return step.scan(ones, ones, torch.tensor(value)[:, None, None], 0 * ones[:, 0]).flatten().tolist()

    cache = StateCache(3)
    scan([0, 1, 2], [0, 1, 2], [1, torch.nan, 3])
    assert scan([0, 2], [], [1.0, 1.0]) == [2, 4]
    assert scan([1], [1], [5.0]) == [5]
