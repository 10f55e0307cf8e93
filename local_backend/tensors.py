"""Array types, and copies of small arrays between the host and the device."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

IntArray: TypeAlias = npt.NDArray[np.int64]
BoolMask: TypeAlias = npt.NDArray[np.bool_]
Bitmask: TypeAlias = npt.NDArray[np.uint8]
"""A set of tokens, eight to a byte, the lowest bit first."""


def to_device(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copies from pinned memory on CUDA, where an ordinary copy would wait for the queued work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def to_host(tensor: torch.Tensor) -> Callable[[], Any]:
    """Start a copy. The result waits for it, and not for work queued after it, and gives nested lists."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensor.device))

    def read() -> Any:
        done.synchronize()
        return copy.tolist()

    return read
