"""Sampling done slowly, a row at a time, with transformers' own filters."""

import random

import numpy as np
import pytest
import torch
import transformers

from local_backend.engine.sampling import SamplerState, SamplingParams

WIDTH = 2003


def mixed_inputs(seed, rows=40):
    rng, inputs = random.Random(seed), []
    options = {
        "temperature": [0, 0.7, 1, 3],
        "top_k": [0, 0, 1, 40, 900, 10**6],
        "top_p": [1, 0.3, 0.95],
        "min_p": [0, 0, 0.05],
        "repetition_penalty": [1, 1.5],
        "frequency_penalty": [0, 0.7],
        "logit_bias": [{}, {"7": 9}],
        "top_logprobs": [0, 3, 20],
    }
    for _ in range(rows):
        params = SamplingParams(**{name: rng.choice(values) for name, values in options.items()})
        sampler = SamplerState(params, str(rng.random()), rng.sample(range(WIDTH), 500), [])
        for token in rng.choices(range(WIDTH), k=500):
            sampler.record(token)
        allowed = np.isin(np.arange(WIDTH), rng.sample(range(WIDTH), rng.choice([1, 9, 1500])))
        inputs.append(sampler.next_input(rng.choice([None, np.packbits(allowed, bitorder="little")])))
    return 2 * torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed)), inputs


def assert_sampled_as_transformers_does(sampled, logits, inputs):
    for found, row, one in zip(sampled, logits.double(), inputs, strict=True):
        settings = one.params
        if one.bitmask is not None:
            row[np.unpackbits(one.bitmask, count=WIDTH, bitorder="little") == 0] = -torch.inf
        logprobs, scores = row.log_softmax(-1), row[None].clone()
        if len(one.seen_tokens):
            penalty = transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty)
            scores = penalty(torch.tensor(one.seen_tokens)[None], scores)
        for token, shift in one.logit_offsets.items():
            scores[0, token] += shift
        if one.uniform is None:
            assert found.token == scores.argmax()
        else:
            scores = transformers.TopKLogitsWarper(settings.top_k or WIDTH)(
                None, scores / settings.temperature
            )
            scores = transformers.TopPLogitsWarper(settings.top_p)(None, scores)
            bounds = transformers.MinPLogitsWarper(settings.min_p)(None, scores)[0].softmax(-1).cumsum(-1)
            assert found.token == torch.searchsorted(bounds, one.uniform, right=True)
        assert found.logprob == pytest.approx(float(logprobs[found.token]), abs=1e-4)
        likeliest = logprobs.topk(min(settings.top_logprobs, int(logprobs.isfinite().sum()))).indices
        assert [token for token, _ in found.top_logprobs] == likeliest.tolist()
