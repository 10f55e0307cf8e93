"""What `batch` returns. Workers hold the run and never the iterator, so dropping the iterator stops them."""

from collections.abc import Generator
from typing import Any, Generic, Self

import anyio.lowlevel

from hfclient.backends.runtimes import finish
from hfclient.batch.crews import Tasks, Threads
from hfclient.batch.job import Job
from hfclient.batch.run import Run
from hfclient.batch.source import Source
from hfclient.errors import StreamInterrupted
from hfclient.types.results import BatchItem, T


def iterate(job: Job, conversations: object) -> Generator[BatchItem[Any], None, None]:
    run = Run(job, Source(conversations, may_await=False), Threads(job.target.runtime))

    def items() -> Generator[BatchItem[Any], None, None]:
        try:
            while (item := finish(run.next())) is not None:
                yield item
        finally:
            run.close()

    return items()


class AsyncBatch(Generic[T]):
    """A plain object and not an async generator, which trio warns about when a loop is left early."""

    _run: Run | None = None
    _cancelled = False

    def __init__(self, job: Job, conversations: object) -> None:
        self._run = Run(job, Source(conversations, may_await=True), Tasks(job.target.runtime))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> BatchItem[T]:
        if self._cancelled:  # ending quietly would pass for a complete batch
            raise StreamInterrupted("The batch was cancelled before its end. Call batch() again.")
        item = None
        try:
            await anyio.lowlevel.checkpoint()  # stored rows would never let another task run
            item = await self._run.next() if self._run else None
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
        """Stop the requests, and let go of the checkpoint."""
        self._close()

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()
