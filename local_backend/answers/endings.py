"""The shortest way to end a JSON document validly, from any place in it."""

import contextlib
import functools
import itertools
import math
import string
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from hfclient.isolation import isolated
from hfclient.structured.grammar import ir, terminals
from hfclient.structured.grammar.measures import CPU_SECONDS, FORCED_TEXT
from hfclient.structured.grammar.outline import ArrayShape, ObjectShape, Shape, read_scalar, write_scalar
from hfclient.structured.quotes.values import TIME_READERS, fits, kind_of
from hfclient.structured.regex.examples import examples
from hfclient.structured.streaming.cursor import Frame, Scalar, admitting
from hfclient.structured.streaming.json_text import Path
from local_backend.constraints.explore import find_ending
from local_backend.constraints.passages import BoundSchema, is_decimal

_Container = ArrayShape | ObjectShape
_MAX_DISTINCT = 1_000
# Plainly made up, and in the past and the future.
_TIMES = [day + time for day in ("1111-01-01", "9999-01-01") for time in ("", "T00:00:00", "T00:00:00Z")]


class Ending(NamedTuple):
    """Text that completes a document."""

    text: str
    ended: tuple[Path, ...] = ()
    """The values that might have gone on, the innermost first."""
    filled: tuple[Path, ...] = ()
    """The values that are made up, since the schema requires them."""
    closer: str = ""
    """The beginning of `text` that ends the innermost value."""


class Endings:
    """Ends the documents of one schema."""

    def __init__(self, schema: BoundSchema) -> None:
        self._schema = schema
        self._outline = schema.outline
        self._shortest: dict[int, str] = {}
        changed = True
        while changed:  # rules may be recursive, so values are improved until none can be
            changed = False
            for rule in reversed(range(len(self._outline))):
                text, before = self._best_value(self._outline[rule]), self._shortest.get(rule)
                if text is not None and (before is None or _cost(text) < _cost(before)):
                    self._shortest[rule], changed = text, True

    @property
    def whole(self) -> Ending | None:
        """The shortest document."""
        return Ending(self._shortest[0], filled=((),)) if 0 in self._shortest else None

    def after(self, frame: Frame | None, document: str) -> Ending | None:
        """From right after a value or an opening bracket."""
        if frame is None:
            return Ending("")
        if (closed := self._close(frame, frame.shapes, frame.size, Ending(""), document)) is None:
            return None
        shape, ending = closed
        return self._outward(
            frame.parent, [shape], ending._replace(ended=(frame.path,), closer=ending.text), document
        )

    def inside(self, scalar: Scalar, written: str, document: str) -> Ending | None:
        """From inside a scalar, if what is written of it is a value."""
        closer = '"' if written.startswith('"') else ""
        value = written + closer
        if not (shapes := [one for one in admitting(scalar.shapes, value) if self._is_value(one, value)]):
            return None
        return self._outward(
            scalar.frame, shapes, Ending(closer, (scalar.path,), closer=closer), document + value
        )

    def _is_value(self, shape: Shape, written: str) -> bool:
        if isinstance(shape, ir.StringVariant) and (is_decimal(shape) or "format" in shape.unenforced):
            return False  # half a number is a wrong number, and half of an unknown format may be invalid
        if not (isinstance(shape, ir.StringVariant | ir.NumberVariant) and shape.quoted):
            return True
        text = read_scalar(written)
        return (
            isinstance(text, str)
            and kind_of(shape) is None
            and shape.admits(text)
            and self._schema.source.find(text) is not None
        )

    def _outward(
        self, frame: Frame | None, matched: list[Shape], ending: Ending, document: str
    ) -> Ending | None:
        """Go on from a value of one of the `matched` shapes, which has just been ended inside `frame`."""
        while frame is not None:
            rules = [(shape, frame.rule(shape)) for shape in frame.shapes]
            shapes = [
                s for s, rule in rules if rule is not None and any(m in self._outline[rule] for m in matched)
            ]
            if (closed := self._close(frame, tuple(shapes), frame.size + 1, ending, document)) is None:
                return None
            frame, matched, ending = frame.parent, [closed[0]], closed[1]
        return ending

    def _close(
        self, frame: Frame, shapes: tuple[_Container, ...], size: int, ending: Ending, document: str
    ) -> tuple[Shape, Ending] | None:
        ways = [
            (shape, rest)
            for shape in shapes
            if (
                rest := self._rest(shape, size, frame.keys, document[frame.start :] if frame.is_array else "")
            )
            is not None
        ]
        if not ways:
            return None
        shape, rest = min(ways, key=lambda way: (len(way[1]), sum(map(len, way[1].values()))))
        text = (", " if size and rest else "") + ", ".join(rest.values()) + ("]" if frame.is_array else "}")
        size += len(rest)
        may_go_on = size < shape.max_size and (
            isinstance(shape, ArrayShape) or bool(shape.extras) or size < len(shape.members)
        )
        return shape, ending._replace(
            text=ending.text + text,
            ended=(*ending.ended, frame.path) if may_go_on else ending.ended,
            filled=(*ending.filled, *((*frame.path, step) for step in rest)),
        )

    def _rest(
        self, shape: _Container, size: int, keys: tuple[str, ...], written: str = ""
    ) -> dict[str | int, str] | None:
        """The items or members that a container of this size still needs. `written` is an array's text."""
        shortest = self._shortest
        if isinstance(shape, ArrayShape):
            rules = {index: shape.rule(index) for index in range(size, shape.min_size)}
            items: dict[str | int, str] = {i: shortest[rule] for i, rule in rules.items() if rule in shortest}
            if shape.is_unique and shape.rest is not None and items and not shape.prefix:
                unused = (text for text in self._distinct(shape.rest) if text not in written)
                items |= zip(list(items), unused, strict=False)
            return (
                items
                if len(items) == len(rules) and sum(map(len, items.values())) <= FORCED_TEXT.maximum
                else None
            )
        missing = {
            key: rule for key, rule in shape.members.items() if key in shape.required and key not in keys
        }
        if not all(rule in shortest for rule in missing.values()):
            return None
        if (lacking := shape.min_size - size - len(missing)) > 0:
            spare = (
                (key, rule) for key, rule in _optional_members(shape) if key not in keys and rule in shortest
            )
            missing |= itertools.islice(spare, lacking)
        members: dict[str | int, str] = {
            key: f"{write_scalar(key)}: {shortest[rule]}" for key, rule in missing.items()
        }
        is_short = sum(map(len, members.values())) <= FORCED_TEXT.maximum
        return members if shape.min_size <= size + len(members) <= shape.max_size and is_short else None

    def _distinct(self, rule: int) -> Iterator[str]:
        """Scalars of a rule, for a set."""
        for shape in self._outline[rule]:
            if isinstance(shape, ir.EnumVariant):
                yield from map(write_scalar, shape.values)
            elif isinstance(shape, ir.StringVariant) and not shape.quoted:
                yield from map(write_scalar, _strings(shape))
            elif isinstance(shape, ir.NumberVariant) and not shape.quoted and (first := _short_value(shape)):
                steps = (
                    sign * count * (shape.step or 1) for count in range(1, _MAX_DISTINCT) for sign in (1, -1)
                )
                numbers = (Fraction(first) + step for step in itertools.chain([0], steps))
                yield from map(write_scalar, filter(shape.admits, numbers))

    def _best_value(self, shapes: tuple[Shape, ...]) -> str | None:
        return min(filter(None, map(self._value, shapes)), key=_cost, default=None)

    def _value(self, shape: Shape) -> str | None:
        if isinstance(shape, ArrayShape | ObjectShape):
            rest = self._rest(shape, 0, ())
            brackets = "[{}]" if isinstance(shape, ArrayShape) else "{{{}}}"
            return None if rest is None else brackets.format(", ".join(rest.values()))
        if isinstance(shape, ir.EnumVariant):
            return min(map(write_scalar, shape.values), key=_cost)
        return self._schema.fillers.get(shape) if shape.quoted else _short_value(shape)


def _cost(text: str) -> int:
    """A null claims the least."""
    return 0 if text == "null" else len(text)


def _optional_members(shape: ObjectShape) -> Iterator[tuple[str, int]]:
    yield from ((key, rule) for key, rule in shape.members.items() if key not in shape.required)
    for names, rule in shape.extras:
        if isinstance(names, ir.EnumVariant):
            yield from ((key, rule) for key in names.values if isinstance(key, str))
        elif isinstance(names, ir.StringVariant):
            yield from ((key, rule) for key in _strings(names))


@functools.lru_cache(maxsize=4096)
def _short_value(leaf: ir.StringVariant | ir.NumberVariant) -> str | None:
    if isinstance(leaf, ir.NumberVariant):
        texts = map(write_scalar, _numbers(leaf))
        return min((one for one in texts if admitting((leaf,), one)), key=len, default=None)
    if leaf.time_bounds and (kind := kind_of(leaf)):
        for text in (*_TIMES, *_beside_bounds(leaf)):
            if leaf.admits(text) and fits(leaf, TIME_READERS[kind](text)):
                return write_scalar(text)
    if found := list(itertools.islice(_strings(leaf), 2)):
        return write_scalar(min(found, key=len))
    lark = f"start: TEXT\nTEXT: {terminals.string(leaf).expression}"
    written = isolated(find_ending, lark, "", subject="The schema", seconds=CPU_SECONDS)
    return written if written and admitting((leaf,), written) else None


def _beside_bounds(leaf: ir.StringVariant) -> Iterator[str]:
    """The middle of a range, since the schema does not say whether a bound is allowed, and its ends."""
    limits = [limit for _, limit in leaf.time_bounds if limit != "now"]
    with contextlib.suppress(TypeError, ValueError):
        first, last = map(TIME_READERS[kind_of(leaf) or "date"], limits)
        yield (first + (last - first) / 2).isoformat()
    yield from (limit.replace(" ", "T") for limit in limits)


def _strings(leaf: ir.StringVariant) -> Iterator[str]:
    """Distinct values, short ones first."""
    size = max(leaf.min_size, 1)
    plain = ["", *(letter * size for letter in string.ascii_letters + string.digits)]
    drawn = (text for pattern in leaf.patterns for text in examples(pattern, leaf.min_size))
    seen = set()
    for text in itertools.chain(plain, drawn):
        for padded in (text, text.ljust(leaf.min_size, "a")):
            if padded not in seen and leaf.admits(padded):
                yield padded
            seen.add(padded)


def _numbers(leaf: ir.NumberVariant) -> Iterator[Fraction]:
    """Those nearest to zero and to the bounds, at the leaf's step or with ever more decimal places."""
    yield Fraction(0)
    steps = [leaf.step] if leaf.step else [Fraction(1, 10**places) for places in range(18)]
    for bound in filter(None, (leaf.low, leaf.high)):
        yield bound.value
        for step in steps:
            count = math.floor(bound.value / step)
            yield from (step * (count + offset) for offset in (-1, 0, 1))
