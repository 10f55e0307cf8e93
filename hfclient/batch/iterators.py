"""What `batch` returns. Workers hold no reference to the iterator, so dropping it stops them."""

from collections.abc import Generator
from typing import Any, Generic, Self

import anyio.lowlevel

from hfclient.backends.runtimes import run_sync
from hfclient.batch.job import BatchJob
from hfclient.batch.runner import BatchRunner
from hfclient.errors import StreamInterrupted
from hfclient.types.results import BatchItem, T


def iterate(job: BatchJob, conversations: object) -> Generator[BatchItem[Any], None, None]:
    runner = BatchRunner(job, conversations, is_async=False)

    def items() -> Generator[BatchItem[Any], None, None]:
        try:
            while (item := run_sync(runner.next())) is not None:
                yield item
        finally:
            runner.close()

    return items()


class AsyncBatch(Generic[T]):
    """An async iterator, and not an async generator, which trio warns about when a loop is left early."""

    _runner: BatchRunner | None = None
    _cancelled = False

    def __init__(self, job: BatchJob, conversations: object) -> None:
        self._runner = BatchRunner(job, conversations, is_async=True)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> BatchItem[T]:
        if self._cancelled:  # ending quietly would pass for a complete batch
            raise StreamInterrupted(
                "The batch was cancelled before its end.", code="batch_cancelled", hint="Call batch() again."
            )
        item = None
        try:
            await anyio.lowlevel.checkpoint()  # stored rows would otherwise never yield to the loop
            item = await self._runner.next() if self._runner else None
        except BaseException as error:
            self._cancelled = not isinstance(error, Exception)
            raise
        finally:
            if item is None:
                self._close()
        if item is None:
            raise StopAsyncIteration
        return item

    async def aclose(self) -> None:
        """Stop the requests, and release the checkpoint."""
        self._close()

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()
