"""Limits on what a caller controls. Each is declared where it is enforced, and listed in docs/limits.md."""

import reprlib
from dataclasses import dataclass

from hfclient.errors import UsageError


@dataclass(frozen=True, slots=True)
class Limit:
    """The most of something that a request may hold. It is set well above real use."""

    maximum: int
    unit: str
    """What is counted, in the plural: "options", "levels of nesting"."""
    hint: str

    def check(self, amount: int, subject: str) -> None:
        if amount > self.maximum:
            raise self.error(subject)

    def error(self, subject: str) -> UsageError:
        """`subject` starts the sentence: "The Choice", "logit_bias"."""
        return UsageError(
            f"{subject} is over the limit of {self.maximum:,} {self.unit}.",
            code="limit_exceeded",
            hint=self.hint,
        )


def abridge(value: object) -> str:
    """A caller's value as an error shows it: short, however large it is."""
    try:
        return reprlib.repr(value)[:200]
    except ValueError:  # Python will not print an int of thousands of digits
        return "a huge number"
