"""The attention kernels against plain attention in float64."""

import random

import pytest
import torch
from torch.nn import functional

from local_backend.engine.block_pool import BLOCK_SIZE, BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.cpu.attention import MAX_TASK_QUERIES, Attend
from local_backend.kernels.cpu.matrix import Norm
from local_backend.kernels.cpu.paged_attention import CpuAttention, rotate_and_store_operation, share_out
from local_backend.kernels.cpu.pool import Program
from local_backend.runners.batch import AttentionConfig, LayerCache, pack_inputs

CPU = torch.device("cpu")


def plain(query, kv, cache, config, start):
    keys, values = kv.double().split([cache.heads * cache.key_size, cache.heads * cache.value_size], 1)
    keys, values = (
        one.view(len(kv), cache.heads, -1).repeat_interleave(query.shape[1] // cache.heads, 1)
        for one in (keys, values)
    )
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * config.scale
    if config.softcap:
        scores = (scores / config.softcap).tanh() * config.softcap
    distance = torch.arange(start, len(kv))[:, None] - torch.arange(len(kv))
    scores = scores.masked_fill((distance < 0) | (distance >= (config.window or len(kv))), -torch.inf)
    if config.sinks is not None:
        scores = torch.cat([scores, config.sinks.double()[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(kv)], values).flatten(1)


def ragged_step(pool, rng, kv_heads, key_size, value_size):
    """Sequences that branch off each other, in a cache that is NaN wherever nothing was stored."""
    width, free = kv_heads * (key_size + value_size), rng.sample(range(160), 160)
    cache = LayerCache(torch.full((160 * BLOCK_SIZE, width), torch.nan), kv_heads, key_size, value_size)
    spans, rows = [], []
    for _ in range(rng.randint(1, 6)):
        blocks, kv = [], torch.empty(0, width)
        if spans and rng.random() < 0.7:
            parent = rng.choice([-1, 0])
            blocks = spans[parent].blocks[: spans[parent].start // BLOCK_SIZE - rng.choice([0, 0, 1])]
            blocks = blocks[: spans[parent].start // BLOCK_SIZE]
            kv = rows[parent][: len(blocks) * BLOCK_SIZE]
        shared = len(kv)
        start = shared + rng.choice([0, 1, 15, 16, 63, 64, 150])
        end = start + rng.choice([1, 1, 1, 2, 5, 17, 70])
        blocks += [free.pop() for _ in range(-(-end // BLOCK_SIZE) - len(blocks))]
        rows.append(kv := torch.cat([kv, torch.randn(end - shared, width)]))
        sequence = Sequence([0] * end, BlockTable(blocks))
        new = [TokenSpan(sequence, shared, end)]
        CpuAttention(pool, new, CPU).store(kv[shared:], torch.from_numpy(pack_inputs(new)[2]), cache)
        spans.append(TokenSpan(sequence, start, end))
    return cache, spans, rows


@pytest.mark.parametrize(("key_size", "value_size"), [(8, 8), (64, 64), (24, 88)])
def test_ragged_steps(pool, key_size, value_size):
    rng = random.Random(key_size)
    torch.manual_seed(0)
    for _ in range(30):
        kv_heads, group = rng.choice([(1, 1), (3, 3), (2, 4), (2, 7), (1, 50), (1, 71)])
        cache, spans, rows = ragged_step(pool, rng, kv_heads, key_size, value_size)
        sinks = 3 * torch.randn(kv_heads * group) if rng.random() < 0.3 else None
        window, softcap = rng.choice([None, None, 1, 7, 64, 65, 1 << 40]), rng.choice([None, None, 2.0, 50.0])
        config = AttentionConfig(rng.choice([key_size**-0.5, 1.0]), window, softcap, sinks)
        queries = [torch.randn(span.num_tokens, kv_heads * group, key_size) for span in spans]
        found = CpuAttention(pool, spans, CPU)(torch.cat(queries), cache, config)
        parts = list(zip(spans, queries, rows, strict=True))
        expected = torch.cat([plain(query, kv, cache, config, span.start) for span, query, kv in parts])
        torch.testing.assert_close(found.double(), expected, atol=5e-5, rtol=0)
        # Sharing a prefix with a neighbour changes no bit.
        alone = [CpuAttention(pool, [span], CPU)(query, cache, config) for span, query, _ in parts]
        assert torch.equal(torch.cat(alone), found)


@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize("size", [8, 64])
def test_norms_and_rotation(pool, size, has_norms):
    torch.manual_seed(0)
    span = TokenSpan(Sequence([0] * 40, BlockTable([2, 0, 1])), 3, 40)
    slots, qkv = torch.from_numpy(pack_inputs([span])[2]), torch.randn(37, 8, size)
    norms = (Norm(torch.randn(size), 0.1), Norm(torch.randn(size), 0.1)) if has_norms else None
    angles = 10 * torch.randn(40, size // 2)
    expected = list(qkv.clone().split([4, 2, 2], 1))
    for part in range(2):
        heads = functional.rms_norm(expected[part], [size], *norms[part]) if norms else expected[part]
        turned = torch.complex(*heads.chunk(2, 2)) * torch.polar(torch.ones(()), angles[3:, None])
        expected[part] = torch.cat([turned.real, turned.imag], 2)

    attention, rotations = CpuAttention(pool, [span], CPU), torch.cat([angles.cos(), angles.sin()], 1)
    found, wanted = (LayerCache(torch.zeros(48, 4 * size), 2, size, size) for _ in range(2))
    queries, kv = qkv.flatten(1).split(4 * size, 1)
    program = Program([rotate_and_store_operation(pool.target, queries, kv, found, norms)])
    pool.run(program, attention.step(slots=slots.data_ptr(), rotations=rotations.data_ptr()))
    attention.store(torch.cat(expected[1:], 1), slots, wanted)
    torch.testing.assert_close(queries, expected[0].flatten(1))
    torch.testing.assert_close(found.kv, wanted.kv)


def test_a_key_that_is_not_a_number_is_not_lost(pool):
    spans, kv = [TokenSpan(Sequence([0] * 9, BlockTable([0])), 0, 9)], torch.ones(9, 16)
    kv[4, 2] = torch.nan
    attention, cache = CpuAttention(pool, spans, CPU), LayerCache(torch.zeros(16, 16), 1, 8, 8)
    attention.store(kv, torch.arange(9), cache)
    found = attention(torch.ones(9, 1, 8), cache, AttentionConfig(1.0))
    assert found.isnan().any(1).tolist() == [False] * 4 + [True] * 5


def test_a_span_past_its_blocks_is_refused(pool):
    with pytest.raises(IndexError):
        CpuAttention(pool, [TokenSpan(Sequence([0] * 17, BlockTable([0])), 16, 17)], CPU)


@pytest.mark.parametrize(("heads", "kv_heads", "tokens"), [(32, 8, 1), (4, 1, 12), (9, 3, 16), (71, 1, 500)])
def test_a_small_step_has_work_for_every_thread(heads, kv_heads, tokens):
    share_out([operation := Attend(heads=heads, kv_heads=kv_heads)], tokens, 16)
    assert operation.repeats * -(-tokens // operation.tokens_per_task) >= 16
    assert operation.group * operation.tokens_per_task <= MAX_TASK_QUERIES
