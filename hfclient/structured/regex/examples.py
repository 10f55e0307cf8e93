"""Generate texts that are likely to match a pattern. Look-arounds may fail, so the caller checks each."""

import contextlib
import functools
import random
import string
from collections.abc import Iterator
from typing import Any

from hfclient.isolation import check_time
from hfclient.structured.regex import syntax
from hfclient.structured.regex.foreign import to_python
from hfclient.structured.regex.syntax import Ranges, UnsupportedPattern

MAX_LENGTH = 100_000
_ATTEMPTS = 400
_MAX_STEPS = 1_000_000  # nodes visited and characters copied, in all attempts
_PRINTABLE = string.ascii_lowercase + "1234567890" + string.ascii_uppercase + string.punctuation + " "


def examples(pattern: str, min_length: int = 0, rng: random.Random | None = None) -> Iterator[str]:
    """Aims at `min_length` characters or more. Without `rng`, the first two take no random choices."""
    source, budget = rng or random.Random(0), _Budget()
    with contextlib.suppress(UnsupportedPattern, OverflowError, RecursionError):
        nodes, flags = syntax.parse(to_python(pattern))
        for attempt in range(_ATTEMPTS):
            draw = source if rng or attempt > 1 else None
            with contextlib.suppress(UnsupportedPattern):  # an empty class, which another branch may avoid
                text = _ExampleBuilder(budget, draw).sequence(nodes, flags)
                extra = max(min_length, 1) - len(text) + (draw.choice((0, 0, 1, 2, 4, 8, 16)) if draw else 0)
                if extra > 0 and attempt != 1:
                    text = _ExampleBuilder(budget, draw, extra).sequence(nodes, flags)
                yield text


class _Budget:
    """The work that is left for one pattern."""

    def __init__(self) -> None:
        self._steps = _MAX_STEPS

    def spend(self, steps: int) -> None:
        check_time()
        self._steps -= steps
        if self._steps < 0:
            raise OverflowError("the texts would take too long")


class _ExampleBuilder:
    """Builds one text from a parse tree, `extra` characters longer than the shortest if repeats allow."""

    def __init__(self, budget: _Budget, rng: random.Random | None, extra: int = 0) -> None:
        self._budget = budget
        self._rng = rng
        self._extra = extra
        self._repeats = 0
        self._groups: dict[int, str] = {}
        self._wanted: list[str] = []
        """Characters that look-aheads ask for, to be used where a class allows."""

    def sequence(self, nodes: Any, flags: int) -> str:
        self._budget.spend(1 + len(nodes))
        return "".join([self._node(str(opcode), value, flags) for opcode, value in nodes])

    def _node(self, opcode: str, value: Any, flags: int) -> str:
        match opcode:
            case "LITERAL":
                return chr(value)
            case "NOT_LITERAL" | "IN" | "ANY":
                return self._character(*_alphabet(opcode, tuple(value) if opcode == "IN" else value, flags))
            case "BRANCH":
                return self.sequence(self._rng.choice(value[1]) if self._rng else value[1][0], flags)
            case "SUBPATTERN":
                number, on, off, body = value
                self._groups[number] = self.sequence(body, (flags | on) & ~off)
                return self._groups[number]
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                return self._repeat(*value, flags=flags)
            case "ATOMIC_GROUP":
                return self.sequence(value, flags)
            case "GROUPREF":
                self._budget.spend(len(text := self._groups.get(value, "")))
                return text
            case "GROUPREF_EXISTS":
                return self.sequence(value[1] if value[0] in self._groups else value[2] or (), flags)
            case "ASSERT" if value[0] > 0 and self._rng and self._rng.random() < 0.8:
                self._wanted += _ExampleBuilder(self._budget, self._rng).sequence(value[1], flags)
        return ""

    def _repeat(self, low: int, high: int, body: Any, *, flags: int) -> str:
        self._repeats += low
        if self._repeats > MAX_LENGTH:
            raise OverflowError("the text would be too long")
        parts = [self.sequence(body, flags) for _ in range(low)]
        done = self._rng is not None and self._rng.random() < 0.3  # so that later repeats can grow too
        while len(parts) < high and (self._extra > 0 or self._wanted) and not done:
            before, self._extra, wanted = self._extra, 0, len(self._wanted)
            parts.append(self.sequence(body, flags))
            self._extra = before - max(1, len(parts[-1]))
            done = self._extra <= 0 and len(self._wanted) >= wanted
        return "".join(parts)

    def _character(self, ranges: Ranges, printable: str, alphanumeric: str) -> str:
        self._budget.spend(len(self._wanted) // 16)
        if wanted := next((one for one in self._wanted if one in printable), None):
            self._wanted.remove(wanted)
            return wanted
        if (rng := self._rng) is None:
            return printable[:1] or chr(ranges[0][0])
        pool = alphanumeric if rng.random() < 0.7 and alphanumeric else printable
        return rng.choice(pool) if pool else chr(rng.randint(*rng.choice(ranges)))


@functools.lru_cache(maxsize=1024)
def _alphabet(opcode: str, value: Any, flags: int) -> tuple[Ranges, str, str]:
    """The code points of a class, its printable ASCII characters, and the letters and digits among those."""
    ranges = syntax.code_points(opcode, value, flags, syntax.python_category)
    if not (ranges := syntax.difference(ranges, syntax.SURROGATES)):
        raise UnsupportedPattern("a class is empty")
    printable = "".join(one for one in _PRINTABLE if any(low <= ord(one) <= high for low, high in ranges))
    return ranges, printable, "".join(filter(str.isalnum, printable))
