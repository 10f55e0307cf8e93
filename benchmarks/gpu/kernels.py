"""The kernels by themselves, in the shapes of today's models, against plain PyTorch in float32."""

import itertools

import torch

from gpu import shapes
from gpu.bench import Bench, Figures
from local_backend.kernels.cuda.triton_ops import TritonOps
from local_backend.runners import self_check
from local_backend.runners.layer_ops import TorchOps

# Where each sequence's new tokens start and end, in a small step and a mixed one. Both split some keys.
_STEPS = [(700, 701), (0, 7), (61, 70)], [(1200, 1201), (40, 41), (5, 391)]
_TOY_STEPS = [(70, 71), (0, 3)], [(200, 201), (5, 35)]


def _judge(bench: Bench, errors: dict[str, float]) -> Figures:
    allowed = max(1e-4, 4 * torch.finfo(bench.dtype).eps)
    wrong = {name: str(error) for name, error in errors.items() if not error <= allowed}
    return {
        "shapes": len(errors),
        "greatest error": max(errors.values()),
        "wrong": wrong,
        "passed": not wrong,
    }


def _names(bench: Bench, table: dict[str, object]) -> list[str]:
    return list(itertools.islice(table, 1 if bench.is_toy else None))


@torch.inference_mode()
def kernels(bench: Bench, which: str) -> Figures:
    return _judge(bench, {"attention": _attention_errors, "fused layers": _layer_errors}[which](bench))


def _attention_errors(bench: Bench) -> dict[str, float]:
    return {
        name: max(
            self_check.attention_error(*shapes.HEAD_SHAPES[name].layer(bench.dtype, bench.device), rows)
            for rows in (_TOY_STEPS if bench.is_toy else _STEPS)
        )
        for name in _names(bench, shapes.HEAD_SHAPES)
    }


def _layer_errors(bench: Bench) -> dict[str, float]:
    errors = {}
    for name in _names(bench, shapes.LAYER_SHAPES):
        gaps = []
        for count in (1, 3) if bench.is_toy else (1, 67, 1500):
            found = shapes.run_layer(TritonOps, name, count, bench.dtype, bench.device)
            expected = shapes.run_layer(TorchOps, name, count, torch.float32, bench.device)
            gaps += [
                (ours - theirs).norm() / theirs.norm() for ours, theirs in zip(found, expected, strict=True)
            ]
        errors[name] = float(torch.stack(gaps).max())
    return errors
