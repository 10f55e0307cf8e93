"""Paged attention with an online softmax, and the kernel that rotates and stores new keys and values.

In a block of the KV cache, each head has its keys transposed, a row of 16 slots for each dimension, and then
its values. So scores and outputs are both sums of a number times a vector, with no sum across lanes.

A task takes consecutive tokens of the step, for one KV head, through the keys a chunk at a time. Neighbours
whose tables have the same blocks for a chunk, as under a shared prefix, share the reading of it.
"""

import math
import operator

from local_backend.engine.block_pool import BLOCK_SIZE
from local_backend.kernels.cpu.language import (
    F32,
    I32,
    I64,
    Code,
    Module,
    Pointer,
    Record,
    Value,
    Variable,
    structure,
)
from local_backend.kernels.cpu.pool import Operation, Step, token_range

MAX_TASK_QUERIES = 48
_CHUNK_BLOCKS = 4
_CHUNK = _CHUNK_BLOCKS * BLOCK_SIZE
_TILE_QUERIES = 6


class Store(Operation):
    """`queries` and `kv` have a row for each token. Queries are normalised and rotated in place.

    The norms are their weights, or 0.
    """

    _fields_ = structure(
        "queries query_stride kv kv_stride heads kv_heads cache rotates query_norm key_norm", "epsilon"
    )


class Attend(Operation):
    """A repeat is `group` query heads that share a KV head. `window`, `sinks` and `softcap` may be 0."""

    _fields_ = structure("queries query_stride out heads kv_heads group cache window sinks", "scale softcap")


def build(module: Module, key_size: int, value_size: int) -> None:
    with module.function("store", 3) as code:
        _store(code, key_size, value_size)
    with module.function("attend", 3) as code:
        _Attention(code, key_size, value_size).write()


def _keys(op: Record, block: Value, head: Value, head_size: int) -> Pointer:
    return op.cache.pointer(F32) + (block * op.kv_heads + head) * (head_size * BLOCK_SIZE)


def _store(code: Code, key_size: int, value_size: int) -> None:
    op, step, half = Record(code.arguments[0], Store), Record(code.arguments[1], Step), key_size // 2

    def prepare(head: Pointer, norm: Value, token: Value) -> None:
        with code.when(norm.differs(0)):
            values, width = head.load(key_size), math.gcd(key_size, 16)
            squares = code.zeros(F32, width)
            for at in range(0, key_size, width):
                squares += (head + at).load(width) * (head + at).load(width)
            scale = code.constant(1.0, F32) / code.math("sqrt", squares.sum() / float(key_size) + op.epsilon)
            head.store(values * scale * norm.pointer(F32).load(key_size))
        with code.when(op.rotates > 0):
            angles = step.rotations.pointer(F32) + step.positions.pointer(I64)[token] * key_size
            cos, sin = angles.load(half), (angles + half).load(half)
            first, second = head.load(half), (head + half).load(half)
            head.store(first * cos - second * sin)
            (head + half).store(second * cos + first * sin)

    for token in code.range(*token_range(op, step, code.arguments[2])):
        for head in code.range(0, op.heads):
            prepare(op.queries.pointer(F32) + token * op.query_stride + head * key_size, op.query_norm, token)
        kv, slot = op.kv.pointer(F32) + token * op.kv_stride, step.slots.pointer(I64)[token]
        for head in code.range(0, op.kv_heads):
            prepare(key := kv + head * key_size, op.key_norm, token)
            stored, place = _keys(op, slot // BLOCK_SIZE, head, key_size + value_size), slot % BLOCK_SIZE
            for at in code.range(0, key_size):
                stored[at * BLOCK_SIZE + place] = key[at]
            value = kv + op.kv_heads * key_size + head * value_size
            (stored + key_size * BLOCK_SIZE + place * value_size).store(value.load(value_size))


class _Attention:
    """Writes the kernel. A query is one head of one token, and its output accumulates in place."""

    def __init__(self, code: Code, key_size: int, value_size: int) -> None:
        self._code, self._key_size, self._value_size = code, key_size, value_size
        self._op, self._step = Record(code.arguments[0], Attend), Record(code.arguments[1], Step)
        # What six queries can accumulate in registers, beside the vectors that they multiply.
        self._tile_width = 64 if code.target.lanes == 16 else 16
        self._inputs, self._outputs, self._positions, self._tables = (
            code.array(I64, MAX_TASK_QUERIES) for _ in range(4)
        )
        self._maxima, self._totals = (code.array(F32, MAX_TASK_QUERIES) for _ in range(2))
        self._scores, self._decays = code.array(F32, _TILE_QUERIES * _CHUNK), code.array(F32, _TILE_QUERIES)
        self._blocks = code.array(I64, _CHUNK_BLOCKS)

    def write(self) -> None:
        code, op = self._code, self._op
        first_head = code.arguments[2] % op.repeats * op.group
        self._kv_head = first_head // (op.heads // op.kv_heads)
        self._window = (op.window > 0).select(op.window.min(1 << 30), 1 << 30)
        count, least, most = self._begin(first_head)
        first_chunk = (least + 1 - self._window).max(0) // _CHUNK * _CHUNK
        for chunk in code.range(first_chunk, most + 1, _CHUNK):
            first = code.zeros(I64)
            with code.loop(operator.lt, first, count):
                size, end = self._find_tile(first.get(), count, chunk)
                with code.when(end > chunk):
                    self._attend(first.get(), size, chunk, end - chunk)
                first += size
        for query in code.range(0, count):
            out = self._outputs[query].pointer(F32)
            out.store(out.load(self._value_size) / self._totals[query])

    def _begin(self, first_head: Value) -> tuple[Value, Value, Value]:
        """List the task's queries. Gives their number, and their least and greatest position."""
        code, op, step = self._code, self._op, self._step
        count, least, most = code.zeros(I64), Variable(code.constant(1 << 40, I64)), code.zeros(I64)
        for token in code.range(*token_range(op, step, code.arguments[2])):
            position = step.positions.pointer(I64)[token]
            least.set(least.min(position))
            most.set(most.max(position))
            for head in code.range(first_head, first_head + op.group):
                self._inputs[count] = op.queries + (token * op.query_stride + head * self._key_size) * 4
                self._outputs[count] = out = op.out + (token * op.heads + head) * (self._value_size * 4)
                out.pointer(F32).store(code.constant(0.0, F32, self._value_size))
                self._positions[count], self._tables[count] = position, step.tables.pointer(I64)[token]
                self._maxima[count], self._totals[count] = -1e38, 0.0
                with code.when(op.sinks.differs(0)):  # a sink takes a share, and contributes nothing
                    self._maxima[count], self._totals[count] = op.sinks.pointer(F32)[head], 1.0
                count += 1
        return count.get(), least.get(), most.get()

    def _find_tile(self, first: Value, count: Value, chunk: Value) -> tuple[Value, Value]:
        """How many queries from `first` read the same blocks of the chunk, and where their keys end."""
        code, table = self._code, self._tables[first]

        def end_of(query: Value) -> Value:
            position = self._positions[query]
            is_in_window = position - self._window < chunk + _CHUNK - 1
            return is_in_window.select((position + 1).min(chunk + _CHUNK), 0)

        def blocks_of(address: Value) -> Value:
            return (address.pointer(I64) + chunk // BLOCK_SIZE).load(_CHUNK_BLOCKS)

        size, end = Variable(code.constant(1, I64)), Variable(end_of(first))
        is_open = Variable(end > chunk)
        with code.loop(lambda: is_open & (size < _TILE_QUERIES) & (first + size < count)):
            other, other_end = self._tables[first + size], end_of(first + size)
            is_open.set(other.equals(table) & (other_end > chunk))
            with code.when(other.differs(table) & (end.min(other_end) >= chunk + _CHUNK)):
                is_open.set(blocks_of(other).equals(blocks_of(table)).fold(Value.__and__)[0])
            with code.when(is_open):
                size += 1
                end.set(end.max(other_end))
        return size.get(), end.get()

    def _attend(self, first: Value, size: Value, chunk: Value, num_keys: Value) -> None:
        code, table = self._code, self._tables[first].pointer(I64) + chunk // BLOCK_SIZE
        block_bytes = (self._key_size + self._value_size) * BLOCK_SIZE * 4
        for index in range(_CHUNK_BLOCKS):  # past the end, the last block stands in and is masked
            block = table[((num_keys - 1) // BLOCK_SIZE).min(index)]
            self._blocks[index] = self._op.cache + (block * self._op.kv_heads + self._kv_head) * block_bytes
        for tile in code.cases(size, range(1, _TILE_QUERIES + 1)):
            self._score(first, tile, num_keys)
        for query in code.range(0, size):
            self._softmax(first + query, query, chunk)
        for tile in code.cases(size, range(1, _TILE_QUERIES + 1)):
            for start in range(0, self._value_size, self._tile_width):
                self._weigh(first, tile, num_keys, start, min(self._tile_width, self._value_size - start))

    def _score(self, first: Value, size: int, num_keys: Value) -> None:
        code = self._code
        at_once = _CHUNK_BLOCKS if size == 1 else self._tile_width // BLOCK_SIZE
        queries = [self._inputs[first + one].pointer(F32) for one in range(size)]
        for block in code.range(0, num_keys.ceil_div(BLOCK_SIZE), at_once):
            blocks = [self._blocks[block + one].pointer(F32) for one in range(at_once)]
            sums = [[code.zeros(F32, BLOCK_SIZE) for _ in blocks] for _ in queries]
            for at in code.range(0, self._key_size):
                keys = [(one + at * BLOCK_SIZE).load(BLOCK_SIZE) for one in blocks]
                if size <= 3:  # decode, which waits for memory
                    for one in blocks:
                        (one + (at + self._key_size) * BLOCK_SIZE).prefetch()
                for query, totals in zip(queries, sums, strict=True):
                    for key, total in zip(keys, totals, strict=True):
                        total.set(code.math("fma", query[at], key, total))
            for row, totals in enumerate(sums):
                for index, total in enumerate(totals):
                    (self._scores + row * _CHUNK + (block + index) * BLOCK_SIZE).store(total)

    def _softmax(self, query: Value, row: Value, chunk: Value) -> None:
        """Turn a row of scores into weights, against the greatest score so far."""
        code, op, lanes = self._code, self._op, self._code.target.lanes
        scores, last = self._scores + row * _CHUNK, (self._positions[query] - chunk).to(I32)
        greatest = Variable(self._maxima[query].splat(lanes))
        for at in code.range(0, _CHUNK, lanes):
            scaled = Variable((scores + at).load(lanes) * op.scale)
            with code.when(op.softcap > 0.0):
                growth = code.exp(scaled / op.softcap * 2.0)
                scaled.set((growth - 1.0) / (growth + 1.0) * op.softcap)
            keys = code.constant(list(range(lanes)), I32, lanes) + at.to(I32)
            is_seen = (keys <= last) & (keys > last - self._window.to(I32))
            (scores + at).store(masked := is_seen.select(scaled, -math.inf))
            greatest.set(greatest.max(masked))
        maximum, total = greatest.fold(Value.max)[0], code.zeros(F32, lanes)
        for at in code.range(0, _CHUNK, lanes):
            (scores + at).store(weights := code.exp((scores + at).load(lanes) - maximum))
            total += weights
        self._decays[row] = decay = code.exp(self._maxima[query] - maximum)
        self._maxima[query], self._totals[query] = maximum, self._totals[query] * decay + total.sum()

    def _weigh(self, first: Value, size: int, num_keys: Value, start: int, width: int) -> None:
        """Add the weighted values to `width` dimensions of the outputs."""
        code = self._code
        outs = [self._outputs[first + one].pointer(F32) + start for one in range(size)]
        sums = [Variable(out.load(width) * self._decays[one]) for one, out in enumerate(outs)]
        for key in code.range(0, num_keys, BLOCK_SIZE):
            values = self._blocks[key // BLOCK_SIZE].pointer(F32) + self._key_size * BLOCK_SIZE + start
            # No further than the last key, since a slot that was never written may hold NaN.
            for at in code.range(0, (num_keys - key).min(BLOCK_SIZE)):
                value = (values + at * self._value_size).load(width)
                for one, total in enumerate(sums):
                    total.set(code.math("fma", self._scores[key + at + one * _CHUNK], value, total))
        for out, total in zip(outs, sums, strict=True):
            out.store(total)
