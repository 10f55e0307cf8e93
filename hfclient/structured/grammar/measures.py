"""Limits that patterns, grammars and schemas share, and the graph algorithms that measure them."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from hfclient.isolation import bounded, check_time
from hfclient.limits import Limit

_T = TypeVar("_T")
_Symbol = TypeVar("_Symbol", bound=Hashable)

# An engine writes out all the text that has no alternative at once, and nothing can interrupt it.
FORCED_TEXT = Limit(
    200_000,
    "characters of forced text, the least that it or one of its parts allows",
    "Lower its least counts and lengths, which multiply where they nest.",
)
# These count also where the repeated part may be empty, as a matcher still goes through each.
REPETITIONS = Limit(
    1_000_000, "required repetitions", "Lower its least counts, which multiply where they nest."
)
# Engines follow references on the native stack.
CHAIN = Limit(1_000, "references in a chain", "Write a repeat with a count, such as {1,50}, or as an array.")
# Our own walks of a tree recurse, by up to three of Python's 1,000 frames for each level.
NESTING = Limit(200, "levels of nested groups, alternatives and repeats", "Flatten it.")
# A part is written anew for each combination that it is merged into, and `\w` takes 12,000 characters.
COMPILED_SCHEMA = Limit(
    16_000_000,
    "characters, once compiled",
    "Use fewer patterns and alternatives, or ask for its parts separately.",
)
# A bound is compiled digit by digit, to a pattern of quadratic length. A float has at most 309.
BOUND_DIGITS = Limit(1_000, "digits in a bound or a multipleOf", "Ask for a string with a pattern.")
_TOO_MANY_DIGITS = 10**BOUND_DIGITS.maximum

CPU_SECONDS = 10
"""For one compilation. It bounds the work that no counted limit does."""


def run_bounded(function: Callable[..., _T], *args: Any, subject: str) -> _T:
    """Run one step of compiling, under `isolation.bounded`."""
    try:
        return bounded(function, *args, subject=subject, seconds=CPU_SECONDS)
    except RecursionError:  # the caller's own stack was already deep
        raise NESTING.error(subject) from None


def check_digits(number: int) -> None:
    if abs(number) >= _TOO_MANY_DIGITS:
        raise BOUND_DIGITS.error("The schema")


def shortest_lengths(
    productions: Iterable[tuple[_Symbol, int, Iterable[tuple[int, _Symbol]]]],
) -> dict[_Symbol, int]:
    """The length of each symbol's shortest text, by Knuth's generalisation of Dijkstra's algorithm.

    A production is a symbol, a number of characters, and how many times it needs each other symbol. A length
    stops at one more than `FORCED_TEXT` allows. A symbol that can never end is left out.
    """
    heads, lengths, missing = list[_Symbol](), list[int](), list[int]()
    users: dict[_Symbol, list[tuple[int, int]]] = defaultdict(list)
    ready: list[tuple[int, int]] = []
    for number, (symbol, characters, parts) in enumerate(productions):
        check_time()
        needed = [(times, part) for times, part in parts if times]
        heads.append(symbol)
        lengths.append(characters)
        missing.append(len(needed))
        for times, part in needed:
            users[part].append((number, times))
        if not needed:
            heapq.heappush(ready, (characters, number))
    shortest: dict[_Symbol, int] = {}
    while ready:
        check_time()
        length, number = heapq.heappop(ready)
        if (symbol := heads[number]) in shortest:
            continue
        shortest[symbol] = min(length, FORCED_TEXT.maximum + 1)
        for user, times in users.pop(symbol, ()):
            lengths[user] += times * shortest[symbol]
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, (lengths[user], user))
    return shortest


def post_order(uses: Mapping[_Symbol, Iterable[_Symbol]]) -> list[_Symbol]:
    """Each symbol after those that it uses, except in a cycle."""
    order, seen = list[_Symbol](), set[_Symbol]()
    path, pending = list[_Symbol](), [iter(uses)]
    while pending:
        check_time()
        for symbol in pending[-1]:
            if symbol not in seen:
                seen.add(symbol)
                path.append(symbol)
                pending.append(iter(uses[symbol]))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def longest_chain(uses: Mapping[_Symbol, Iterable[_Symbol]], counts: Callable[[_Symbol], bool]) -> int:
    """The most symbols that count along one path. A path ends where it would close a cycle."""
    heights: dict[_Symbol, int] = {}
    for symbol in post_order(uses):
        check_time()
        heights[symbol] = counts(symbol) + max((heights.get(part, 0) for part in uses[symbol]), default=0)
    return max(heights.values(), default=0)


def add_passing(
    found: set[_Symbol], uses: Mapping[_Symbol, Iterable[_Symbol]], test: Callable[[_Symbol], bool]
) -> None:
    """Add the symbols that pass `test` to `found`, until no more do.

    `test` may ask whether those that a symbol uses are found. Without cycles, each symbol is tested once.
    """
    users = defaultdict(list)
    for symbol, parts in uses.items():
        check_time()
        for part in parts:
            users[part].append(symbol)
    pending, failed = deque(post_order(uses)), set[_Symbol]()
    while pending:
        check_time()
        if not test(symbol := pending.popleft()):
            failed.add(symbol)
            continue
        found.add(symbol)
        again = failed.intersection(users[symbol])
        failed -= again
        pending += again
