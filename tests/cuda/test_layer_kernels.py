"""The fused kernels of a Llama layer, in Triton's interpreter, against the same operations in PyTorch."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from local_backend.engine.block_pool import BLOCK_SIZE, BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.cuda.paged_attention import PagedAttention
from local_backend.kernels.cuda.triton_ops import TritonOps
from local_backend.kernels.torch_attention import TorchAttention
from local_backend.runners.batch import AttentionConfig, ForwardBatch, KVCache
from local_backend.runners.fused_llama import FusedLlama
from local_backend.runners.layer_ops import HeadLayout, RMSNorm, TorchOps
from local_backend.runners.runner import RaggedRunner
from tests.support.parts import random_model

LAYOUT = HeadLayout(1, 1, 2, torch.ones(1), 1.0)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def norms(size, dtype):
    """One random norm, in `dtype` and in float32. Its epsilon is large enough to matter."""
    weight = torch.randn(size).to(dtype)
    return [RMSNorm(SimpleNamespace(weight=one, variance_epsilon=0.1)) for one in (weight, weight.float())]


def assert_rounds_to(found, expected):
    torch.testing.assert_close(found.float(), expected, atol=1e-5, rtol=torch.finfo(found.dtype).eps + 1e-5)


@every_dtype
@pytest.mark.parametrize(("count", "size"), [(1, 1), (3, 24), (5, 576), (2, 4096), (2, 5120)])
def test_add_with_norm(dtype, count, size):
    x, update = torch.randn(2, count, size).to(dtype)
    ours, theirs = norms(size, dtype)
    for given, exact in ((None, None), (update, update.float())):
        found = TritonOps(LAYOUT).add_norm(x, given, ours)
        expected = TorchOps(LAYOUT).add_norm(x.float().clone(), exact, theirs)
        for pair in zip(found, expected, strict=True):
            assert_rounds_to(*pair)


def test_squares_beyond_float16():
    x = torch.tensor([[3e4, -2e4, 1.0]], dtype=torch.float16)
    ours, theirs = norms(3, x.dtype)
    assert_rounds_to(TritonOps(LAYOUT).add_norm(x, None, ours)[1], theirs.forward(x.float()))


@every_dtype
@pytest.mark.parametrize(("count", "size"), [(1, 1), (3, 48), (2, 1024), (3, 2500)])
def test_silu_with_product(dtype, count, size):
    gate_up = (10 * torch.randn(count, 2 * size)).to(dtype)
    assert_rounds_to(TritonOps(LAYOUT).silu_product(gate_up), TorchOps(LAYOUT).silu_product(gate_up.float()))


@every_dtype
@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 2), (9, 3, 64), (28, 4, 128), (6, 6, 96)])
def test_rotation_with_the_cache_write(dtype, has_norms, heads, kv_heads, size):
    layout = HeadLayout(heads, kv_heads, size, torch.rand(size // 2), 1.3)
    positions, slots = torch.tensor([0, 7, 100_000, 8]), torch.tensor([47, 0, 16, 5])
    qkv = torch.randn(len(slots), (heads + 2 * kv_heads) * size).to(dtype)
    our_norms, their_norms = zip(norms(size, dtype), norms(size, dtype), strict=True)

    def run(ops, qkv, qk_norms):
        cache = KVCache(32)
        stored = cache.layer(0, qkv[:, heads * size :], kv_heads, size).kv.fill_(9)  # shows a stray write
        batch = ForwardBatch(positions, positions, slots, slots, lambda query, *_: query, cache)
        rotation, config = ops.rotation(positions, qkv.dtype), AttentionConfig(1.0, window=3)
        query = ops.attend(batch, qkv, rotation, qk_norms if has_norms else None, config)
        assert batch.saw_window
        return query, stored

    found, expected = run(TritonOps(layout), qkv, our_norms), run(TorchOps(layout), qkv.float(), their_norms)
    for pair in zip(found, expected, strict=True):
        assert_rounds_to(*pair)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"rope_parameters": LLAMA_3, "mlp_bias": True}),
        ("Mistral", {"sliding_window": 5}),
        ("Qwen2", {"hidden_size": 36, "num_attention_heads": 6, "head_dim": 6}),
        ("Qwen3", {"rope_parameters": YARN, "head_dim": 12}),
    ],
)
@torch.inference_mode()
def test_whole_models_match_transformers_and_the_original_still_does(family, settings):
    model = random_model(family, **settings)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start at one, and biases at zero
            parameter += 0.3 * torch.randn_like(parameter)
    long = Sequence(list(range(3, 22)), BlockTable([2, 0]))
    short = Sequence([9, 8, 7], BlockTable([1]))
    expected = torch.cat([model(torch.tensor([one.tokens])).logits[:, -1] for one in (short, long)])
    original = FusedLlama(model)
    for network in (original.with_triton_kernels(), original):
        runner = RaggedRunner(network, TorchAttention, 48, 999)
        assert not len(runner.forward([TokenSpan(long, 0, 17)]))
        states = runner.forward([TokenSpan(short, 0, 3), TokenSpan(long, 17, 19)])
        torch.testing.assert_close(runner.logits(states), expected, atol=1e-4, rtol=1e-4)


class LaunchCounter(TorchDispatchMode):
    """Lists the calls that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.names.append(operator.__name__)
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
@pytest.mark.parametrize(("tokens", "launches"), [(2000, 9), (1, 10)], ids=["whole", "with a merge"])
@torch.no_grad()
def test_launches_of_a_layer(monkeypatch, family, tokens, launches):
    def record(kernel, *arguments, **named):
        assert all(one.is_meta for one in (*arguments, *named.values()) if isinstance(one, torch.Tensor))
        counter.names.append(kernel.fn.__name__)

    monkeypatch.setattr(InterpretedFunction, "run", record)
    span = TokenSpan(Sequence([1] * tokens, BlockTable(list(range(125)))), 0, tokens)
    counts = []
    for layers in (2, 3):
        model = FusedLlama(random_model(family, num_hidden_layers=layers).to("meta", torch.bfloat16))
        runner = RaggedRunner(model.with_triton_kernels(), PagedAttention.from_spans, 2000, 9999)
        with LaunchCounter() as counter:
            runner.forward([span])
        counts.append(len(counter.names))
    assert counts[1] - counts[0] == launches, counter.names


def test_slots_past_two_to_the_31st_element():
    """Through the cache write and attention. Only one page of the cache's 4 GiB is ever touched."""
    size, block = 128, 2**31 // (2 * 128 * BLOCK_SIZE) + 1
    ops, qkv = TritonOps(HeadLayout(1, 1, size, torch.ones(size // 2), 1.0)), torch.randn(1, 3 * size).half()
    zero, slots = torch.tensor([0]), torch.tensor([block * BLOCK_SIZE])
    attention = PagedAttention(torch.tensor([0, 1, 0, 0]), torch.tensor([block]))
    batch = ForwardBatch(zero, zero, slots, zero, attention, KVCache(block * BLOCK_SIZE))
    attended = ops.attend(batch, qkv, ops.rotation(zero, qkv.dtype), None, AttentionConfig(1.0))
    assert torch.equal(attended, qkv[:, 2 * size :])
    assert torch.equal(batch.kv_cache.layer(0, qkv, 1, size).kv[slots], qkv[:, size:])
