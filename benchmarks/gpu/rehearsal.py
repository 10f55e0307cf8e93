"""Take the CUDA path on a CPU. Set TRITON_INTERPRET=1 before Triton is imported."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from local_backend.kernels.cuda import graphs, paged_attention
from local_backend.loading import cpu_weights
from local_backend.runners import selection, self_check


class RecordedGraph:
    """Like a graph, it takes no arguments and always leaves its result in the same place."""

    def __init__(self, work: Callable[[], torch.Tensor]) -> None:
        self._work, self.output = work, work()

    def replay(self) -> None:
        self.output.copy_(self._work())


def record(work: Callable[[], torch.Tensor]) -> graphs.CapturedGraph:
    graph = RecordedGraph(work)
    return graphs.CapturedGraph(graph.replay, graph.output)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """With smaller steps, since the interpreter takes milliseconds for each program of a grid."""
    from triton.runtime import interpreter

    def patch_tensor(tensor: Any, scope: Any, patch: Any = interpreter._patch_lang_tensor) -> None:
        """Triton 3.6 reads a loop's bounds in a way that NumPy 2.4 refuses."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # The interpreter spends a third of its time on overflow checks whose results it ignores.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter.interpreter_builder, "options", options),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor),
        mock.patch.object(selection, "is_cuda", return_value=True),
        mock.patch.object(cpu_weights, "applies", return_value=False),
        mock.patch.multiple(graphs, GraphCapturer=lambda: record, CAPTURE_SIZES=(1, 4, 12, 28)),
        mock.patch.multiple(paged_attention, SMALL_STEP=28, _MAX_SPLITS=2),
        mock.patch.object(self_check, "_ATTENTION_CASES", ([(70, 71), (0, 3)], [(5, 40)])),
    ):
        yield
