"""Notice that every row of a batch gets the same refusal, without mistaking a run of bad rows for that."""

from collections.abc import Callable
from typing import Any

from hfclient import BadRequest, BatchItem, HFClientError, OutputError, UsageError

_FIRST_PROBE = 10
_MAX_UNANSWERED = 200


class RefusalWatch:
    """Counts the rows in a row that fail alike. Messages are not compared, as many quote the row or an id."""

    def __init__(self, probe: Callable[[], HFClientError | None]) -> None:
        """`probe` returns the error, if any, of a request with the run's settings and no row's text."""
        self._probe = probe
        self._kind: object = None
        self._streak = 0
        self._next_probe = _FIRST_PROBE
        self._has_answer = self._has_new_answer = False

    def reason_to_stop(self, item: BatchItem[Any]) -> str | None:
        error = item.error
        if error is None or isinstance(error, OutputError):
            self._has_answer = True
            if not item.resumed:
                self._has_new_answer, self._kind = True, None
            return None
        if error.code == "nothing_to_quote":  # the row's own, though "Hi" would fail alike
            return None
        # An endpoint that has answered, and now fails or stalls, may recover.
        if self._has_new_answer and not isinstance(error, BadRequest | UsageError):
            return None
        if _kind_of(error) != self._kind:
            self._kind, self._streak, self._next_probe = _kind_of(error), 0, _FIRST_PROBE
        self._streak += 1
        if self._streak == _MAX_UNANSWERED and not self._has_answer:
            return f"{self._streak} rows in a row failed like this, and none was answered."
        if self._streak == self._next_probe:
            self._next_probe *= 2
            if (again := self._probe()) is not None and _kind_of(again) == self._kind:
                return (
                    f'{self._streak} rows in a row failed like this, and so did "Hi" with the same settings.'
                )
        return None


def _kind_of(error: HFClientError) -> object:
    return type(error), error.code, getattr(error, "status", None)
