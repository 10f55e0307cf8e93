"""Find out whether a forward pass waits for the GPU, which a CUDA graph cannot capture.

A capture that fails leaves torch's random generator unusable, so this is asked first. torch's own sync debug
mode is process-wide, and would make another thread's `.item()` raise. A dispatch mode is this thread's alone.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ATEN = torch.ops.aten
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {_ATEN.index, _ATEN.index_put, _ATEN.index_put_, _ATEN._index_put_impl_}


class HostSyncError(Exception):
    """An operator would make the host wait."""


class RefuseHostSync(TorchDispatchMode):
    """Raises at the first operator that would make the host wait for `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # in inference mode, composites such as `item` and `where` arrive whole
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if self._waits(operator, args, kwargs):
            raise HostSyncError(f"the model's {operator.overloadpacket.__name__} waits for the GPU")
        return operator(*args, **kwargs)

    def _waits(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        name, kind = operator.overloadpacket, self._device.type
        if name is _ATEN.copy_:
            return bool(args[0].device != args[1].device)
        if name is _ATEN._to_copy:
            return bool((kwargs.get("device") or args[0].device).type != args[0].device.type)
        if not any(isinstance(one, torch.Tensor) and one.device.type == kind for one in args):
            return False
        if name in _INDEXING:  # a boolean index is counted on the host, and a host's index is uploaded
            indices = [one for one in args[1] if one is not None]
            return any(one.dtype == torch.bool or one.device.type != kind for one in indices)
        if name is _ATEN.repeat_interleave:
            return kwargs.get("output_size") is None
        if "grouped_mm" in name.__name__:
            return name is not _ATEN._grouped_mm or not _has_grouped_kernel(args[0])
        if name is _ATEN.lift_fresh:  # `torch.tensor(..., device=...)` has uploaded it unseen
            return kind == "cuda"
        return not _NEEDS_VALUES.isdisjoint(operator.tags)


def _has_grouped_kernel(like: torch.Tensor) -> bool:
    """Otherwise torch reads each expert's offsets on the host, and loops."""
    if not like.is_cuda:
        return True
    return like.dtype == torch.bfloat16 and torch.cuda.get_device_capability(like.device)[0] in (9, 10)
