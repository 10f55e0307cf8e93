"""The progress bar. Workers update its counts, and only the caller's thread or task draws it."""

import sys
import time
from typing import Any

from hfclient.backends.limit import AdaptiveLimiter
from hfclient.batch.job import BatchJob
from hfclient.types.results import BatchItem, Status

_SECONDS_ON_A_TERMINAL = 0.2
_SECONDS_IN_A_LOG = 2.0


class BatchProgress:
    """Counts rows and tokens, and shows them with tqdm."""

    def __init__(self, job: BatchJob, total: int | None, limiter: AdaptiveLimiter) -> None:
        self._job = job
        self._total = total
        self._limiter = limiter
        self._bar: Any = None
        self._done = self._failed = self._resumed = self._tokens = 0
        self._cold_since: float | None = None
        self._interval = self._next_draw = 0.0

    def open(self) -> None:
        if self._job.progress and sys.stderr is not None:
            from tqdm import tqdm

            self._interval = _SECONDS_ON_A_TERMINAL if sys.stderr.isatty() else _SECONDS_IN_A_LOG
            self._bar = tqdm(total=self._total, unit="row", dynamic_ncols=True)

    def count(self, item: BatchItem[Any]) -> None:
        self._done += 1
        if item.error is not None:
            self._failed += 1
        elif item.resumed:
            self._resumed += 1
        answer = item.result or getattr(item.error, "result", None)  # an invalid answer is paid for too
        if answer is not None and not item.resumed:
            self._tokens += answer.usage.total_tokens if answer.usage else 0
            self._cold_since = None

    def record_status(self, status: Status) -> None:
        if status.kind == "cold" and self._cold_since is None:
            self._cold_since, self._next_draw = time.monotonic(), 0.0

    def show_status(self, status: Status) -> None:
        self.record_status(status)
        self.draw()

    def draw(self) -> None:
        if self._bar is not None and time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + self._interval
            self._update_bar()
            self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._update_bar()
            self._bar.close()
            self._bar = None

    def _update_bar(self) -> None:
        facts = [f"{self._failed:,} failed", f"{self._tokens:,} tokens"]
        if self._resumed:
            facts.append(f"{self._resumed:,} resumed")
        if (since := self._cold_since) is not None:  # first, since a narrow terminal cuts the end
            facts.insert(0, f"cold start {time.monotonic() - since:.0f} s")
        elif self._limiter.limit < self._job.concurrency:
            facts.append(f"slowed to {self._limiter.limit} at once")
        self._bar.n, self._bar.initial = self._done, self._resumed  # the rate leaves out stored rows
        self._bar.set_postfix_str(", ".join(facts), refresh=False)
