"""Limits on what a caller controls. Each is declared where it is enforced, and listed in docs/limits.md."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass

from hfclient.errors import UsageError
from hfclient.isolation import check_time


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


VALUES = Limit(1_000_000, "JSON values", "Send less in one call.")
CHARACTERS = Limit(256_000_000, "characters", "Send less in one call.")
NESTING = Limit(256, "levels of nesting", "Flatten it, and check that it does not contain itself.")


def check_size(name: str, value: object, values: Limit = VALUES, characters: Limit = CHARACTERS) -> int:
    """Returns its values and characters together. What is referred to twice counts twice, as in JSON."""
    level, depth, count, length = [value], 0, 1, 0
    while level:
        NESTING.check(depth, name)
        below: list[object] = []
        for item in level:
            if isinstance(item, str):
                length += len(item)
            elif isinstance(item, list | tuple | Mapping):
                check_time()
                count += len(item)
                values.check(count, name)
                below += item
                if isinstance(item, Mapping):
                    below += item.values()
        characters.check(length, name)
        level, depth = below, depth + 1
    return count + length


def abridge(value: object) -> str:
    """A caller's value as an error shows it: short, however large it is."""
    try:
        return reprlib.repr(value)[:200]
    except ValueError:  # Python will not print an int of thousands of digits
        return "a huge number"
