"""Keep a CPU model's large weights as they are stored, mapped from their files, or round them to 8 bits."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch

from hfclient.types.settings import LocalOptions
from local_backend.kernels.cpu import stored_weight, threads
from local_backend.kernels.cpu.matrix import Matrix
from local_backend.kernels.cpu.pool import ThreadPool
from local_backend.kernels.fallback import fast_path
from local_backend.loading.mapped_files import Mappings

# A small error in a router changes the choice of experts, and a router is a tiny part of a model.
_ROUTER = re.compile(r"(^|\.)(gate|router)\.")
_ROWS_AT_ONCE = 4096


def applies(device: torch.device, options: LocalOptions) -> bool:
    return device.type == "cpu" and (options.fast_paths or options.quantize is not None)


@contextlib.contextmanager
def keeping_stored_types(stored: dict[str, torch.Tensor]) -> Iterator[None]:
    """While a float32 model is built on this thread, give its large weights their type in the checkpoint.

    transformers casts a tensor to the type of the parameter that it fills, and maps it if they are the same.
    Loading the whole model in 16 bits would round its computed buffers, and any tensor that has 32.
    """
    matrices = {key: one for key, one in stored.items() if one.is_floating_point() and one.ndim in (2, 3)}
    types_by_shape: dict[torch.Size, set[torch.dtype]] = {}
    for tensor in matrices.values():
        types_by_shape.setdefault(tensor.shape, set()).add(tensor.dtype)
    all_types = {tensor.dtype for tensor in matrices.values()}
    expert_types = {tensor.dtype for key, tensor in matrices.items() if "experts." in key}
    thread = threading.current_thread()

    def retype(module: torch.nn.Module, name: str, weight: torch.nn.Parameter) -> torch.nn.Parameter | None:
        if threading.current_thread() is not thread or not weight.is_meta:
            return None
        if not stored_weight.is_product_weight(module, name, weight):
            return None
        # Its name in the checkpoint is not known yet, and it may be fused or stacked from several tensors.
        types = types_by_shape.get(weight.shape, set())
        if weight.ndim == 3:
            types = types | expert_types
        types = types or all_types
        if types in ({torch.bfloat16}, {torch.float16}) and weight.dtype not in types:
            return torch.nn.Parameter(weight.to(next(iter(types))))
        return None

    with torch.nn.modules.module.register_module_parameter_registration_hook(retype):  # type: ignore[arg-type]
        yield


def prepare(model: Any, *, quantize: bool) -> None:
    mappings = Mappings()
    stored_weight.wrap_weights(model, mappings.release)
    if quantize:
        with fast_path("8-bit weights"):
            _quantize(model, mappings)


def _quantize(model: Any, mappings: Mappings) -> None:
    pool, checked = ThreadPool(threads.num_threads()), set[object]()
    for name, weight in stored_weight.stored_weights(model):
        if not _ROUTER.search(name):
            source = weight.matrix
            rounded = source.empty_int8(pool.target)
            for start in range(0, len(source.data), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                source.rows(rows).quantize_into(rounded.rows(rows), pool)
                if (source.kind, source.columns) not in checked:
                    checked.add((source.kind, source.columns))
                    _check_rounding(source.rows(slice(8)), rounded.rows(slice(8)))
                mappings.release(source.data[rows])
            weight.reset(rounded, None)


def _check_rounding(source: Matrix, rounded: Matrix) -> None:
    exact = source.to_float()
    if ((rounded.to_float() - exact).abs() > exact.abs().amax(1, keepdim=True) / 240 + 1e-30).any():
        raise ArithmeticError("they differ from the weights by more than rounding")
