"""Check an answer's quotes against the source, and put their values in their place.

The result is ordinary JSON, which is then validated as any answer is. So bounds, validators and strict
mode all apply to the converted values.
"""

import json
from typing import Any, NamedTuple

from hfclient.errors import Violation
from hfclient.isolation import check_time
from hfclient.structured import conversion
from hfclient.structured.grammar.ir import NumberVariant, StringVariant
from hfclient.structured.grammar.outline import ArrayShape, ObjectShape, Outline, Shape, read_scalar
from hfclient.structured.quotes import values
from hfclient.structured.quotes.source import Source, Span
from hfclient.structured.quotes.values import Leaf
from hfclient.structured.streaming.json_text import Path, pointer_to, scalar_spans

AMBIGUOUS = "ambiguous_quote"


class _Quote(NamedTuple):
    """A checked passage, and its value as JSON."""

    path: Path
    span: Span
    text: str


class _Match(NamedTuple):
    """How a value fits one shape. Of a union's shapes, the one with the lowest `rank` is meant."""

    quotes: tuple[_Quote, ...] = ()
    violations: tuple[Violation, ...] = ()
    mismatches: int = 0
    """Faults that have nothing to do with quoting, and that validation will report."""
    unlisted: int = 0

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.mismatches, self.unlisted, len(self.violations)


class Converted(NamedTuple):
    """An answer with its quotes converted, and where each stands in the source."""

    text: str
    spans: dict[str, Span]
    violations: list[Violation]


def convert(outline: Outline, text: str, source: Source, *, is_typed: bool) -> Converted:
    """With `is_typed`, Pydantic reads the result, and keeps a `Decimal`'s digits only from a string."""
    try:
        data = json.loads(text, parse_int=str, parse_float=str)  # scalars are read from `text`
        places = scalar_spans(text)
        match = _Matcher(outline, text, places, source, is_typed).rule(0, data, ())
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        return Converted(text, {}, [Violation(loc=(), msg=f"Invalid JSON: {reason}", type="json_invalid")])
    pieces, position = [], 0
    for quote in sorted(match.quotes, key=lambda quote: places[quote.path]):
        start, end = places[quote.path]
        pieces += [text[position:start], quote.text]
        position = end
    spans = {pointer_to(quote.path): quote.span for quote in match.quotes}
    return Converted("".join(pieces) + text[position:], spans, list(match.violations))


class _Matcher:
    """Matches one answer to an outline."""

    def __init__(
        self, outline: Outline, text: str, places: dict[Path, Span], source: Source, is_typed: bool
    ) -> None:
        self._outline = outline
        self._text = text
        self._places = places
        self._source = source
        self._is_typed = is_typed
        self._matches: dict[tuple[int, Path], _Match] = {}  # or nested unions would take exponential time

    def rule(self, rule: int, value: Any, path: Path) -> _Match:
        check_time()
        if (rule, path) not in self._matches:
            found = [self._shape(shape, value, path) for shape in self._outline[rule]]
            self._matches[rule, path] = min(found, key=lambda match: match.rank)
        return self._matches[rule, path]

    def _shape(self, shape: Shape, value: Any, path: Path) -> _Match:
        if isinstance(shape, ArrayShape) and isinstance(value, list):
            parts = [(shape.rule(index), item, index) for index, item in enumerate(value)]
            return self._parts(parts, path, missing=int(len(value) < shape.min_size))
        if isinstance(shape, ObjectShape) and isinstance(value, dict):
            members = [(shape.rule(key), item, key) for key, item in value.items()]
            match = self._parts(members, path, missing=len(shape.required - value.keys()))
            return match._replace(unlisted=match.unlisted + len(value.keys() - shape.members.keys()))
        if isinstance(shape, ArrayShape | ObjectShape) or isinstance(value, list | dict):
            return _Match(mismatches=2**32)  # worse than any value of the right type
        written = self._text[slice(*self._places[path])]
        if isinstance(shape, StringVariant | NumberVariant) and shape.quoted:
            # A number or a boolean counts as a passage too, or Pydantic would take it unchecked.
            return _Match(mismatches=1) if value is None else self._quote(shape, written, value, path)
        scalar = read_scalar(written)
        return _Match(mismatches=int(scalar is None or not shape.admits(scalar)))

    def _parts(self, parts: list[tuple[int | None, Any, Any]], path: Path, *, missing: int) -> _Match:
        found = [
            _Match(mismatches=1) if rule is None else self.rule(rule, value, (*path, step))
            for rule, value, step in parts
        ]
        return _Match(
            tuple(quote for match in found for quote in match.quotes),
            tuple(violation for match in found for violation in match.violations),
            missing + sum(min(match.mismatches, 2**16) for match in found),
            sum(match.unlisted for match in found),
        )

    def _quote(self, leaf: Leaf, written: str, value: object, path: Path) -> _Match:
        source, kind = self._source, values.kind_of(leaf)
        passage = value if isinstance(value, str) else written
        span = source.find_mention(kind, passage) if kind else source.find_loosely(passage)
        if span is None:
            problem = f"a whole {kind} of the text" if kind else "a passage of the text"
            return _fault(path, "not_quoted", f"{passage[:80]!r} is not {problem}; copy one exactly")
        passage = source.text[slice(*span)]
        if kind is None:
            quote = _Quote(path, span, json.dumps(passage, ensure_ascii=False))
            return _Match((quote,), mismatches=int(not leaf.admits(passage)))
        readings = values.of_type(leaf, conversion.readings(kind, passage, source.locale))
        if not readings:
            return _fault(path, "not_quoted", f"{passage!r} is not a whole number")
        if len(readings) > 1:
            return _fault(
                path, AMBIGUOUS, f"{passage!r} may be {' or '.join(map(values.canonical, readings))}"
            )
        (reading,) = readings
        is_exact = self._is_typed and leaf.quoted == "decimal"
        text = f'"{values.canonical(reading)}"' if is_exact else values.to_json(leaf, reading)
        return _Match((_Quote(path, span, text),), mismatches=int(not values.fits(leaf, reading)))


def _fault(path: Path, kind: str, message: str) -> _Match:
    return _Match(violations=(Violation(loc=path, msg=message, type=kind),))
