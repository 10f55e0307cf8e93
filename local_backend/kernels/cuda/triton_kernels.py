# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
# Triton reads annotations as its own types, so run-time arguments have none.
"""Attention that reads the paged KV cache in place, as Triton kernels.

A tile is a few neighbouring tokens of one sequence, so decode, jump-forward and prefill are the same. One
program takes a tile and a group of heads that share their keys, and keeps an online softmax over blocks of
keys. A small step has too few tiles to fill a GPU, so its keys are also split among programs, and `merge`
combines their results by their log-sum-exp.

PyTorch's variable-length attention has no soft cap or sinks, and flex attention must be compiled and needs a
block mask for every step.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["tiles", "block_tables"])
def attend(
    query,
    kv,
    tiles,
    block_tables,
    sinks,
    output,
    lse,
    query_stride,
    scale,
    softcap,
    window,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    SPLIT: tl.constexpr,
):
    tile, split, splits = tiles + 4 * tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    count = tl.load(tile + 1).to(tl.int32)
    if count > 0:  # a graph always launches its greatest number of tiles
        position, table = tl.load(tile + 2).to(tl.int32), block_tables + tl.load(tile + 3)
        rows, key_dims, value_dims = tl.arange(0, ROWS), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
        valid = rows // GROUP < count
        token, place = tl.load(tile) + rows // GROUP, position + rows // GROUP
        head = tl.program_id(1) * GROUP + rows % GROUP
        kv_head = tl.program_id(1) * GROUP // (HEADS // KV_HEADS)
        q = tl.load(
            query + (token * query_stride + head * KEY)[:, None] + key_dims[None, :],
            mask=valid[:, None] & (key_dims < KEY)[None, :],
            other=0.0,
        )
        # A finite floor, because a row may see none of a block's keys, and -inf minus -inf is NaN.
        row_max = tl.full([ROWS], -1e30, tl.float32)
        row_sum = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, VALUE_BLOCK], tl.float32)
        if SINKS:  # a sink takes a share of the attention, once, and contributes nothing
            row_max = tl.load(sinks + head).to(tl.float32)
            row_sum += (split == 0).to(tl.float32)

        low, high = tl.maximum(position + 1 - window, 0), position + count
        share = tl.cdiv(high - low, KEYS * splits) * KEYS
        end = tl.minimum(low + (split + 1) * share, high)
        for start in range(low + split * share, end, KEYS):
            keys = start + tl.arange(0, KEYS)
            written = keys < end  # any other slot may hold anything
            blocks = tl.load(table + keys // BLOCK_SIZE, mask=written, other=0)
            slots = blocks * BLOCK_SIZE + keys % BLOCK_SIZE
            entry = kv + slots * (KV_HEADS * (KEY + VALUE))
            k = tl.load(
                entry[None, :] + (kv_head * KEY + key_dims)[:, None],
                mask=written[None, :] & (key_dims < KEY)[:, None],
                other=0.0,
            )
            v = tl.load(
                entry[:, None] + (KV_HEADS * KEY + kv_head * VALUE + value_dims)[None, :],
                mask=written[:, None] & (value_dims < VALUE)[None, :],
                other=0.0,
            )
            scores = tl.dot(q, k, input_precision="ieee") * scale
            if CAPPED:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
            distance = place[:, None] - keys[None, :]
            scores = tl.where(written[None, :] & (distance >= 0) & (distance < window), scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
            row_sum = row_sum * rescale + tl.sum(weights, 1)
            acc = acc * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            row_max = new_max

        row_sum = tl.maximum(row_sum, 1e-30)
        result = (token * HEADS + head) * splits + split
        tl.store(
            output + result[:, None] * VALUE + value_dims[None, :],
            (acc / row_sum[:, None]).to(output.dtype.element_ty),
            mask=valid[:, None] & (value_dims < VALUE)[None, :],
        )
        if SPLIT:
            tl.store(lse + result, row_max + tl.log(row_sum), mask=valid)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts,
    lse,
    output,
    splits,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    result = tl.program_id(0) * HEADS + heads
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_BLOCK)
    part = result[:, None] * splits + split[None, :]
    exists = (heads < HEADS)[:, None] & (split < splits)[None, :]
    logs = tl.load(lse + part, mask=exists, other=-3e30)
    weights = tl.exp(logs - tl.max(logs, 1)[:, None])
    values = tl.load(
        parts + part[:, :, None] * VALUE + dims[None, None, :],
        mask=exists[:, :, None] & (dims < VALUE)[None, None, :],
        other=0.0,
    )
    acc = tl.sum(values * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(
        output + result[:, None] * VALUE + dims[None, :],
        acc.to(output.dtype.element_ty),
        mask=(heads < HEADS)[:, None] & (dims < VALUE)[None, :],
    )
