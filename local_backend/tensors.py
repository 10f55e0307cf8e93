"""Array types, and the copy of small arrays from the host to the device."""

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
