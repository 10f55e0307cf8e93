# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
# Triton reads annotations as its own types, so run-time arguments have none.
"""What a Llama layer does between its matrix products, as three Triton kernels.

The grid's first axis is the token, and rows are contiguous. Arithmetic is in float32. No kernel overwrites
its input, because several warps may load one element, and in any order.
"""

import triton
import triton.language as tl


@triton.jit
def add_norm(
    x, update, weight, total, normed, epsilon, SIZE: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr
):
    dims = tl.arange(0, BLOCK)
    at, valid = tl.program_id(0).to(tl.int64) * SIZE + dims, dims < SIZE
    row = tl.load(x + at, mask=valid, other=0.0).to(tl.float32)
    scale = tl.load(weight + dims, mask=valid, other=0.0).to(tl.float32)
    if ADD:
        row += tl.load(update + at, mask=valid, other=0.0).to(tl.float32)
        tl.store(total + at, row.to(total.dtype.element_ty), mask=valid)
    row *= tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon)
    tl.store(normed + at, (row * scale).to(normed.dtype.element_ty), mask=valid)


# `slots` is a slice of the step's inputs, and a new alignment would be compiled in the middle of serving.
@triton.jit(do_not_specialize_on_alignment=["slots"])
def rotate_and_store(
    qkv,
    cosines,
    sines,
    slots,
    query_weight,
    key_weight,
    query,
    kv,
    rope_scale,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    NORMS: tl.constexpr,
):
    """RoPE pairs each element of a head's first half with one of its second."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    is_query, is_value, in_half = head < HEADS, head >= HEADS + KV_HEADS, dims < HALF
    valid = (head < HEADS + 2 * KV_HEADS) & in_half
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + dims
    first = tl.load(source, mask=valid, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask=valid, other=0.0).to(tl.float32)

    x, y = first, second
    if NORMS:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1)[:, None] / (2 * HALF) + epsilon)
        x *= scale * tl.where(
            is_query, tl.load(query_weight + dims, mask=in_half), tl.load(key_weight + dims, mask=in_half)
        ).to(tl.float32)
        y *= scale * tl.where(
            is_query,
            tl.load(query_weight + HALF + dims, mask=in_half),
            tl.load(key_weight + HALF + dims, mask=in_half),
        ).to(tl.float32)
    cos = tl.load(cosines + token * HALF + dims, mask=in_half) * rope_scale
    sin = tl.load(sines + token * HALF + dims, mask=in_half) * rope_scale
    first = tl.where(is_value, first, x * cos - y * sin).to(kv.dtype.element_ty)
    second = tl.where(is_value, second, y * cos + x * sin).to(kv.dtype.element_ty)

    in_query = query + (token * HEADS + head) * (2 * HALF) + dims
    tl.store(in_query, first, mask=valid & is_query)
    tl.store(in_query + HALF, second, mask=valid & is_query)
    in_cache = kv + (tl.load(slots + token) * (2 * KV_HEADS) + head - HEADS) * (2 * HALF) + dims
    tl.store(in_cache, first, mask=valid & (head >= HEADS))
    tl.store(in_cache + HALF, second, mask=valid & (head >= HEADS))


@triton.jit
def silu_product(gate_up, output, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row, dims = tl.program_id(0).to(tl.int64) * SIZE, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    valid = dims < SIZE
    gate = tl.load(gate_up + 2 * row + dims, mask=valid, other=0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * row + SIZE + dims, mask=valid, other=0.0).to(tl.float32)
    tl.store(output + row + dims, (gate * tl.sigmoid(gate) * up).to(output.dtype.element_ty), mask=valid)
