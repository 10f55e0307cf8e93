# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
# Triton reads annotations as its own types, so run-time arguments have none.
"""The threshold of top-p sampling by a radix search, as a Triton kernel.

Floats from 0 to 1 are ordered as their 30 low bits are. Each pass over a row sums its weights above eight
pivots, which settles three bits. What is left after ten passes is the weight that a sort would find.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["width"])
def search(weights, wanted, threshold, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    need, digits, found = tl.load(wanted + row), tl.arange(0, 8), tl.zeros([], tl.int32)
    for place in range(10):
        pivots = found + (digits << (27 - 3 * place))
        sums = tl.zeros([8, BLOCK], tl.float32)
        for start in range(0, width, BLOCK):
            at = start + tl.arange(0, BLOCK)
            values = tl.load(weights + row * width + at, mask=at < width, other=0.0)[None, :]
            sums += tl.where(values.to(tl.int32, bitcast=True) >= pivots[:, None], values, 0.0)
        found = tl.max(tl.where(tl.sum(sums, 1) >= need, pivots, found))
    tl.store(threshold + row, tl.minimum(found.to(tl.float32, bitcast=True), 1.0))
