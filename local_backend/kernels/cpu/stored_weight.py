"""Weights that stay in the type that they are stored in, inside a model that computes in float32.

To the model a `StoredWeight` is a float32 tensor. Products with it go to the kernels, a lookup widens only
its rows, and any other use gets a float32 copy for that moment. So no family needs code of its own.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from local_backend.kernels.cpu.matrix import Linear, Matrix
from local_backend.kernels.cpu.pool import ThreadPool

_FLOATS = torch.float32, torch.bfloat16, torch.float16
_PLAIN_PIECE = 1 << 18  # weights that the plain product widens at a time, which then fit in L2
_DESCRIBING = {
    *("dim", "element_size", "is_complex", "is_contiguous", "is_floating_point", "numel", "size", "stride"),
    *("__hash__", "__len__", "requires_grad_"),
}
_VIEWS = {"T", "mT", "H", "mH", "real"}  # the attributes that have values, beside `data`
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}


class StoredWeight(torch.Tensor):
    """A matrix, or a stack of experts' matrices. Without a `pool`, its products are plain PyTorch."""

    matrix: Matrix
    """The experts' rows follow one another."""
    is_transposed: bool
    """Whether the model sees a column for each output, and not a row."""
    pool: ThreadPool | None
    _linear: Linear | None
    _experts: dict[int, "StoredWeight"]

    def __new__(cls, matrix: Matrix, shape: tuple[int, ...], is_transposed: bool) -> Self:
        weight: Self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=matrix.data.device
        )
        weight.is_transposed, weight._is_param = is_transposed, True
        weight.reset(matrix, None)
        return weight

    @classmethod
    def of(cls, tensor: torch.Tensor, is_transposed: bool) -> Self:
        return cls(_as_matrix(tensor, is_transposed), tuple(tensor.shape), is_transposed)

    def reset(self, matrix: Matrix, pool: ThreadPool | None) -> None:
        self.matrix, self.pool, self._linear, self._experts = matrix, pool, None, {}

    def to_float(self) -> torch.Tensor:
        if self.is_transposed:
            return self.matrix.to_float().view(*self.shape[:-2], self.shape[-1], -1).mT.contiguous()
        return self.matrix.to_float().view(self.shape).contiguous()

    def product(self, inputs: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        matrix = self.matrix
        if self.pool is None:
            size = max(1, _PLAIN_PIECE // matrix.columns)
            product = inputs.new_empty(*inputs.shape[:-1], len(matrix.data))
            for at in range(0, len(matrix.data), size):
                rows = slice(at, at + size)
                product[..., rows] = functional.linear(inputs, matrix.rows(rows).to_float())
        else:
            self._linear = self._linear or Linear(self.pool.target, [matrix], [None])
            product = self._linear(self.pool, inputs)
        return product if bias is None else product.add_(bias)

    def expert(self, index: int) -> "StoredWeight":
        if index not in self._experts:
            count, *shape = self.shape
            size = len(self.matrix.data) // count
            start = range(count)[index] * size
            one = StoredWeight(self.matrix.rows(slice(start, start + size)), tuple(shape), self.is_transposed)
            one.pool, self._experts[index] = self.pool, one
        return self._experts[index]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("__get__", "__set__"):
                return _attribute(function, *args)
            if name in _DESCRIBING:
                return function(*args, **kwargs)
            with contextlib.suppress(_NoShortcut):
                return _shortcut(name, args, kwargs)
            widened, options = tree_map_only(StoredWeight, StoredWeight.to_float, (args, kwargs))
            result = function(*widened, **options)
            is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
            if is_in_place and args and isinstance(args[0], StoredWeight):  # as when RWKV rescales its layers
                return _assign(args[0], widened[0])
            return result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        widened, options = tree_map_only(StoredWeight, StoredWeight.to_float, (args, kwargs or {}))
        return function(*widened, **options)


class _NoShortcut(Exception):
    """The operation needs a float32 copy."""


def _as_matrix(tensor: torch.Tensor, is_transposed: bool) -> Matrix:
    return Matrix.of((tensor.mT if is_transposed else tensor).flatten(0, -2))


def _assign(weight: StoredWeight, values: torch.Tensor) -> StoredWeight:
    weight.reset(_as_matrix(values, weight.is_transposed), weight.pool)
    return weight


def _attribute(accessor: Any, weight: StoredWeight, *value: Any) -> Any:
    name = accessor.__self__.__name__
    if name == "data":
        return _assign(weight, *value) if value and value[0] is not weight else weight
    return accessor(weight.to_float() if name in _VIEWS else weight, *value)


def _shortcut(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The uses that models make of their large weights."""
    match name, args:
        case "linear", (inputs, StoredWeight(ndim=2, is_transposed=False) as weight, *bias) if _is_input(
            inputs
        ):
            return weight.product(inputs, *bias, **kwargs)
        case "embedding", (tokens, StoredWeight(ndim=2, is_transposed=False) as weight, *_):
            if kwargs.get("max_norm") is None:
                return weight.matrix.rows(tokens.flatten()).to_float().view(*tokens.shape, weight.shape[1])
        case _ if kwargs:
            pass
        case "matmul" | "__matmul__", (inputs, StoredWeight(ndim=2, is_transposed=True) as weight):
            if _is_input(inputs):
                return weight.product(inputs)
        case "addmm", (bias, inputs, StoredWeight(ndim=2, is_transposed=True) as weight) if _is_input(inputs):
            return weight.product(inputs, bias)
        case "bmm", (inputs, StoredWeight(is_transposed=True) as weight) if _is_input(inputs):
            return torch.stack([weight.expert(index).product(rows) for index, rows in enumerate(inputs)])
        case "__getitem__", (
            StoredWeight(ndim=3) as weight,
            int() | torch.Tensor(ndim=0, dtype=torch.int64) as index,
        ):
            return weight.expert(int(index))
        case "float" | "detach" | "contiguous" | "cpu", (weight,):
            return weight
        case "to", (weight, torch.float32 | torch.device(type="cpu")):
            return weight
    raise _NoShortcut


def _is_input(value: object) -> bool:
    return type(value) is torch.Tensor and value.dtype == torch.float32


def is_product_weight(module: torch.nn.Module, name: str, weight: torch.Tensor) -> bool:
    """Whether it is a large weight, whose uses `StoredWeight` has shortcuts for."""
    if type(weight) is not torch.nn.Parameter or weight.dtype not in _FLOATS or not weight.numel():
        return False
    if weight.ndim == 3:
        return type(module).__name__.endswith("Experts")
    is_layer = isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D)
    return is_layer and name == "weight" and weight.ndim == 2


def _is_transposed(module: torch.nn.Module) -> bool:
    if isinstance(module, Conv1D) or type(module).__name__ == "Llama4TextExperts":
        return True
    return getattr(module, "is_transposed", False) is True


def _replace_weights(model: torch.nn.Module, change: Callable[[torch.nn.Module, str, Any], Any]) -> None:
    """`change` gives a new weight or `None`. Tied weights stay tied."""
    places: dict[int, list[tuple[torch.nn.Module, str]]] = {}
    for module in model.modules():
        for name, weight in module._parameters.items():
            places.setdefault(id(weight), []).append((module, name))
    for (module, name), *others in places.values():
        if (weight := module._parameters[name]) is not None and (
            new := change(module, name, weight)
        ) is not None:
            for owner, key in [(module, name), *others]:
                owner._parameters[key] = new


def wrap_weights(model: Any, release: Callable[[torch.Tensor], None] = lambda tensor: None) -> None:
    """Make the model compute in float32, with its large weights as they are.

    `release` is called on each weight that had to be copied.
    """

    def wrap(module: torch.nn.Module, name: str, weight: torch.Tensor) -> torch.Tensor | None:
        if is_product_weight(module, name, weight):
            stored = StoredWeight.of(weight.data, _is_transposed(module))
            if stored.matrix.data.data_ptr() != weight.data_ptr():
                release(weight.data)
            return stored
        if weight.dtype in _FLOATS[1:]:
            return torch.nn.Parameter(weight.float(), requires_grad=False)
        return None

    _replace_weights(model, wrap)
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.dtype in _FLOATS[1:]:
                module._buffers[name] = buffer.float()


def unwrap_weights(model: torch.nn.Module) -> None:
    """Give the model ordinary float32 weights."""

    def unwrap(module: torch.nn.Module, name: str, weight: torch.Tensor) -> torch.Tensor | None:
        return torch.nn.Parameter(weight.to_float(), False) if isinstance(weight, StoredWeight) else None

    _replace_weights(model, unwrap)


def stored_weights(model: torch.nn.Module) -> Iterator[tuple[str, StoredWeight]]:
    for name, weight in model.named_parameters():
        if isinstance(weight, StoredWeight):
            yield name, weight


def use_kernels(model: torch.nn.Module, pool: ThreadPool | None) -> None:
    for _, weight in stored_weights(model):
        weight.reset(weight.matrix, pool)


def matrix_of(weight: torch.Tensor) -> Matrix:
    return weight.matrix if isinstance(weight, StoredWeight) else Matrix.of(weight.data)
