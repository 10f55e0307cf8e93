"""What keeps the host out of a step: block tables on the device, top_p without a sort, and finding waits."""

import random
import threading

import numpy as np
import pytest
import torch

from local_backend.engine.block_pool import BlockPool, BlockTable
from local_backend.engine.sampling import sample
from local_backend.engine.scheduler import Scheduler
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels import nucleus
from local_backend.kernels.cuda import block_tables, graphs
from local_backend.kernels.cuda.host_sync import HostSyncError, RefuseHostSync
from tests.support.sampling import assert_sampled_as_transformers_does, mixed_inputs

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(4))
def test_the_device_has_every_table_through_growth_preemption_and_reuse(monkeypatch, seed):
    monkeypatch.setattr(block_tables, "_ENTRIES", 200)  # so that it fills up again and again
    rng, tables = random.Random(seed), block_tables.DeviceBlockTables(CPU)
    sequences, outcomes = [Sequence([0]) for _ in range(8)], set()
    for _ in range(500):
        for sequence in rng.sample(sequences, 3):
            blocks, change = sequence.block_table.blocks, rng.random()
            if change < 0.1:
                sequence.block_table = BlockTable()
            elif change < 0.2:
                del blocks[rng.randint(0, len(blocks)) :]
            sequence.block_table.blocks += rng.choices(range(99), k=rng.choice([1, 1, 6]))
        spans = [TokenSpan(one, 0, 1) for one in rng.sample(sequences, 6) if one.block_table.blocks]
        tiles = tables.make_tiles(spans)
        outcomes.add(tiles is None)
        if tiles is not None:
            for span, offset in zip(spans, tiles[3::4], strict=True):
                assert tables.tensor[offset : offset + len(span.blocks)].tolist() == span.blocks
    assert outcomes == {True, False}


def test_a_step_uploads_only_new_blocks(monkeypatch):
    uploads, upload = [], block_tables.to_device
    monkeypatch.setattr(block_tables, "to_device", lambda *given: uploads.append(given[0]) or upload(*given))
    tables = block_tables.DeviceBlockTables(CPU)
    spans = [TokenSpan(Sequence([0], BlockTable(list(range(100)))), 0, 1) for _ in range(3)]
    tables.make_tiles(spans)
    tables.make_tiles(spans)
    spans[1].blocks.append(777)
    tables.make_tiles(spans)
    assert [blocks.tolist() for _, blocks in uploads] == [list(range(100)) * 3, [777]]


def test_a_prompt_beside_a_full_batch_of_streams_fits_a_graph():
    scheduler = Scheduler(BlockPool(4000), 64, 4096, step_overhead=128)
    scheduler.waiting.extend(Sequence([number] * 20) for number in range(63))
    for sequence, span in scheduler.schedule():
        scheduler.mark_computed(span)
        sequence.tokens += [1, 2]
    scheduler.waiting.append(Sequence([99] * 3000))
    assert 256 < sum(span.num_tokens for _, span in scheduler.schedule()) <= max(graphs.CAPTURE_SIZES)


@pytest.mark.parametrize("width", [1, 700, 5000])
@pytest.mark.parametrize("spread", [0, 0.01, 3, 40])  # ties, flat, usual, and down to denormals
def test_the_top_p_kernel_finds_the_threshold_that_a_sort_does(width, spread):
    scores = spread * torch.randn(3, width, generator=torch.Generator().manual_seed(width))
    scores[:, 1::3] = -torch.inf
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    wanted = weights.sum(-1, keepdim=True) * torch.tensor([[1e-9], [0.5001], [0.9501]])
    ordered = np.sort(weights.double().numpy())[:, ::-1]
    expected = ordered[range(3), (ordered.cumsum(-1) < wanted.numpy()).sum(-1)]
    assert nucleus.search_threshold(weights, wanted)[:, 0].tolist() == expected.tolist()


def test_sampling_through_the_top_p_kernel_sorts_nothing_for_it(monkeypatch):
    monkeypatch.setattr(nucleus, "has_search_kernel", nucleus.check_search_kernel)
    logits, inputs = mixed_inputs(0, rows=16)
    assert_sampled_as_transformers_does(sample(logits, inputs), logits, inputs)
    monkeypatch.setattr(nucleus, "has_search_kernel", lambda device: True)
    monkeypatch.setattr(nucleus, "largest", None)
    rows = [at for at, one in enumerate(inputs) if not one.params.top_k]
    inputs = [inputs[at] for at in rows]
    assert any(one.uniform and one.params.top_p < 1 for one in inputs)
    assert_sampled_as_transformers_does(sample(logits[rows], inputs), logits[rows], inputs)


def test_a_broken_top_p_kernel_gives_way(monkeypatch):
    monkeypatch.setattr(nucleus, "search_threshold", lambda weights, wanted: 0 * wanted)
    with pytest.warns(RuntimeWarning, match="without the top_p kernel.*differ"):
        assert not nucleus.check_search_kernel(CPU)


WAITS = {
    "item": lambda x: x.sum().item(),
    "an if": lambda x: 1 if x.any() else 0,
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: torch.where(x > 0),
    "a boolean index": lambda x: x[x > 0],
    "a boolean assignment": lambda x: x.__setitem__(x > 0, x[:1]),
    "an index from the host": lambda x: x[torch.tensor([0, 1])],
    "an upload": lambda x: x.copy_(torch.ones(4)),
    "bincount": lambda x: x.bincount(),
    "unique": lambda x: x.unique(),
    "uneven repeats": lambda x: x.repeat_interleave(x),
}


@pytest.mark.parametrize("name", WAITS)
@torch.inference_mode()
def test_waits_are_found(name):
    x = torch.ones(4, dtype=torch.long, device="meta")
    with RefuseHostSync(x.device):
        torch.where(x > 0, x[x].repeat_interleave(2)[:4], x.sort().values.cumsum(0)).topk(2)
        torch.ones(2).sum().item()
        with pytest.raises(HostSyncError):
            WAITS[name](x)


def test_another_thread_may_wait_meanwhile():
    found = []
    with RefuseHostSync(CPU):
        thread = threading.Thread(target=lambda: found.append(torch.ones(3).sum().item()))
        thread.start()
        thread.join()
    assert found == [3]
