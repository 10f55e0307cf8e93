# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
# Triton reads annotations as its own types, so run-time arguments have none.
"""Attention that reads the paged KV cache in place, as Triton kernels.

A tile is a few neighbouring tokens of one sequence, so decode, jump-forward and prefill are the same. For one
KV head, a tile has a row for each token and each query head that shares those keys. One program takes a block
of these rows, and keeps an online softmax over blocks of keys.

A long context would leave one program running after all the others, so its keys are split among several, and
`merge` combines their results by their log-sum-exp. Each tile works out on the device how many of the grid's
splits it uses. A tile that uses one writes its output directly.

PyTorch's variable-length attention has no soft cap or sinks, and flex attention must be compiled and needs a
block mask for every step.
"""

import triton
import triton.language as tl


# Nothing that changes between steps is specialised on, or a kernel would be compiled while serving.
@triton.jit(
    do_not_specialize=["window", "min_keys"],
    do_not_specialize_on_alignment=["tiles", "block_tables", "sinks"],
)
def attend(
    query,
    kv,
    tiles,
    block_tables,
    sinks,
    output,
    parts,
    lse,
    used_splits,
    query_stride,
    scale,
    softcap,
    window,
    min_keys,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
):
    """The grid is tiles, KV heads times blocks of rows, and splits."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, split, splits = tiles + 4 * tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    kv_head, first_row = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS * ROWS
    count, position = tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    low, high = tl.maximum(position + 1 - window, 0), position + count
    # A split costs a partial result for each token, so it must have `min_keys` keys for each.
    share = tl.cdiv(tl.maximum(tl.cdiv(high - low, splits), min_keys * count), KEYS) * KEYS
    begin = low + split * share
    if (first_row < count * GROUP) & (begin < high):  # never in the empty tiles that pad a graph
        rows, key_dims = first_row + tl.arange(0, ROWS), tl.arange(0, KEY_BLOCK)
        value_dims, table = tl.arange(0, VALUE_BLOCK), block_tables + tl.load(tile + 3)
        valid, head = rows < count * GROUP, kv_head * GROUP + rows % GROUP
        token, place = tl.load(tile) + rows // GROUP, position + rows // GROUP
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

        end = tl.minimum(begin + share, high)
        for start in range(begin, end, KEYS):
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
            visible = (keys[None, :] <= place[:, None]) & (keys[None, :] > (place - window)[:, None])
            scores = tl.where(visible, scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
            row_sum = row_sum * rescale + tl.sum(weights, 1)
            acc = acc * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            row_max = new_max

        row_sum = tl.maximum(row_sum, 1e-30)
        acc /= row_sum[:, None]
        result, used = token * HEADS + head, tl.cdiv(high - low, share)
        wanted = valid[:, None] & (value_dims < VALUE)[None, :]
        tl.store(used_splits + token, used, mask=valid & (head + split == 0))  # once for each token
        if used == 1:
            rounded = acc.to(output.dtype.element_ty)
            tl.store(output + result[:, None] * VALUE + value_dims[None, :], rounded, mask=wanted)
        else:
            part = result * splits + split
            tl.store(parts + part[:, None] * VALUE + value_dims[None, :], acc, mask=wanted)
            tl.store(lse + part, row_max + tl.log(row_sum), mask=valid)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts,
    lse,
    used_splits,
    output,
    splits,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """The grid is tokens, and blocks of heads."""
    token = tl.program_id(0).to(tl.int64)
    used = tl.minimum(tl.load(used_splits + token), splits)  # a token in no tile has any number there
    if used > 1:
        heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
        result, split, dims = token * HEADS + heads, tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_BLOCK)
        part = result[:, None] * splits + split[None, :]
        exists = (heads < HEADS)[:, None] & (split < used)[None, :]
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
