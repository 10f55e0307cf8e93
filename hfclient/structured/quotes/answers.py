"""Check an answer's quotes against the source, and put their values in their place.

The result is ordinary JSON, which is then validated as any answer is. So bounds, validators and strict
mode all apply to the converted values.
"""

import json
from typing import Any, NamedTuple

from hfclient.errors import Violation
from hfclient.isolation import check_time
from hfclient.structured import conversion
from hfclient.structured.grammar.ir import EnumVariant, NumberVariant, StringVariant
from hfclient.structured.grammar.outline import ArrayShape, ObjectShape, SchemaOutline, Shape, read_scalar
from hfclient.structured.quotes import values
from hfclient.structured.quotes.source import Source, Span
from hfclient.structured.quotes.values import Leaf
from hfclient.structured.streaming.json_text import Path, pointer_to, scalar_spans

AMBIGUOUS = "ambiguous_quote"
# The weights of faults. Pydantic ignores an unlisted key, and may coerce a value such as "3".
_UNLISTED, _LAX, _WRONG, _OTHER_TYPE = 1, 2**20, 2**40, 2**80
_UNCHECKED = "it does not follow the schema exactly here, so its quotes cannot be checked"


class _Quote(NamedTuple):
    """A checked passage, and its value as JSON."""

    path: Path
    span: Span
    text: str


class _Match(NamedTuple):
    """How a value fits one shape. Of a union's shapes, the first with the fewest faults is meant."""

    quotes: tuple[_Quote, ...] = ()
    violations: tuple[Violation, ...] = ()
    faults: int = 0
    """The weight of what is wrong apart from quotes."""
    unchecked: tuple[Path, ...] = ()
    """Where the value departs from the schema in a way that might hide a quote."""


class Converted(NamedTuple):
    """An answer with its quotes converted, and where each stands in the source."""

    text: str
    spans: dict[str, Span]
    violations: list[Violation]
    doubts: list[Violation]
    """Violations too, if validation has nothing better to say. Pydantic takes more than a schema does."""


def convert(outline: SchemaOutline, text: str, source: Source, *, is_typed: bool) -> Converted:
    """With `is_typed`, Pydantic reads the result, and keeps a `Decimal`'s digits only from a string."""
    try:
        data = json.loads(text, parse_int=str, parse_float=str)  # scalars are read from `text`
        places = scalar_spans(text)
        match = _Matcher(outline, text, places, source, is_typed).rule(0, data, ())
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        return Converted(
            text, {}, [Violation(loc=(), msg=f"Invalid JSON: {reason}", type="json_invalid")], []
        )
    pieces, position = [], 0
    for quote in sorted(match.quotes, key=lambda quote: places[quote.path]):
        start, end = places[quote.path]
        pieces += [text[position:start], quote.text]
        position = end
    spans = {pointer_to(quote.path): quote.span for quote in match.quotes}
    doubts = [Violation(loc=path, msg=_UNCHECKED, type="not_quoted") for path in match.unchecked]
    return Converted("".join(pieces) + text[position:], spans, list(match.violations), doubts)


class _Matcher:
    """Matches one answer to an outline."""

    def __init__(
        self, outline: SchemaOutline, text: str, places: dict[Path, Span], source: Source, is_typed: bool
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
            self._matches[rule, path] = self._best(rule, value, path)
        return self._matches[rule, path]

    def _best(self, rule: int, value: Any, path: Path) -> _Match:
        found = [self._shape(shape, value, path) for shape in self._outline[rule]]
        if not isinstance(value, list | dict):
            return min(found, key=lambda match: (match.faults, len(match.violations)))
        best = min(found, key=lambda match: match.faults)
        # Where no shape fits exactly, Pydantic may well take another than we do.
        rivals = [match for match in found if best.faults >= _LAX and match.faults < _WRONG]
        is_skipped = best.faults >= _OTHER_TYPE and rule in self._outline.quoting
        if is_skipped or any(match.violations for match in rivals):
            return best._replace(unchecked=(*best.unchecked, path))
        return best

    def _shape(self, shape: Shape, value: Any, path: Path) -> _Match:
        if isinstance(shape, ArrayShape) and isinstance(value, list):
            match = self._parts(shape, dict(enumerate(value)), path)
            return match._replace(faults=match.faults + _WRONG * (len(value) < shape.min_size))
        if isinstance(shape, ObjectShape) and isinstance(value, dict):
            match, unlisted = self._parts(shape, value, path), value.keys() - shape.members.keys()
            absent = [rule for key, rule in shape.members.items() if key not in value]
            if unlisted and not self._outline.quoting.isdisjoint(absent):  # it may be the field's other name
                match = match._replace(unchecked=(*match.unchecked, (*path, min(unlisted))))
            missing = shape.required - value.keys()
            return match._replace(faults=match.faults + _UNLISTED * len(unlisted) + _WRONG * len(missing))
        if isinstance(shape, ArrayShape | ObjectShape) or isinstance(value, list | dict):
            return _Match(faults=_OTHER_TYPE)
        written = self._text[slice(*self._places[path])]
        if isinstance(shape, StringVariant | NumberVariant) and shape.quoted:
            # A number or a boolean counts as a passage too, or Pydantic would take it unchecked.
            return _Match(faults=_WRONG) if value is None else self._quote(shape, written, value, path)
        if (scalar := read_scalar(written)) is not None and shape.admits(scalar):
            return _Match()
        return _Match(faults=_WRONG if isinstance(shape, EnumVariant) and _has_text(shape) else _LAX)

    def _parts(self, shape: ArrayShape | ObjectShape, parts: dict[Any, Any], path: Path) -> _Match:
        found = []
        for step, value in parts.items():
            if (rule := shape.rule(step)) is not None:
                found.append(self.rule(rule, value, (*path, step)))
            elif isinstance(shape, ObjectShape) and any(
                one in self._outline.quoting for _, one in shape.extras
            ):
                found.append(_Match(faults=_LAX, unchecked=((*path, step),)))
            else:
                found.append(_Match(faults=_WRONG))
        return _Match(
            tuple(quote for match in found for quote in match.quotes),
            tuple(violation for match in found for violation in match.violations),
            sum(min(match.faults, _WRONG) for match in found),
            tuple(place for match in found for place in match.unchecked),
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
            return _Match((quote,), faults=0 if leaf.admits(passage) else _WRONG)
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
        return _Match((_Quote(path, span, text),), faults=0 if values.fits(leaf, reading) else _WRONG)


def _has_text(enum: EnumVariant) -> bool:
    """Then it may be a union's tag, and Pydantic coerces nothing to it."""
    return any(isinstance(value, str) for value in enum.values)


def _fault(path: Path, kind: str, message: str) -> _Match:
    return _Match(violations=(Violation(loc=path, msg=message, type=kind),))
