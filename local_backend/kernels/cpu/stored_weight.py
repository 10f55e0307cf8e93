"""Weights that stay in the type that they are stored in, inside a model that computes in float32.

To the model a `StoredWeight` is a float32 tensor. Products with it go to the kernels, a lookup widens only
its rows. Any other use, which may be a write, turns it into real float32 for good. So no family needs code of
its own, and an unusual one only costs memory.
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
from local_backend.kernels.cpu.products import COLUMN_MULTIPLE

_FLOATS = torch.float32, torch.bfloat16, torch.float16
_PLAIN_PIECE = 1 << 18  # weights that the plain product widens at a time, which then fit in L2
_DESCRIBING = {
    *("dim", "element_size", "is_complex", "is_contiguous", "is_floating_point", "numel", "size", "stride"),
    *("__hash__", "__len__", "requires_grad_"),
}


class StoredWeight(torch.Tensor):
    """A matrix, or a stack of experts' matrices. Without a `pool`, its products are plain PyTorch."""

    matrix: Matrix
    """The experts' rows follow one another."""
    is_transposed: bool
    """Whether the model sees a column for each output, and not a row."""
    pool: ThreadPool | None
    _linear: Linear | None
    _views: dict[int | None, "StoredWeight"]
    """Its experts by their index, or its transpose."""
    _viewed: tuple["StoredWeight", int | None] | None = None
    _widened: torch.Tensor | None = None

    def __new__(cls, matrix: Matrix, shape: tuple[int, ...], is_transposed: bool) -> Self:
        weight: Self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=matrix.data.device
        )
        weight.is_transposed, weight._is_param = is_transposed, True
        weight.reset(matrix, None)
        return weight

    @classmethod
    def of(cls, tensor: torch.Tensor, is_transposed: bool) -> Self:
        matrix = Matrix.of((tensor.mT if is_transposed else tensor).flatten(0, -2))
        return cls(matrix, tuple(tensor.shape), is_transposed)

    def reset(self, matrix: Matrix, pool: ThreadPool | None) -> None:
        self.matrix, self.pool, self._linear, self._views = matrix, pool, None, {}

    @property
    def has_shortcuts(self) -> bool:
        """Whether `matrix` is sure to have its present values."""
        if self._viewed is not None:
            whole, key = self._viewed
            return whole.has_shortcuts and whole._views.get(key) is self
        return self._widened is None or self._widened.data_ptr() == self.matrix.data.data_ptr()

    def widen(self) -> torch.Tensor:
        """The float32 tensor that it stands for from now on."""
        if self._viewed is not None:
            whole, key = self._viewed
            return whole.widen().T if key is None else whole.widen()[key]
        if self._widened is None:
            values = self.matrix.to_float()
            if self.is_transposed:
                values = values.view(*self.shape[:-2], self.shape[-1], -1).mT
            self._become(values.reshape(self.shape).contiguous())
        assert self._widened is not None
        return self._widened

    def _become(self, values: torch.Tensor) -> None:
        self._widened = values
        if not (self.is_transposed or values.shape[-1] % COLUMN_MULTIPLE):  # the kernels can read it in place
            self.reset(Matrix.of(values.flatten(0, -2)), self.pool)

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

    def part(self, expert: int | None) -> "StoredWeight":
        """One of its experts, or with `None` a matrix's transpose."""
        if expert not in self._views:
            count, *shape = self.shape
            if expert is None:
                view = StoredWeight(self.matrix, (*shape, count), not self.is_transposed)
            else:
                size = len(self.matrix.data) // count
                start = range(count)[expert] * size
                view = StoredWeight(
                    self.matrix.rows(slice(start, start + size)), (*shape,), self.is_transposed
                )
            view.pool, view._viewed, self._views[expert] = self.pool, (self, expert), view
        return self._views[expert]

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
            if [one.has_shortcuts for one in args if isinstance(one, StoredWeight)] == [True]:
                with contextlib.suppress(_NoShortcut):
                    return _shortcut(name, args, kwargs)
            return _on_float32(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_float32(function, args, kwargs or {})


class _NoShortcut(Exception):
    """The operation needs the weight in float32."""


def _on_float32(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    widened, options = tree_map_only(StoredWeight, StoredWeight.widen, (args, kwargs))
    result = function(*widened, **options)
    return args[0] if args and result is widened[0] else result  # so that `weight /= 2` leaves a parameter


def _attribute(accessor: Any, weight: StoredWeight, *value: Any) -> Any:
    name = accessor.__self__.__name__
    if name == "data":
        if value and value[0] is not weight:
            weight._become(tree_map_only(StoredWeight, StoredWeight.widen, value[0]))
        return weight
    if name in ("T", "mT") and weight.ndim == 2 and weight.has_shortcuts:
        return weight.part(None)
    return accessor(weight.widen() if name in ("T", "mT", "H", "mH", "real") else weight, *value)


def _shortcut(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The uses that models make of their large weights."""
    if args and type(args[0]) is torch.Tensor and args[0].dtype != torch.float32 and name != "embedding":
        raise _NoShortcut
    match name, args:
        case "linear", (inputs, StoredWeight(ndim=2, is_transposed=False) as weight, *bias):
            return weight.product(inputs, *bias, **kwargs)
        case "embedding", (tokens, StoredWeight(ndim=2, is_transposed=False) as weight, *_):
            if kwargs.get("max_norm") is None:
                return weight.matrix.rows(tokens.flatten()).to_float().view(*tokens.shape, weight.shape[1])
        case _ if kwargs:
            pass
        case "matmul" | "__matmul__", (inputs, StoredWeight(ndim=2, is_transposed=True) as weight):
            return weight.product(inputs)
        case "addmm", (bias, inputs, StoredWeight(ndim=2, is_transposed=True) as weight):
            return weight.product(inputs, bias)
        case "bmm", (inputs, StoredWeight(is_transposed=True) as weight):
            return torch.stack([weight.part(index).product(rows) for index, rows in enumerate(inputs)])
        case "__getitem__", (
            StoredWeight(ndim=3) as weight,
            int() | torch.Tensor(ndim=0, dtype=torch.int64) as index,
        ):
            return weight.part(int(index))
        case "t", (StoredWeight(ndim=2) as weight,):
            return weight.part(None)
        case "float" | "detach" | "contiguous" | "cpu", (weight,):
            return weight
        case "to", (weight, torch.float32 | torch.device(type="cpu")):
            return weight
    raise _NoShortcut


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
        return torch.nn.Parameter(weight.widen(), False) if isinstance(weight, StoredWeight) else None

    _replace_weights(model, unwrap)


def stored_weights(model: torch.nn.Module) -> Iterator[tuple[str, StoredWeight]]:
    for name, weight in model.named_parameters():
        if isinstance(weight, StoredWeight):
            yield name, weight


def use_kernels(model: torch.nn.Module, pool: ThreadPool | None) -> None:
    for _, weight in stored_weights(model):
        weight.reset(weight.matrix, pool)


def matrix_of(weight: torch.Tensor) -> Matrix:
    if isinstance(weight, StoredWeight):
        return weight.matrix if weight.has_shortcuts else Matrix.of(weight.widen())
    return Matrix.of(weight.data)
