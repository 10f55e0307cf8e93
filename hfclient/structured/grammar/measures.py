"""Limits that patterns, grammars and schemas share, and the graph algorithms that measure them."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from hfclient.isolation import check_time
from hfclient.limits import Limit

_Symbol = TypeVar("_Symbol", bound=Hashable)

# An engine writes out all the text that has no alternative at once, and nothing can interrupt it.
FORCED_TEXT = Limit(
    200_000,
    "characters of forced text, the least that it or one of its parts allows",
    "Lower its least counts and lengths, which multiply where they nest.",
)
# Engines follow references on the native stack.
CHAIN = Limit(1_000, "rules in a chain of references", "Write a repeat with a count, such as {1,50}.")
# Our own walks of a tree recurse, by up to three of Python's 1,000 frames for each level.
NESTING = Limit(200, "levels of nested groups, alternatives and repeats", "Flatten it.")

CPU_SECONDS = 10
"""For `bounded`, round one compilation. It is the net below the limits that are counted."""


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
