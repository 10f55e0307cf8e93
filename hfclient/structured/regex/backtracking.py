"""Match in polynomial time, by backtracking that never tries the same step at the same position twice.

Only the choices are made here. Each stretch of a pattern that offers none is compiled and matched by `re`,
so classes, anchors and flags mean exactly what they do there.
"""

from __future__ import annotations

import importlib
import re
from dataclasses import dataclass, field
from typing import Any

from hfclient.isolation import check_time

_parser: Any = importlib.import_module("re._parser")
_compiler: Any = importlib.import_module("re._compiler")

_ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")


class NotRegular(Exception):
    """The pattern has a back-reference, or a part whose meaning depends on the order of backtracking."""


@dataclass(eq=False, slots=True)
class _Stretch:
    """Characters and anchors, with no choice among them."""

    pattern: re.Pattern[str]
    then: _Step


@dataclass(eq=False, slots=True)
class _CharacterRun:
    """A repeat of one character. `longest` matches as many as it may."""

    longest: re.Pattern[str]
    low: int
    is_open: bool
    is_lazy: bool
    then: _Step


@dataclass(eq=False, slots=True)
class _Fork:
    """Alternatives. Those that begin with a known character are found by it."""

    by_first: dict[str, list[_Step]] = field(default_factory=dict)
    others: list[_Step] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Loop:
    """A repeat of a group. Reaching it again, from its body, counts one repetition."""

    low: int
    high: int
    is_lazy: bool
    then: _Step
    body: _Step = None


@dataclass(eq=False, slots=True)
class _LoopEntry:
    """Starts a loop's count."""

    loop: _Loop


@dataclass(eq=False, slots=True)
class _LookAround:
    """A look-ahead or, if `behind` is its width, a look-behind."""

    body: _Step
    behind: int
    is_wanted: bool
    then: _Step


_Step = _Stretch | _CharacterRun | _Fork | _Loop | _LoopEntry | _LookAround | None
"""`None` is the end of the pattern."""

_Counts = tuple[int, ...]
"""The repetitions so far of each loop that is under way, outermost first."""


class Backtracker:
    """Whether a pattern matches, as `re` would judge it. Takes the result of `syntax.parse`."""

    def __init__(self, nodes: Any, flags: int) -> None:
        self._first = _link(nodes, flags, None)

    def matches(self, text: str, *, whole: bool) -> bool:
        return _Search(text, {}).finds(self._first, 0 if whole else len(text), 0, whole=whole)


class _Search:
    """One search. It keeps a stack of steps to try, each for a span of positions."""

    def __init__(self, text: str, runs: dict[_CharacterRun, tuple[int, int]]) -> None:
        self._text = text
        self._runs = runs
        self._stack: list[tuple[_Step, _Counts, int, int]] = []
        self._pushed: dict[tuple[_CharacterRun, _Counts], tuple[int, int]] = {}

    def finds(self, first: _Step, last_start: int, start: int, *, whole: bool) -> bool:
        text, stack = self._text, self._stack
        tried: set[tuple[_Step, _Counts, int]] = set()
        stack.append((first, (), start, last_start))
        while stack:
            check_time()
            step, counts, at, last = stack.pop()
            if at != last:
                stack.append((step, counts, at + (1 if at < last else -1), last))
            while isinstance(step, _Stretch) and (found := step.pattern.match(text, at)):
                step, at = step.then, found.end()
            if step is None:
                if not whole or at == len(text):
                    return True
            elif not isinstance(step, _Stretch) and (step, counts, at) not in tried:
                tried.add((step, counts, at))
                self._choose(step, counts, at)
        return False

    def _choose(self, step: _Step, counts: _Counts, at: int) -> None:
        """Push the ways on from `step`, the one that `re` would try first on top."""
        stack = self._stack
        if isinstance(step, _CharacterRun):
            self._push_ends(step, counts, at + step.low, self._end_of_run(step, at))
        elif isinstance(step, _Fork):
            branches = (*step.by_first.get(self._text[at : at + 1], ()), *step.others)
            stack += [(branch, counts, at, at) for branch in reversed(branches)]
        elif isinstance(step, _LoopEntry):
            stack.append((step.loop, (*counts, -1), at, at))
        elif isinstance(step, _Loop):
            outer, done = counts[:-1], counts[-1] + 1
            if step.high == _parser.MAXREPEAT:  # counts past the least are all alike
                done = min(done, step.low)
            ways = [(step.then, outer, at, at)] if done >= step.low else []
            if done < step.high:
                ways.append((step.body, (*outer, done), at, at))
            stack += reversed(ways) if step.is_lazy else ways
        elif isinstance(step, _LookAround):
            start = at - step.behind
            holds = start >= 0 and _Search(self._text, self._runs).finds(step.body, start, start, whole=False)
            if holds == step.is_wanted:
                stack.append((step.then, counts, at, at))

    def _end_of_run(self, run: _CharacterRun, at: int) -> int:
        """The last run that was found is not scanned again, which would take quadratic time."""
        start, end = self._runs.get(run, (-1, -1))
        if start <= at <= end:
            return end
        found = run.longest.match(self._text, at, start if at < start else len(self._text))
        assert found is not None
        end = end if found.end() == start else found.end()
        if run.is_open:
            self._runs[run] = at, end
        return end

    def _push_ends(self, run: _CharacterRun, counts: _Counts, low: int, high: int) -> None:
        """Push the positions from `low` to `high`, less the span that this run has pushed before."""
        if low > high:
            return
        old_low, old_high = self._pushed.get((run, counts), (-2, -2))
        if low > old_high + 1 or high < old_low - 1:
            spans, self._pushed[run, counts] = [(low, high)], (low, high)
        else:
            spans = [(low, old_low - 1), (old_high + 1, high)]
            self._pushed[run, counts] = min(low, old_low), max(high, old_high)
        for low, high in spans:
            if low <= high:
                first, last = (low, high) if run.is_lazy else (high, low)
                self._stack.append((run.then, counts, first, last))


def _link(nodes: Any, flags: int, then: _Step) -> _Step:
    """The first step of `nodes`, which go on to `then`."""
    stretch: list[Any] = []
    for node in reversed(list(nodes)):
        if str(node[0]) in (*_ONE_CHARACTER, "AT", "FAILURE"):
            stretch.append(node)
            continue
        if stretch:
            then, stretch = _Stretch(_compile(stretch[::-1], flags), then), []
        then = _link_choice(str(node[0]), node[1], flags, then)
    return _Stretch(_compile(stretch[::-1], flags), then) if stretch else then


def _link_choice(opcode: str, value: Any, flags: int, then: _Step) -> _Step:
    match opcode:
        case "SUBPATTERN":
            _, added, removed, inner = value
            return _link(inner, _compiler._combine_flags(flags, added, removed), then)
        case "BRANCH":
            fork = _Fork()
            for branch in value[1]:
                if branch and str(branch[0][0]) == "LITERAL" and not flags & re.IGNORECASE:
                    fork.by_first.setdefault(chr(branch[0][1]), []).append(_link(branch, flags, then))
                else:
                    fork.others.append(_link(branch, flags, then))
            return fork
        case "MAX_REPEAT" | "MIN_REPEAT":
            (low, high, inner), is_lazy = value, opcode == "MIN_REPEAT"
            if len(inner) == 1 and str(inner[0][0]) in _ONE_CHARACTER:
                longest = _compile([(_parser.MAX_REPEAT, (0, high, inner))], flags)
                return _CharacterRun(longest, low, high == _parser.MAXREPEAT, is_lazy, then)
            loop = _Loop(low, high, is_lazy, then)
            loop.body = _link(inner, flags, loop)
            return _LoopEntry(loop)
        case "ASSERT" | "ASSERT_NOT":
            direction, inner = value
            behind = inner.getwidth()[0] if direction < 0 else 0
            return _LookAround(_link(inner, flags, None), behind, opcode == "ASSERT", then)
    raise NotRegular


def _compile(nodes: list[Any], flags: int) -> re.Pattern[str]:
    check_time()
    pattern: re.Pattern[str] = _compiler.compile(_parser.SubPattern(_parser.State(), nodes), flags)
    return pattern
