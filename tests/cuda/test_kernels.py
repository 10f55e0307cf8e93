"""The attention kernels, in Triton's interpreter, against plain attention."""

import random

import pytest
import torch
from triton.runtime.errors import OutOfResources

from local_backend.engine.block_pool import BLOCK_SIZE, BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.cuda import paged_attention
from local_backend.kernels.cuda.paged_attention import PagedAttention
from local_backend.kernels.torch_attention import TorchAttention
from local_backend.runners import self_check
from local_backend.runners.batch import AttentionConfig, LayerCache

# Heads, heads of keys, the size of a key and of a value, the attention config, the dtype.
LAYERS = {
    "grouped": (8, 2, 16, 16, {}, torch.float32),
    "seven to a group, float16": (7, 1, 64, 64, {}, torch.float16),
    "several blocks of rows, odd sizes": (38, 2, 24, 10, {}, torch.float32),
    "window": (2, 2, 16, 16, {"window": 19}, torch.float32),
    "soft cap": (2, 1, 96, 96, {"softcap": 0.7, "window": 270}, torch.float32),
    "sinks": (4, 2, 8, 8, {"sinks": torch.tensor([3.0, -1.0, 0.0, 50.0])}, torch.float32),
    "sinks in a window": (2, 1, 8, 8, {"sinks": torch.tensor([3.0, -1.0]), "window": 5}, torch.float32),
    "wide, float16": (8, 1, 512, 512, {}, torch.float16),
    "latent, float16": (2, 2, 192, 128, {}, torch.float16),
}


def assert_matches_plain_attention(layer, rows):
    heads, shared, key, value, config, dtype = LAYERS[layer]
    cache = LayerCache(torch.empty(0, shared * (key + value), dtype=dtype), shared, key, value)
    gap = self_check.attention_error(heads, cache, AttentionConfig(key**-0.5, **config), rows)
    assert gap < (1e-5 if dtype == torch.float32 else 1e-3)


@pytest.fixture
def launches(monkeypatch):
    def record(name, grid, launch=paged_attention.launch, **arguments):
        made.append({"name": name, "grid": grid, **arguments})
        launch(name, grid, **arguments)

    made = []
    monkeypatch.setattr(paged_attention, "launch", record)
    return made


@pytest.mark.parametrize(
    ("small_step", "largest_split"), [(256, 1024), (0, 1024), (0, 0)], ids=["small", "mixed", "large"]
)
@pytest.mark.parametrize("layer", LAYERS)
def test_ragged_rows(monkeypatch, layer, small_step, largest_split):
    monkeypatch.setattr(paged_attention, "SMALL_STEP", small_step)
    monkeypatch.setattr(paged_attention, "_LARGEST_SPLIT_STEP", largest_split)
    monkeypatch.setattr(paged_attention, "_MAX_SPLITS", 4)
    rng = random.Random(layer)
    starts, sizes = [0, rng.randrange(64), rng.randrange(200, 300), 63], (1, rng.randint(17, 22), 1, 2)
    assert_matches_plain_attention(layer, [(at, at + size) for at, size in zip(starts, sizes, strict=True)])


def test_a_split_that_some_rows_of_its_tile_do_not_see(launches):
    assert_matches_plain_attention("sinks", [(62, 66)])
    assert launches[-1]["used_splits"].tolist() == [2] * 4


def test_a_mixed_step_splits_the_long_contexts_and_no_others(launches):
    decoding = [(at, at + 1) for at in (1500, 600, *range(62))]
    assert_matches_plain_attention("seven to a group, float16", [*decoding, (0, 324)])
    assert launches[-1]["used_splits"].tolist() == [4, 3] + [1] * 386


@pytest.mark.parametrize("tokens", [3, 300])
def test_a_launch_depends_on_sizes_alone(monkeypatch, tokens):
    """As a graph needs, which replays the launches of an empty step on whatever the tiles then hold."""
    made, launch = [], paged_attention.launch
    monkeypatch.setattr(paged_attention, "launch", lambda *given, **named: made.append((given, named)))
    torch.manual_seed(0)
    cache = LayerCache(torch.randn(40 * BLOCK_SIZE, 16), 1, 8, 8)
    query, config = torch.randn(tokens, 2, 8), AttentionConfig(0.3)
    tiles, block_tables = torch.zeros(4 * 24, dtype=torch.long), torch.zeros(100, dtype=torch.long)
    output = PagedAttention(tiles, block_tables)(query, cache, config)
    monkeypatch.undo()
    for context in (630, 9):  # the second finds the first's partial results in place
        sequence = Sequence([0] * 640, BlockTable(list(range(40))))
        spans = [TokenSpan(sequence, context, context + 1), TokenSpan(sequence, 0, tokens - 2)]
        for buffer, array in zip((tiles, block_tables), paged_attention.make_tiles(spans), strict=True):
            buffer[: len(array)] = torch.from_numpy(array)
        for given, named in made:
            launch(*given, **named)
        expected = TorchAttention(spans, query.device)(query[:-1], cache, config)
        torch.testing.assert_close(output[:-1], expected)  # the last token is padding, in no tile


def test_blocks_that_the_card_refuses_are_tried_once(monkeypatch):
    def small_card(name, grid, launch=paged_attention.launch, **arguments):
        if arguments.get("num_stages", 0) > most_stages:
            refused.append(arguments["ROWS"])
            raise OutOfResources(2, 1, "shared memory")
        launch(name, grid, **arguments)

    refused, most_stages = [], 1
    monkeypatch.setattr(paged_attention, "launch", small_card)
    monkeypatch.setattr(paged_attention, "_refused", set())
    layer, rows = "several blocks of rows, odd sizes", [(30, 35)]
    assert_matches_plain_attention(layer, rows)
    assert (refused[0], refused[-1]) == (32, 16)
    refused.clear()
    assert_matches_plain_attention(layer, rows)
    assert not refused
    most_stages = 0
    with pytest.raises(OutOfResources):
        assert_matches_plain_attention(layer, rows)
