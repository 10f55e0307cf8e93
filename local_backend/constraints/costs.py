"""Decide from a Lark grammar's text whether llguidance may run it in this process.

llguidance's fuel and limits leave these uncovered, and a call into it cannot be interrupted:
- It compiles rules and terminals recursively, and flattens each terminal's concatenations.
- It expands all forced text at once, with the GIL held. See also `runs`.
- It fills a row of the Earley table in quadratic time, and checks the row's size only afterwards.
  A parametric rule can make one row endless.
- It takes each lexeme's first derivatives with unlimited fuel, which `&` and `~` can make exponential.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.limits import Limit
from hfclient.structured.grammar.measures import CHAIN, FORCED_TEXT, shortest_lengths
from local_backend.constraints.lark_syntax import HUGE, LarkOutline, Symbol
from local_backend.constraints.runs import measure_runs

COMPILED_DEPTH = Limit(
    20_000, "rules within one another, once compiled", "Give an object fewer keys, or a grammar fewer levels."
)
TERMINAL_PARTS = Limit(
    1_000_000, "parts in a terminal, written out", "Write a repeat with a count: `A{0,9}`."
)

# Past any of these, one step could take long. Such a grammar is not refused, but runs in the worker.
MAX_FORCED = 10_000  # characters
_MAX_ALTERNATIVES = 50_000
_MAX_PREDICTED = 2_000
_MAX_WIDTH = 1_000
_MAX_TERMINAL_DEPTH = 100
_MAX_NESTED_LEXEME = 500  # characters; each level of a recursive rule may force a lexeme at its end
_MAX_LOOPED_RUN = 100  # characters; a loop of rules may force a lexeme some thousands of times
_MAX_INTERSECTIONS = 100  # that must all occur; only the lexer's fuel bounds the text that each forces


class _Walk(NamedTuple):
    """A depth-first walk, in the order in which llguidance compiles."""

    order: list[Symbol]
    """Each symbol comes after those that it uses, except in a cycle."""
    depth: int
    is_recursive: bool


def check_lark(outline: LarkOutline, subject: str, *, is_ours: bool, has_patterns: bool = False) -> bool:
    """Refuse a grammar that is over a limit. Returns whether each of its steps is known to be short.

    Our own compilers use parameters, `%json`, `&` and `~` in ways that are bounded, unless `has_patterns`.
    """
    bodies, literals = outline.bodies, outline.literals
    walk = _walk(["%", "start"], lambda symbol: (p.symbol for one in bodies.get(symbol, ()) for p in one))
    COMPILED_DEPTH.check(walk.depth, subject)
    used = [literals[symbol] for symbol in walk.order if symbol in literals]
    forced = max((max(one.shortest, one.longest_part) for one in used), default=0)
    FORCED_TEXT.check(forced, subject)
    if not outline.is_understood:
        return False
    if not is_ours:
        CHAIN.check(_height(outline, walk.order, lambda symbol: isinstance(symbol, str)), subject)
    width = _width(outline, walk.order)
    TERMINAL_PARTS.check(width, subject)
    shortest = _shortest(outline, walk.order, lambda symbol: literals[symbol].shortest)
    if "start" not in shortest:
        raise UsageError(f"{subject} can never end.", hint="Give each recursive rule a way out.")
    forced = max(forced, max(_alternative_lengths(outline, walk.order, shortest), default=0))
    FORCED_TEXT.check(forced, subject)

    if not is_ours and (outline.has_extensions or outline.intersections):
        return False
    if has_patterns and _count_intersections(outline, walk.order) > _MAX_INTERSECTIONS:
        return False
    lexemes = [symbol for symbol in walk.order if symbol in literals or symbol in outline.in_lexer]
    return (
        all(one.is_understood for one in used)
        and len(shortest) == len(walk.order)
        and forced <= MAX_FORCED
        and width <= _MAX_WIDTH
        and _height(outline, lexemes, lambda symbol: True) <= _MAX_TERMINAL_DEPTH
        and not (
            walk.is_recursive and max(shortest[one] for one in lexemes or ["start"]) > _MAX_NESTED_LEXEME
        )
        and _has_small_rows(outline, walk.order, shortest)
        and (is_ours or _has_short_runs(outline, walk, lexemes))
    )


def _has_short_runs(outline: LarkOutline, walk: _Walk, lexemes: list[Symbol]) -> bool:
    runs = measure_runs(outline, walk.order)
    rules = [body for symbol, body in outline.bodies.items() if symbol not in outline.in_lexer]
    has_loop = walk.is_recursive or any(part.most > 1 for body in rules for parts in body for part in parts)
    if has_loop and any(runs[symbol].length > _MAX_LOOPED_RUN for symbol in lexemes):
        return False
    return all(run.length <= MAX_FORCED for run in runs.values())


def _walk(roots: Iterable[Symbol], uses: Callable[[Symbol], Iterable[Symbol]]) -> _Walk:
    order, depth, is_recursive = list[Symbol](), 0, False
    is_open: dict[Symbol, bool] = {}
    stack: list[tuple[Symbol, Iterator[Symbol]]] = [("", iter(roots))]
    while stack:
        check_time()
        for symbol in stack[-1][1]:
            if symbol not in is_open:
                is_open[symbol] = True
                stack.append((symbol, iter(uses(symbol))))
                depth = max(depth, len(stack) - 1)
                break
            # Our parametric rules loop over an object's keys, and do not nest.
            is_recursive |= is_open[symbol] and not str(symbol).endswith("::")
        else:
            order.append(stack.pop()[0])
            is_open[order[-1]] = False
    return _Walk(order[:-1], depth, is_recursive)


def _height(outline: LarkOutline, order: list[Symbol], counts: Callable[[Symbol], bool]) -> int:
    """The longest chain of definitions among `order`."""
    heights: dict[Symbol, int] = {}
    for symbol in order:
        check_time()
        if symbol in outline.bodies:
            below = [heights.get(part.symbol, 0) for one in outline.bodies[symbol] for part in one]
            heights[symbol] = int(counts(symbol)) + max(below, default=0)
    return max(heights.values(), default=0)


def _width(outline: LarkOutline, order: list[Symbol]) -> int:
    """The most repeats and choices that follow one another in any terminal, once its names are expanded."""
    widths = {symbol: size.width for symbol, size in outline.literals.items()}
    widest = 0
    for symbol in order:
        check_time()
        widest = max(widest, widths.get(symbol, 0))
        if symbol in outline.in_lexer:
            sums = [
                sum(1 if part.is_repeated else widths.get(part.symbol, 1) for part in one)
                for one in outline.bodies[symbol]
            ]
            widest = max(widest, *sums)
            widths[symbol] = max(1, *sums) if len(sums) > 1 else sums[0]
            if widest > TERMINAL_PARTS.maximum:
                break
    return widest


def _shortest(
    outline: LarkOutline, order: list[Symbol], length: Callable[[Symbol], int]
) -> dict[Symbol, int]:
    """A symbol that can never end is left out. One that is imported, or not defined, counts as 1."""
    productions: list[tuple[Symbol, int, list[tuple[int, Symbol]]]] = []
    for symbol in order:
        check_time()
        if symbol in outline.bodies:
            for parts in outline.bodies[symbol]:
                productions.append((symbol, 0, [(part.times, part.symbol) for part in parts if part.times]))
        else:
            productions.append((symbol, length(symbol) if symbol in outline.literals else 1, []))
    return shortest_lengths(productions)


def _alternative_lengths(
    outline: LarkOutline, order: list[Symbol], shortest: dict[Symbol, int]
) -> Iterator[int]:
    for symbol in order:
        check_time()
        for parts in outline.bodies.get(symbol, ()):
            yield sum(part.times * shortest.get(part.symbol, 0) for part in parts)


def _count_intersections(outline: LarkOutline, order: list[Symbol]) -> int:
    """The most terminals with `&` or `~` that any one alternative must hold."""
    if not outline.intersections:
        return 0
    bodies = {symbol: body for symbol, body in outline.bodies.items() if symbol not in outline.intersections}
    rest = LarkOutline(bodies, outline.literals)
    return max(_alternative_lengths(rest, order, _shortest(rest, order, lambda symbol: 0)), default=0)


def _has_small_rows(outline: LarkOutline, order: list[Symbol], shortest: dict[Symbol, int]) -> bool:
    """Whether no rule predicts many Earley items at once."""
    rules = {
        one: outline.bodies[one] for one in order if one in outline.bodies and one not in outline.in_lexer
    }
    total = sum(len(parts) + 1 for body in rules.values() for parts in body) + outline.repeat_rules
    if not _MAX_PREDICTED < total <= _MAX_ALTERNATIVES:
        return total <= _MAX_PREDICTED

    def first_symbols(symbol: Symbol) -> Iterator[Symbol]:
        for parts in rules.get(symbol, ()):
            for part in parts:
                yield part.symbol
                if part.times and shortest[part.symbol]:
                    break

    predicted: dict[Symbol, int] = {}
    for symbol in _walk(rules, first_symbols).order:
        check_time()
        firsts = list(first_symbols(symbol))
        counts = [part.most for parts in rules.get(symbol, ()) for part in parts if 1 < part.most < HUGE]
        own = (
            len(firsts) + 15 * max(counts, default=0).bit_length()
        )  # llguidance counts with rules of its own
        predicted[symbol] = own + sum(predicted.get(first, 0) for first in set(firsts))
        if predicted[symbol] > _MAX_PREDICTED:
            return False
    return True
