from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from local_backend.engine import sampling
from local_backend.engine.sampling import SamplerState, SamplingParams, sample
from tests.support.sampling import WIDTH, assert_sampled_as_transformers_does, mixed_inputs

LOGITS = torch.tensor([0.5, 0.25, 0.15, 0.1]).log()


@pytest.mark.parametrize(
    ("settings", "allowed", "weights"),
    [
        ({}, None, [0.5, 0.25, 0.15, 0.1]),
        ({"temperature": 0.5}, None, [0.25, 0.0625, 0.0225, 0.01]),
        ({"top_k": 3}, None, [0.5, 0.25, 0.15, 0]),
        ({"top_p": 0.7}, None, [0.5, 0.25, 0, 0]),
        ({"min_p": 0.25}, None, [0.5, 0.25, 0.15, 0]),
        ({"logit_bias": {"0": -100}}, None, [0, 0.25, 0.15, 0.1]),
        ({"top_k": 2}, [False, True, False, True], [0, 0.25, 0, 0.1]),
    ],
)
def test_the_distribution(settings, allowed, weights):
    sampler = SamplerState(SamplingParams(**{"temperature": 1.0} | settings), "seed", [], [])
    mask = None if allowed is None else np.packbits(allowed, bitorder="little")
    inputs = [(sampler.next_input(mask), sampler.advance())[0] for _ in range(3000)]
    counts = Counter(one.token for one in sample(LOGITS.repeat(3000, 1), inputs))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    for token, weight in enumerate(weights):
        assert counts[token] / 3000 == pytest.approx(weight / sum(weights), abs=0.03)


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 3}, {"frequency_penalty": 0.4}, {"presence_penalty": 0.8}]
)
@pytest.mark.parametrize(("exempt", "token"), [([], 1), ([0], 0)])
def test_penalties_skip_exempt_tokens(penalty, exempt, token):
    sampler = SamplerState(SamplingParams(**penalty), None, [], exempt)
    sampler.record(0)
    sampler.record(0)
    assert sample(LOGITS[None], [sampler.next_input(None)])[0].token == token


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_of_mixed_settings_is_sampled_as_transformers_samples_each(seed):
    logits, inputs = mixed_inputs(seed)
    assert_sampled_as_transformers_does(sample(logits, inputs), logits, inputs)


def test_a_large_logit_bias_is_shared_by_the_choices_and_samples_as_a_small_one_does(monkeypatch):
    biases = {str(token): token % 7 for token in range(3, 1500)}
    params = SamplingParams(temperature=1, logit_bias=biases, frequency_penalty=1, repetition_penalty=1.5)
    logits = torch.randn(9, WIDTH, generator=torch.Generator().manual_seed(0))

    def inputs():
        shared = SamplerState(params, None, list(range(0, WIDTH, 2)), [])
        choices = [shared.for_choice(str(seed)) for seed in range(8)]
        for seed, choice in enumerate(choices):
            for token in range(seed, WIDTH, 8):
                choice.record(token)
        return [one.next_input(None) for one in (*choices, SamplerState(SamplingParams(), None, [], []))]

    dense = inputs()
    assert len({one.dense_bias for one in dense} - {None}) == 1
    monkeypatch.setattr(sampling, "_DENSE_BIAS_ENTRIES", WIDTH)
    assert_sampled_as_transformers_does(sample(logits, dense), logits, inputs())


@pytest.mark.parametrize("penalty", [5e-324, 1e308])
@pytest.mark.parametrize("temperature", [0, 1e-5, 1e308])
def test_extreme_settings_never_sample_a_masked_token(penalty, temperature):
    params = SamplingParams.resolve({"repetition_penalty": penalty, "temperature": temperature}, None)
    mask = np.packbits([False, True, True, False], bitorder="little")
    sampler = SamplerState(params, "seed", [0, 1, 2, 3], [])
    assert sample(LOGITS[None], [sampler.next_input(mask)])[0].token in (1, 2)


def test_unset_sampling_follows_the_generation_config():
    samples = SimpleNamespace(do_sample=True, temperature=0.6, top_p=0.9)
    assert SamplingParams.resolve({"top_k": 5}, samples) == SamplingParams(
        temperature=0.6, top_p=0.9, top_k=5
    )
    assert SamplingParams.resolve({}, SimpleNamespace(do_sample=True, top_k=-1)).top_k == 0
    greedy = SimpleNamespace(do_sample=False, temperature=0.6)
    assert SamplingParams.resolve({}, greedy).temperature == 0
    assert SamplingParams.resolve({"top_p": 1, "top_k": 0, "min_p": 0}, greedy).temperature == 0
    assert SamplingParams.resolve({"top_p": 0.9}, greedy).temperature == 0.6
    assert SamplingParams.resolve({"temperature": 1.0}, greedy).temperature == 1
