"""A weight matrix in the form that the product kernel reads, and the operations that multiply by it."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn import functional

from local_backend.kernels.cpu import compiler, products
from local_backend.kernels.cpu.language import Processor
from local_backend.kernels.cpu.pool import Operation, Program, Step, ThreadPool
from local_backend.kernels.cpu.products import Format

_FORMATS: dict[torch.dtype, Format] = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.int8: "int8",
}
_TOKENS_PER_PACK, _TOKENS_PER_PRODUCT, _ROWS_PER_QUANTIZE = 8, 96, 64
_TOKENS_AT_ONCE = 1024  # a vision tower has many more, whose packed copy would be large


class Matrix(NamedTuple):
    """`data` has a row for each output, and may be mapped from a file."""

    data: torch.Tensor
    columns: int
    target: Processor | None = None
    """What 8-bit rows are laid out for."""

    @classmethod
    def of(cls, weight: torch.Tensor) -> Self:
        """It shares the memory of a contiguous weight, unless the rows need padding."""
        columns = weight.shape[1]
        if extra := products.padded(columns) - columns:
            weight = functional.pad(weight, (0, extra))
        return cls(weight.contiguous(), columns)

    @property
    def kind(self) -> Format:
        return _FORMATS[self.data.dtype]

    @property
    def row_bytes(self) -> int:
        return self.data.shape[1] * self.data.element_size()

    def rows(self, which: torch.Tensor | slice) -> Self:
        data = self.data[which] if isinstance(which, slice) else self.data.index_select(0, which)
        return self._replace(data=data)

    def to_float(self) -> torch.Tensor:
        """In plain PyTorch."""
        if self.target is None:
            return self.data[:, : self.columns].float()
        lanes, lane_of, blocks = self.target.lanes, products.column_lanes(self.target), []
        size = products.block_columns(self.target, "int8", self.columns)
        for block in self.data.split(2 * lanes + size, 1):
            scales = block[:, : 2 * lanes].view(torch.bfloat16).float()[:, None, lane_of]
            blocks.append(block[:, 2 * lanes :].unflatten(1, (-1, 2 * lanes)) * scales)
        return torch.cat(blocks, 1).flatten(1)[:, : self.columns]

    def lookup(self, target: Processor, out: torch.Tensor) -> Operation:
        """An operation that puts each token's row into `out`, which is as wide as a padded row."""
        return products.Embed(
            kernel=compiler.load(target, products.build, self.kind)("embed"),
            repeats=1,
            tokens_per_task=_TOKENS_PER_PACK,
            weights=self.data.data_ptr(),
            row_bytes=self.row_bytes,
            columns=products.padded(self.columns),
            block_columns=products.block_columns(target, self.kind, self.columns),
            out=out.data_ptr(),
        )

    def empty_int8(self, target: Processor) -> Self:
        rows, columns = self.data.shape
        num_blocks = -(-columns // products.block_columns(target, "int8", self.columns))
        # From NumPy, which asks for huge pages.
        data = np.empty((rows, columns + num_blocks * 2 * target.lanes), np.int8)
        return self._replace(data=torch.from_numpy(data), target=target)

    def quantize_into(self, rounded: Self, pool: ThreadPool) -> None:
        operation = products.Quantize(
            kernel=compiler.load(pool.target, products.build, self.kind)("quantize"),
            repeats=1,
            tokens_per_task=_ROWS_PER_QUANTIZE,
            source=self.data.data_ptr(),
            target=rounded.data.data_ptr(),
            row_bytes=rounded.row_bytes,
            columns=self.data.shape[1],
            block_columns=products.block_columns(pool.target, "int8", self.columns),
        )
        pool.run(Program([operation]), Step(len(self.data)))


class Norm(NamedTuple):
    """An RMS norm."""

    weight: torch.Tensor
    epsilon: float


class Linear:
    """Matrices that take the same inputs, with the norm or the gated SiLU that comes before them.

    Its two operations are `pack` and `product`. Each use binds them to its buffers.
    """

    def __init__(
        self,
        target: Processor,
        matrices: Sequence[Matrix],
        biases: Sequence[torch.Tensor | None],
        *,
        norm: Norm | None = None,
        is_gated: bool = False,
        accumulates: bool = False,
    ) -> None:
        if len({one.kind for one in matrices}) > 1:  # the inputs are packed for one type
            matrices = [Matrix.of(one.to_float()) for one in matrices]
        first = matrices[0]
        self.columns, self.width = first.columns, sum(len(one.data) for one in matrices)
        columns = products.padded(self.columns)
        biases = [None if bias is None else bias.float().contiguous() for bias in biases]
        records = (products.MatrixRecord * len(matrices))()
        for record, matrix, bias in zip(records, matrices, biases, strict=True):
            record.weights, record.rows = matrix.data.data_ptr(), len(matrix.data)
            record.bias = 0 if bias is None else bias.data_ptr()
        address = compiler.load(target, products.build, first.kind)
        self._pack = products.Pack(
            address("pack"), 0, 1, _TOKENS_PER_PACK, columns=self.columns, is_gated=is_gated
        )
        gains = None
        if norm is not None:
            gains = functional.pad(norm.weight.float(), (0, columns - self.columns)).contiguous()
            self._pack.norm, self._pack.epsilon = gains.data_ptr(), norm.epsilon
        self._product = products.Product(
            kernel=address("product"),
            repeats=sum(-(-len(one.data) // products.PANEL_ROWS) for one in matrices),
            tokens_per_task=_TOKENS_PER_PRODUCT,
            matrices=ctypes.addressof(records),
            row_bytes=first.row_bytes,
            columns=columns,
            block_columns=products.block_columns(target, first.kind, self.columns),
            accumulates=accumulates,
        )
        self._keeps_alive = matrices, biases, records, gains

    def bind(self, source: torch.Tensor, packed: torch.Tensor, out: torch.Tensor) -> list[Operation]:
        """`source` and `out` have a row of float32 for each token, and `packed` is scratch space."""
        pack, product = (type(one).from_buffer_copy(one) for one in (self._pack, self._product))
        pack.source, pack.source_stride = source.data_ptr(), source.stride(0)
        pack.packed = product.packed = packed.data_ptr()
        product.out, product.out_stride = out.data_ptr(), out.stride(0)
        return [pack, product]

    def __call__(self, pool: ThreadPool, inputs: torch.Tensor) -> torch.Tensor:
        source = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        count, expected = source.shape[0], self.columns * (2 if self._pack.is_gated else 1)
        if source.dtype != torch.float32 or source.shape[1] != expected:
            raise ValueError(f"expected {expected} columns of float32, not {source.shape} of {source.dtype}")
        packed = source.new_empty(min(count, _TOKENS_AT_ONCE), products.packed_stride(self.columns))
        out = torch.from_numpy(np.empty((count, self.width), np.float32))  # in huge pages, if it is large
        for at in range(0, count, _TOKENS_AT_ONCE):
            rows = (source[at:], out[at:]) if at else (source, out)  # slicing is slow beside a small product
            pool.run(Program(self.bind(rows[0], packed, rows[1])), Step(min(count - at, _TOKENS_AT_ONCE)))
        return out.view(*inputs.shape[:-1], self.width)
