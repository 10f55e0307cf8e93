"""The thresholds of top-k and top-p sampling, without sorting the vocabulary where that can be helped."""

import functools

import numpy as np
import torch

from local_backend.kernels.fallback import fast_path

FEW_CANDIDATES = 512  # top_k and top_p seldom keep more tokens, and sorting them all is slow
_BLOCK = 4096  # weights that the kernel reads at once


def largest(weights: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's `count` largest values, in descending order."""
    if weights.is_cpu and count > FEW_CANDIDATES:  # NumPy's sort is vectorised, and torch's is not
        return torch.from_numpy(np.sort(weights.numpy())[:, ::-1][:, :count].copy())
    return weights.topk(count).values


def top_p_threshold(weights: torch.Tensor, top_p: torch.Tensor, max_kept: int) -> torch.Tensor:
    """The smallest weight among the likeliest tokens that make up `top_p` of the whole. The largest is 1."""
    wanted = weights.sum(-1, keepdim=True) * top_p * (top_p < 1)
    if max_kept > FEW_CANDIDATES and has_search_kernel(weights.device):
        return search_threshold(weights, wanted) * (top_p < 1)
    ordered = largest(weights, min(max_kept, FEW_CANDIDATES) if weights.is_cpu else max_kept)
    threshold = _last_needed(ordered, wanted)
    if ordered.shape[1] < max_kept and (is_flat := ordered.sum(-1) < wanted[:, 0]).any():
        threshold[is_flat] = _last_needed(largest(weights[is_flat], max_kept), wanted[is_flat])
    return threshold * (top_p < 1)


def _last_needed(ordered: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    last = (ordered.cumsum(-1) < wanted).sum(-1, keepdim=True).clamp_(max=ordered.shape[1] - 1)
    return ordered.gather(1, last)


def search_threshold(weights: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    from local_backend.kernels.cuda import triton_nucleus

    threshold = torch.empty_like(wanted)
    triton_nucleus.search[len(weights),](
        weights.contiguous(), wanted, threshold, weights.shape[1], BLOCK=_BLOCK, num_warps=16
    )
    return threshold


@functools.cache
def has_search_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and check_search_kernel(device)


def check_search_kernel(device: torch.device) -> bool:
    """It is checked apart from the rest of sampling, which can stay on a GPU that has no Triton."""
    with fast_path("the top_p kernel"):
        # Sixty-fourths, whose sums are exact in any order.
        values = np.random.default_rng(0).integers(0, 65, (3, _BLOCK + 77)) / 64
        weights = torch.from_numpy(values).float()
        wanted = weights.sum(-1, keepdim=True) * torch.tensor([[0.01], [0.5], [0.95]])
        found = search_threshold(weights.to(device), wanted.to(device)).cpu()
        if not torch.equal(found, _last_needed(largest(weights, weights.shape[1]), wanted)):
            raise ArithmeticError("its thresholds differ from those of a sort")
        return True
    return False
