"""Take the CUDA path on a CPU. Set TRITON_INTERPRET=1 before Triton is imported."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from local_backend.kernels.cuda import graphs, paged_attention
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
    from triton.runtime.interpreter import interpreter_builder

    # The interpreter spends a third of its time on overflow checks whose results it ignores.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter_builder, "options", options),
        mock.patch.object(selection, "is_cuda", return_value=True),
        mock.patch.multiple(graphs, GraphCapturer=lambda: record, CAPTURE_SIZES=(1, 4, 12, 28)),
        mock.patch.multiple(paged_attention, SMALL_STEP=28, _MAX_SPLITS=2),
        mock.patch.object(self_check, "_ATTENTION_CASES", ([(70, 71), (0, 3)], [(5, 40)])),
    ):
        yield
