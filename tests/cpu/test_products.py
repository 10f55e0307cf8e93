"""The product kernels against float64 PyTorch."""

import ctypes
import mmap
import random
import sys

import pytest
import torch
from torch.nn import functional

from local_backend.kernels.cpu import products
from local_backend.kernels.cpu.matrix import Linear, Matrix, Norm
from local_backend.kernels.cpu.pool import Program, Step, ThreadPool

KINDS = ["float32", "bfloat16", "float16", "int8"]


def stored(pool, weight, kind):
    if kind != "int8":
        return Matrix.of(weight.to(getattr(torch, kind)))
    source = Matrix.of(weight)
    source.quantize_into(rounded := source.empty_int8(pool.target), pool)
    return rounded


def assert_close(found, expected, kind):
    assert (found - expected).norm() <= (3e-4 if kind == "int8" else 2e-6) * expected.norm() + 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_ragged_shapes_with_every_fused_operation(pool, kind):
    rng = random.Random(kind)
    torch.manual_seed(0)
    for count in [*range(1, 15), 31, 385, *rng.choices(range(1, 40), k=24)]:
        columns = rng.choice([1, 7, 31, 32, 33, 48, 576, 1024, 1025, 2100])
        widths = rng.choices([1, 3, 4, 5, 31, 32, 33, 70], k=rng.randint(1, 3))
        matrices = [stored(pool, torch.randn(width, columns), kind) for width in widths]
        biases = [torch.randn(width) if rng.random() < 0.5 else None for width in widths]
        norm = Norm(torch.randn(columns), 0.1) if rng.random() < 0.5 else None
        is_gated, accumulates = rng.random() < 0.5, rng.random() < 0.5
        linear = Linear(pool.target, matrices, biases, norm=norm, is_gated=is_gated, accumulates=accumulates)
        # NaN shows a stray read, and a stray write changes it.
        source, out = (torch.full((count + 1, width + 3), torch.nan) for width in (2 * columns, sum(widths)))
        given = source[:count, : columns * (2 if is_gated else 1)].normal_(std=3).double()
        before = out[:count, :-3].normal_().double()
        packed = torch.full((count, products.packed_stride(columns)), torch.nan)
        pool.run(Program(linear.bind(source, packed, out)), Step(count))

        inputs = functional.silu(given[:, :columns]) * given[:, columns:] if is_gated else given
        if norm:
            inputs = functional.rms_norm(inputs, [columns], norm.weight.double(), norm.epsilon)
        parts = [inputs @ matrix.to_float().double().T for matrix in matrices]
        expected = torch.cat(
            [part if bias is None else part + bias for part, bias in zip(parts, biases, strict=True)], 1
        )
        assert_close(out[:count, :-3], expected + before if accumulates else expected, kind)
        assert out[count].isnan().all()
        assert out[:, -3:].isnan().all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_gets_the_same_bits_in_any_batch_and_on_any_threads(pool, kind):
    torch.manual_seed(0)
    linear = Linear(pool.target, [stored(pool, torch.randn(71, 1500), kind)], [None])
    inputs, alone = torch.randn(29, 1500), ThreadPool(1, pool.target)
    together = linear(pool, inputs)
    for size in range(1, 8):
        assert torch.equal(torch.cat([linear(alone, part) for part in inputs.split(size)]), together)
    assert torch.equal(linear(pool, inputs.expand(37, -1, -1)), together.expand(37, -1, -1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_a_number_is_not_lost(pool, kind, value):
    weight, inputs = torch.ones(8, 64), torch.ones(3, 64)
    weight[5, 9] = inputs[1, 40] = value
    is_lost = ~Linear(pool.target, [stored(pool, weight, kind)], [None])(pool, inputs).isfinite()
    assert is_lost[1].all()
    assert is_lost[:, 5].all()
    assert is_lost.sum() == 10


def test_extreme_gates(pool):
    gates = torch.tensor([[-1e30, -200.0, -70.0, -20.0, -1e-20, 0.0, 20.0, 70.0, 200.0, 1e30]])
    linear = Linear(pool.target, [Matrix.of(torch.eye(10))], [None], is_gated=True)
    found = linear(pool, torch.cat([gates, torch.ones(1, 10)], 1))
    torch.testing.assert_close(found, functional.silu(gates), rtol=1e-6, atol=1e-25)


def test_the_largest_8_bit_products_do_not_overflow(pool):
    linear = Linear(pool.target, [stored(pool, torch.full((4, 8192), -127.0), "int8")], [None])
    assert linear(pool, torch.ones(1, 8192))[0].tolist() == pytest.approx([-127.0 * 8192] * 4, rel=1e-6)


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("columns", [5, 64, 1056, 4100])
def test_rounding_to_8_bits(pool, kind, columns):
    torch.manual_seed(0)
    weight = torch.randn(130, columns)
    weight[0], weight[1, 3] = 0, 1000
    source = stored(pool, weight, kind)
    source.quantize_into(rounded := source.empty_int8(pool.target), pool)
    errors = (rounded.to_float() - source.to_float()).abs()
    assert (errors <= weight.abs().amax(1, keepdim=True) / 250).all()
    assert (errors[1] > 0.03).sum() < 128  # an outlier costs only its own group precision


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("columns", [9, 64, 2100])
def test_embeddings(pool, kind, columns):
    matrix, tokens = stored(pool, torch.randn(50, columns), kind), torch.tensor([49, 0, *range(3, 20), 3])
    out = torch.empty(len(tokens), products.padded(columns))
    pool.run(Program([matrix.lookup(pool.target, out)]), Step(len(tokens), tokens=tokens.data_ptr()))
    assert torch.equal(out[:, :columns], matrix.to_float()[tokens])


@pytest.mark.skipif(sys.platform == "win32", reason="it has no mprotect")
def test_weights_at_the_end_of_a_mapping_are_not_read_past(pool):
    page = mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, 2 * page), dtype=torch.bfloat16)
    weight = memory[page // 2 - 7 * 64 : page // 2].view(7, 64).fill_(1)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + page), ctypes.c_size_t(page), 0) == 0
    )
    matrix = Matrix.of(weight)
    assert matrix.data.data_ptr() == weight.data_ptr()
    for count in (1, 13):
        assert (Linear(pool.target, [matrix], [None])(pool, torch.ones(count, 64)) == 64).all()


def test_inputs_of_the_wrong_shape_or_type_are_refused(pool):
    linear = Linear(pool.target, [Matrix.of(torch.ones(4, 32))], [None])
    assert linear(pool, torch.ones(2, 0, 32)).shape == (2, 0, 4)
    for inputs in (torch.ones(1, 31), torch.ones(1, 32).half()):
        with pytest.raises(ValueError, match="32 columns of float32"):
            linear(pool, inputs)
