"""Matrix products on weights as they are published: a row for each output, in 32, 16 or 8 bits.

One kernel serves every number of tokens. A tile of a few rows and up to six tokens is accumulated in
registers as dot products, in float32, or in int32 for 8-bit weights. Each output is summed in the same
order whatever tile it is in, so a token's result does not depend on its batch or on the number of threads.

`pack` first copies the inputs into the order that the tile reads them in. It also applies what comes before
a product, an RMS norm or a gated SiLU, and `product` adds the bias or the residual.
"""

import ctypes
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from local_backend.kernels.cpu.language import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    Code,
    Module,
    Pointer,
    Processor,
    Record,
    Value,
    Variable,
    structure,
    vector,
)
from local_backend.kernels.cpu.pool import Operation, Step, token_range

Format: TypeAlias = Literal["float32", "bfloat16", "float16", "int8"]

COLUMN_MULTIPLE = 32
PANEL_ROWS = 32  # a task's rows, which stay in L2 while the tokens pass over them
_TILE_ROWS, _TILE_TOKENS = 4, 6
_CACHE_LINE = 64
_NEAR = 768  # how many bytes ahead a single pass over the weights prefetches
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}


class MatrixRecord(ctypes.Structure):
    """`bias` may be 0."""

    _fields_ = structure("weights rows bias")


class Pack(Operation):
    """With `is_gated`, a source row has the gates and then their values. `norm` is its weights, or 0."""

    _fields_ = structure("source source_stride columns packed is_gated norm", "epsilon")


class Product(Operation):
    """`matrices` have the same inputs, and their outputs lie side by side. A repeat is a panel of one."""

    _fields_ = structure("matrices row_bytes columns block_columns packed out out_stride accumulates")


class Embed(Operation):
    """Widens the row of each of the step's tokens. Rows of `out` are padded as the weights' are."""

    _fields_ = structure("weights row_bytes columns block_columns out")


class Quantize(Operation):
    """Each row counts as a token."""

    _fields_ = structure("source target row_bytes columns block_columns")


def padded(columns: int) -> int:
    return -(-columns // COLUMN_MULTIPLE) * COLUMN_MULTIPLE


def packed_stride(columns: int) -> int:
    """In floats. The extra cache line has a token's scale, and keeps rows out of each other's cache sets."""
    return padded(columns) + _CACHE_LINE // 4


def block_columns(target: Processor, kind: Format, columns: int) -> int:
    """How many columns are summed at a time.

    A block of a tile's inputs fits in L1. In 8 bits, a block of a row begins with a bfloat16 scale for each
    lane of the accumulator, so up to 128 weights share a scale, and their sum cannot overflow int32.
    """
    most = min(1024, 128 * target.lanes) if kind == "int8" else 1024
    return padded(-(-columns // -(-columns // most)))


def column_lanes(target: Processor) -> list[int]:
    """The lane that each 8-bit weight of a vector is summed in, and whose scale it has.

    x86 has an instruction that adds the products of neighbours, and NEON has one for each half of a vector.
    """
    return [at // 2 if target.is_x86 else at % target.lanes for at in range(2 * target.lanes)]


def build(module: Module, kind: Format) -> None:
    with module.function("pack", 3) as code:
        _pack(code, kind)
    with module.function("product", 3) as code:
        _product(code, kind)
    with module.function("embed", 3) as code:
        _embed(code, kind)
    if kind != "int8":
        with module.function("quantize", 3) as code:
            _quantize(code, kind)


def _packed_row(op: Record, columns: Value, token: Value) -> Pointer:
    return op.packed.pointer(F32) + token * (columns + _CACHE_LINE // 4)


def _magnitude(values: Value) -> Value:
    """As integers, which order as the floats do, and put NaN above all. So a maximum keeps a NaN."""
    return values.view(I32) & 0x7FFFFFFF


def _pack(code: Code, kind: Format) -> None:
    op, step = Record(code.arguments[0], Pack), Record(code.arguments[1], Step)
    lanes, width, given = code.target.lanes, 2 * code.target.lanes, op.columns
    columns, whole = given.ceil_div(COLUMN_MULTIPLE) * COLUMN_MULTIPLE, given - given % width
    is_gated, norm = op.is_gated > 0, op.norm
    for token in code.range(*token_range(op, step, code.arguments[2])):
        source, row = op.source.pointer(F32) + token * op.source_stride, _packed_row(op, columns, token)
        for at in code.range(whole, columns, width):
            (row + at).store(code.constant(0.0, F32, width))
        for start, stop, size in (0, whole, width), (whole, given, 1):
            for at in code.range(start, stop, size):
                values = Variable((source + at).load(size))
                with code.when(is_gated):
                    values.set(_silu(code, values) * (source + given + at).load(size))
                (row + at).store(values)
        with code.when(norm.differs(0)):
            _normalize(code, row, columns, given, norm.pointer(F32), op.epsilon)
        if kind == "bfloat16":  # a shift widens the even weights of a vector, and a mask the odd ones
            for at in code.range(0, columns, width):
                (row + at).store((row + at).load(width).pick([*range(0, width, 2), *range(1, width, 2)]))
        if kind == "int8":  # 16 bits, since a few activations are a thousand times the others
            largest = code.zeros(I32, lanes)
            for at in code.range(0, columns, lanes):
                largest.set(largest.max(_magnitude((row + at).load(lanes))))
            row[columns] = scale = (largest.fold(Value.max)[0].view(F32) / 32767.0).max(1e-30)
            inverse = code.constant(1.0, F32) / scale
            for at in code.range(0, columns, width):
                (row.to(I16) + at).store(_rounded((row + at).load(width) * inverse).to(I16))


def _silu(code: Code, x: Value) -> Value:
    small = code.exp(-code.math("fabs", x))
    return x * (x < 0.0).select(small, 1.0) / (small + 1.0)


def _rounded(values: Value) -> Value:
    """The nearest integers, in the low 22 bits."""
    return (values + 1.5 * 2**23).view(I32)


def _normalize(
    code: Code, row: Pointer, columns: Value, size: Value, weight: Pointer, epsilon: Value
) -> None:
    width = 2 * code.target.lanes
    squares = code.zeros(F32, width)
    for at in code.range(0, columns, width):
        values = (row + at).load(width)
        squares.set(code.math("fma", values, values, squares))
    scale = code.constant(1.0, F32) / code.math("sqrt", squares.sum() / size.to(F32) + epsilon)
    for at in code.range(0, columns, width):
        (row + at).store((row + at).load(width) * scale * (weight + at).load(width))


def _product(code: Code, kind: Format) -> None:
    op, step, task = Record(code.arguments[0], Product), Record(code.arguments[1], Step), code.arguments[2]
    first_token, end_token = token_range(op, step, task)
    panel, address, column = Variable(task % op.repeats), Variable(op.matrices), code.zeros(I64)
    matrix = Record(address, MatrixRecord)
    with code.loop(lambda: panel * PANEL_ROWS >= matrix.rows):
        panel.set(panel - matrix.rows.ceil_div(PANEL_ROWS))
        column += matrix.rows
        address += ctypes.sizeof(MatrixRecord)
    first_row = panel * PANEL_ROWS
    num_rows, row_bytes = (matrix.rows - first_row).min(PANEL_ROWS), op.row_bytes
    weights, out = matrix.weights + first_row * row_bytes, op.out.pointer(F32) + column + first_row
    for one in code.range(first_token, end_token):
        _begin_sums(code, op, matrix, out + one * op.out_stride, first_row, num_rows)

    tiles, num_tokens = _Tiles(code, kind, op, weights, out), end_token - first_token
    with code.when((num_tokens <= _TILE_TOKENS) & num_rows.equals(PANEL_ROWS)):
        tiles.one_pass(first_token, num_tokens)
        code.leave()
    tiles.passes(num_rows, first_token, end_token)


def _begin_sums(code: Code, op: Record, matrix: Record, out: Pointer, first_row: Value, count: Value) -> None:
    """A token's outputs start as the bias, added to the residual if the product accumulates."""
    bias, whole = matrix.bias.pointer(F32) + first_row, count - count % PANEL_ROWS
    for start, stop, size in (0, whole, PANEL_ROWS), (whole, count, 1):
        for at in code.range(start, stop, size):
            with code.when(op.accumulates.equals(0)):
                (out + at).store(code.constant(0.0, F32, size))
            with code.when(matrix.bias.differs(0)):
                (out + at).store((out + at).load(size) + (bias + at).load(size))


class _Block(NamedTuple):
    """`size` columns from `start`, which lie `offset` bytes into a row."""

    start: Value
    size: Value
    offset: Value


class _Tiles:
    """Writes the loops over a panel's tiles, and their innermost loop."""

    def __init__(self, code: Code, kind: Format, op: Record, weights: Value, out: Pointer) -> None:
        self._code, self._kind, self._op, self._lanes = code, kind, op, code.target.lanes
        self._weights, self._out = weights.pointer(I8), out
        self._columns, self._row_bytes, self._out_stride = op.columns, op.row_bytes, op.out_stride

    def one_pass(self, token: Value, count: Value) -> None:
        """For a few tokens, which wait for memory.

        A tile's rows lie far apart, so that each is part of a long sequential stream. Reading
        neighbouring rows in turns takes a quarter longer.
        """
        code = self._code

        def prefetch(rows: list[Pointer]) -> None:
            for row in rows:
                (row + _NEAR).prefetch()

        for tokens in code.cases(count, range(1, _TILE_TOKENS + 1)):
            gap = PANEL_ROWS // (2 if self._kind == "int8" else self._tile_rows(tokens))
            rows = range(0, PANEL_ROWS, gap)
            for first in code.range(0, gap):
                with code.when(first.equals(gap - 1)):  # start the next panel's streams
                    for at in code.range(0, _NEAR, _CACHE_LINE):
                        for row in rows:
                            (self._weights + self._row_bytes * (PANEL_ROWS + row) + at).prefetch()
                for block in self._blocks():
                    self._tile(first, rows, token, tokens, block, prefetch)

    def passes(self, num_rows: Value, first_token: Value, end_token: Value) -> None:
        """A block of a tile's inputs stays in L1, while the next panel comes from memory bit by bit."""
        code, token, whole = self._code, Variable(first_token), num_rows - num_rows % _TILE_ROWS
        num_passes, ahead = (end_token - token).ceil_div(_TILE_TOKENS), Variable(num_rows * self._row_bytes)

        def prefetch(rows: list[Pointer]) -> None:
            num_bytes = 2 * self._lanes * _BYTES[self._kind] * len(rows)
            for _ in range(lines := -(-num_bytes // _CACHE_LINE)):
                (self._weights + ahead).prefetch()
                ahead.set(ahead + code.constant(num_bytes // lines, I64).ceil_div(num_passes))

        for done in code.range(0, num_passes):
            count = (end_token - token).ceil_div(num_passes - done)
            for block in self._blocks():
                for tokens in code.cases(count, range(1, _TILE_TOKENS + 1)):
                    rows = range(self._tile_rows(tokens))
                    for first in code.range(0, whole, len(rows)):
                        self._tile(first, rows, token, tokens, block, prefetch)
                for first in code.range(whole, num_rows):
                    for one in code.range(token, token + count):
                        self._tile(first, range(1), one, 1, block, prefetch)
            token += count

    def _tile_rows(self, num_tokens: int) -> int:
        # Registers that are not for sums. For NEON, LLVM loads both halves of the operands at once.
        target = self._code.target
        spare = 6 if target.is_x86 else 16
        return _TILE_ROWS if _TILE_ROWS * num_tokens + spare <= target.registers else _TILE_ROWS // 2

    def _blocks(self) -> Iterator[_Block]:
        offset, most = self._code.zeros(I64), self._op.block_columns
        for start in self._code.range(0, self._columns, most):
            size = (self._columns - start).min(most)
            yield _Block(start, size, offset.get())
            offset += size * _BYTES[self._kind] + (2 * self._lanes if self._kind == "int8" else 0)

    def _tile(
        self,
        first_row: Value,
        row_offsets: range,
        token: Value,
        num_tokens: int,
        block: _Block,
        prefetch: Callable[[list[Pointer]], None],
    ) -> None:
        """Add a block's products to the outputs. `prefetch` is given where each row is being read."""
        code, lanes, is_int8, start = self._code, self._lanes, self._kind == "int8", block.start
        rows = [self._weights + (first_row + row) * self._row_bytes + block.offset for row in row_offsets]
        inputs = [_packed_row(self._op, self._columns, token + one) for one in range(num_tokens)]
        sums = [[code.zeros(I32 if is_int8 else F32, lanes) for _ in rows] for _ in inputs]
        for at in code.range(0, block.size, 2 * lanes):
            prefetch([row + at * _BYTES[self._kind] for row in rows])
            if is_int8:
                pairs = [(row + at + 2 * lanes).load(2 * lanes).to(I16) for row in rows]
                for source, totals in zip(inputs, sums, strict=True):
                    values = (source.to(I16) + start + at).load(2 * lanes)
                    for weights, total in zip(pairs, totals, strict=True):
                        _add_products(code, total, weights, values)
                continue
            for half in range(2):
                if half and code.target.registers == 16:  # or LLVM would spill the weights to keep them
                    code.forget_loads()
                widened = [self._widen(row, at, half) for row in rows]
                for source, totals in zip(inputs, sums, strict=True):
                    values = (source + start + at + half * lanes).load(lanes)
                    for weights, total in zip(widened, totals, strict=True):
                        total.set(code.math("fma", weights, values, total))
        scales = [_from_bfloat16(row.to(I16).load(lanes)) for row in rows] if is_int8 else []
        for one, (source, totals) in enumerate(zip(inputs, sums, strict=True)):
            if is_int8:
                scaled = [total.to(F32) * scale for total, scale in zip(totals, scales, strict=True)]
                result = _sum_each(scaled) * source[self._columns]
            else:
                result = _sum_each([*totals])
            out = self._out + (token + one) * self._out_stride + first_row
            if row_offsets.step == 1:
                out.store(out.load(len(rows)) + result)
            else:
                for lane, row in enumerate(row_offsets):
                    out[row] += result[lane]

    def _widen(self, row: Pointer, at: Value, half: int) -> Value:
        if self._kind == "bfloat16":
            pairs = (row.to(I16) + at).to(I32).load(self._lanes)
            return (pairs & -0x10000 if half else pairs << 16).view(F32)
        return _load_floats(row, self._kind, at + half * self._lanes, self._lanes)


def _from_bfloat16(bits: Value) -> Value:
    return (bits.to(I32) << 16).view(F32)


def _load_floats(row: Pointer, kind: Format, at: Value, width: int) -> Value:
    if kind == "bfloat16":
        return _from_bfloat16((row.to(I16) + at).load(width))
    return (row.to(F16) + at).load(width).to(F32) if kind == "float16" else (row.to(F32) + at).load(width)


def _add_products(code: Code, total: Variable, left: Value, right: Value) -> None:
    """Add two int16 products to each int32 lane. With VNNI or NEON, LLVM fuses the additions."""
    lanes = code.target.lanes
    if code.target.is_x86:
        name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        total += code.call(name, vector(I32, lanes), left.ir, right.ir)
        return
    for half in range(lanes), range(lanes, 2 * lanes):
        total += left.pick(half).to(I32) * right.pick(half).to(I32)


def _sum_each(vectors: list[Value]) -> Value:
    """The sums of one, two or four vectors. Only the last steps cross 128-bit lanes, which is slow."""
    width = vectors[0].width or 1

    def merge(left: Value, right: Value, patterns: list[tuple[int, int, int, int]]) -> Value:
        low, high = ([base + at for base in range(0, width, 4) for at in one] for one in patterns)
        return left.pick(low, right) + left.pick(high, right)

    a, b, c, d = vectors * (4 // len(vectors))
    by_ones = [(0, width, 1, width + 1), (2, width + 2, 3, width + 3)]
    by_twos = [(0, 1, width, width + 1), (2, 3, width + 2, width + 3)]
    merged = merge(merge(a, b, by_ones), merge(c, d, by_ones), by_twos)
    return merged.fold(Value.__add__, 4).pick(range(len(vectors)))


def _embed(code: Code, kind: Format) -> None:
    op, step, lanes = Record(code.arguments[0], Embed), Record(code.arguments[1], Step), code.target.lanes
    width = 2 * lanes
    for token in code.range(*token_range(op, step, code.arguments[2])):
        row = (op.weights + step.tokens.pointer(I64)[token] * op.row_bytes).pointer(I8)
        out = op.out.pointer(F32) + token * op.columns
        for at in code.range(0, op.columns, width):
            if kind == "int8":
                block = at // op.block_columns
                scales = _from_bfloat16((row + block * (op.block_columns + width)).to(I16).load(lanes))
                weights = (row + at + (block + 1) * width).load(width).to(F32)
                (out + at).store(weights * scales.pick(column_lanes(code.target)))
            else:
                (out + at).store(_load_floats(row, kind, at, width))


def _quantize(code: Code, kind: Format) -> None:
    """Round rows of `kind` to 8 bits, symmetrically."""
    op, step, lanes = Record(code.arguments[0], Quantize), Record(code.arguments[1], Step), code.target.lanes
    width, lane_of = 2 * lanes, column_lanes(code.target)
    by_lane = sorted(range(width), key=lane_of.__getitem__)
    for row in code.range(*token_range(op, step, code.arguments[2])):
        source = (op.source + row * op.columns * _BYTES[kind]).pointer(I8)
        address = Variable(op.target + row * op.row_bytes)
        for start in code.range(0, op.columns, op.block_columns):
            end, largest = (start + op.block_columns).min(op.columns), code.zeros(I32, width)
            for at in code.range(start, end, width):
                largest.set(largest.max(_magnitude(_load_floats(source, kind, at, width))))
            largest_of_lane = largest.pick(by_lane[::2]).max(largest.pick(by_lane[1::2]))
            exact = (largest_of_lane.view(F32) / 127.0).max(1e-30)
            scales = ((exact.view(I32) + 0xFFFF) >> 16).to(I16)  # rounded up, so that no weight passes 127
            address.pointer(I16).store(scales)
            inverse = (code.constant(1.0, F32) / _from_bfloat16(scales)).pick(lane_of)
            for at in code.range(start, end, width):
                address += width
                address.pointer(I8).store(_rounded(_load_floats(source, kind, at, width) * inverse).to(I8))
            address += width
