"""A caller's examples: checked, written as the engine would write them, and indexed by their inputs."""

import functools
import hashlib
import json
from typing import Any

import pydantic_core

from hfclient.errors import example_error
from hfclient.forks import fork_safe_lock
from hfclient.isolation import check_stop, expect_delay, uncounted
from hfclient.structured.examples.layout import AnswerWriter
from hfclient.structured.examples.nearest import LexicalIndex
from hfclient.structured.formats import ConstraintViolation, Format
from hfclient.structured.quotes.source import LabelledSource
from hfclient.types.constraints import JsonSchema
from hfclient.types.images import Image, identify
from hfclient.types.request import ExampleInput

_Content = str | tuple[str | Image, ...]

_KEPT_SETS = 4
_HINT = "Correct it, or leave it out."


class ExampleSet:
    """Pairs of an input and its answer as text."""

    def __init__(self, pairs: list[tuple[_Content, str]], *, is_json: bool) -> None:
        self._pairs = pairs
        self._is_json = is_json

    @property
    def contents(self) -> list[tuple[object, Any]]:
        """The pairs apart from their layout, for a checkpoint's fingerprint."""
        return [
            (_identified(given), json.loads(answer) if self._is_json else answer)
            for given, answer in self._pairs
        ]

    def nearest(self, text: str, count: int | None) -> list[tuple[_Content, str]]:
        """The nearest comes last, next to the input. If all are shown, they keep their order."""
        if count is None or count >= len(self._pairs):
            return self._pairs
        return [self._pairs[index] for index in reversed(self.index.nearest(text, count))]

    @functools.cached_property
    def index(self) -> LexicalIndex:
        return LexicalIndex([_text(given) for given, _ in self._pairs])


_kept: dict[object, ExampleSet] = {}
_lock = fork_safe_lock()


def example_set(
    examples: list[tuple[ExampleInput, Any]], form: Format | None, locale: str | None
) -> ExampleSet:
    """Recent sets are kept by their content, since programs pass the same list to call after call."""
    expect_delay()
    digest = _digest(examples)
    is_schema = form is not None and isinstance(form.constraint, JsonSchema)
    key = digest, locale, form and form.validates and (form.parse if is_schema else form.constraint)
    if (found := _kept.get(key)) is None:
        with uncounted():  # it runs the caller's validators, and is cached
            found = ExampleSet(_written(examples, form, locale), is_json=is_schema)
            _ = found.index
        with _lock:
            _kept[key] = found
            if len(_kept) > _KEPT_SETS:
                del _kept[next(iter(_kept))]
    return found


def _content(given: ExampleInput) -> _Content:
    if isinstance(given, Image):
        return (given,)
    return given if isinstance(given, str) else tuple(given)


def _text(given: _Content) -> str:
    return given if isinstance(given, str) else "\n".join(part for part in given if isinstance(part, str))


def _identified(given: _Content) -> object:
    if isinstance(given, str):
        return given
    return [identify(part) if isinstance(part, Image) else part for part in given]


def _digest(examples: list[tuple[ExampleInput, Any]]) -> str:
    digest = hashlib.sha256()
    for index, (given, answer) in enumerate(examples):
        try:
            digest.update(pydantic_core.to_json((_identified(_content(given)), answer)))
        except ValueError as error:
            raise example_error(index, f"is not JSON: {str(error)[:200].rstrip('.')}", _HINT) from None
    return digest.hexdigest()


def _written(
    examples: list[tuple[ExampleInput, Any]], form: Format | None, locale: str | None
) -> list[tuple[_Content, str]]:
    writer, pairs = AnswerWriter(form), []
    for index, (given, answer) in enumerate(examples):
        check_stop()
        content = _content(given)
        try:
            pairs.append((content, writer.write(answer, LabelledSource(_text(content), locale))))
        except ConstraintViolation as violation:
            raise example_error(index, f"has an answer that is not valid: {violation}", _HINT) from None
    return pairs
