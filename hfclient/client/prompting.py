"""What the client adds to a conversation on any backend: the nearest examples, and the schema if asked."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hfclient.errors import UsageError, example_error
from hfclient.isolation import uncounted
from hfclient.limits import Limit
from hfclient.structured import instructions
from hfclient.structured.formats import Format
from hfclient.types.constraints import Choice, JsonSchema
from hfclient.types.images import Image, as_part, check_images
from hfclient.types.json import Json
from hfclient.types.request import ExampleInput, Request

if TYPE_CHECKING:
    from hfclient.structured.examples import ExampleSet

EXAMPLES = Limit(100_000, "examples", "Keep a varied sample of them.")
EXAMPLE_CHARACTERS = Limit(20_000_000, "characters of input", "Keep a varied sample of them.")
_PAIRS = 'Pass pairs of an input text and its answer: examples=[("Ana is 31.", Person(...))].'


class Prompting(NamedTuple):
    """Made once for a call or a batch."""

    examples: ExampleSet | None = None
    max_examples: int | None = None

    @classmethod
    def for_call(
        cls,
        request: Request,
        form: Format | None,
        examples: list[tuple[ExampleInput, Any]],
        max_examples: int | None,
    ) -> Prompting:
        if not examples:
            return cls()
        with uncounted():
            from hfclient.structured.examples import example_set  # few programs need it
        return cls(example_set(examples, form, request.locale), max_examples)

    def apply(self, request: Request) -> Request:
        """What all rows share comes first, where a prefix cache can keep it."""
        if request.show_schema:
            request = _with_constraint_shown(request)
        if self.examples is None or request.messages is None:
            return request
        turns: list[Json] = []
        nearest = self.examples.nearest(last_user_text(request.messages), self.max_examples)
        parts = [part for given, _ in nearest if not isinstance(given, str) for part in given]
        check_images([part for part in parts if isinstance(part, Image)], "The choice of examples")
        for given, answer in nearest:
            content = given if isinstance(given, str) else list(map(as_part, given))
            turns += [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
        system = list(
            itertools.takewhile(lambda turn: turn["role"] in instructions.SYSTEM_ROLES, request.messages)
        )
        return dataclasses.replace(request, messages=[*system, *turns, *request.messages[len(system) :]])


def check_examples(given: object) -> list[tuple[ExampleInput, Any]]:
    """Their answers are checked later, against the format."""
    if given is None:
        return []
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping):
        message = f"examples must be a list of pairs, not {type(given).__name__}."
        raise UsageError(message, code="invalid_example", hint=_PAIRS)
    pairs = list(itertools.islice(given, EXAMPLES.maximum + 1))
    EXAMPLES.check(len(pairs), "examples")
    for index, pair in enumerate(pairs):
        is_pair = isinstance(pair, Sequence) and not isinstance(pair, str) and len(pair) == 2
        if not (is_pair and _is_input(pair[0])):
            raise example_error(index, "is not a pair of a text and an answer", _PAIRS)
    parts = [part for one, _ in pairs for part in (one if isinstance(one, list | tuple) else [one])]
    EXAMPLE_CHARACTERS.check(sum(len(part) for part in parts if isinstance(part, str)), "examples")
    return [(tuple(one) if isinstance(one, list) else one, answer) for one, answer in pairs]


def _is_input(given: object) -> bool:
    """A text, a picture, or a list of both."""
    if not isinstance(given, list | tuple):
        return isinstance(given, str | Image)
    return all(isinstance(part, str | Image) for part in given) and not all(
        isinstance(part, str) for part in given
    )


def last_user_text(messages: list[Json]) -> str:
    return next((instructions.text_of(turn) for turn in reversed(messages) if turn["role"] == "user"), "")


def _with_constraint_shown(request: Request) -> Request:
    constraint, messages = request.constraint, request.messages
    if isinstance(constraint, JsonSchema) and messages is not None:
        return dataclasses.replace(request, messages=instructions.with_schema(messages, constraint.schema))
    if isinstance(constraint, JsonSchema):
        instruction = instructions.schema_instruction(constraint.schema)
    elif isinstance(constraint, Choice):
        instruction = instructions.choice_instruction(constraint.options)
    else:
        return request
    if messages is None:
        return dataclasses.replace(request, prompt=f"{instruction}\n\n{request.prompt}")
    return dataclasses.replace(request, messages=instructions.with_instruction(messages, instruction))
