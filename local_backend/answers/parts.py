"""The parts of a reply, each with the spots at which it can be cut, and the way to end it from there."""

import re
from collections.abc import Callable
from typing import NamedTuple

from hfclient.structured.grammar import ir
from hfclient.structured.grammar.outline import ObjectShape
from hfclient.structured.streaming.cursor import Frame, JsonCursor, Scalar
from hfclient.structured.streaming.loops import Repetition
from local_backend.answers.endings import Ending, Endings
from local_backend.constraints.passages import BoundSchema

SEPARATOR = len(", ")
_WORD_REST = re.compile(r"(?<=[A-Za-z])[A-Za-z]*")


class Spot(NamedTuple):
    """An offset in a part's text. In JSON, it is inside `scalar`, or else between the values of `frame`."""

    offset: int
    frame: Frame | None = None
    scalar: Scalar | None = None


class ReplyPart:
    """Free text, which may end anywhere."""

    is_costly = False
    """Whether `ending` is too slow to ask at every token."""

    def __init__(self) -> None:
        self.text = ""

    def feed(self, text: str) -> list[Spot]:
        """Returns the new spots."""
        self.text += text
        return [Spot(len(self.text))]

    def ending(self, spot: Spot) -> Ending | None:
        return Ending("", ((),))

    def loop_spots(self, loop: Repetition) -> list[Spot]:
        """Where the loop might be ended, the best first. None if it is no loop after all."""
        return [Spot(offset) for offset in _cycle_ends(self.text, loop)]


class PatternPart(ReplyPart):
    """Text under a `Choice`, a `Regex` or a `Grammar`."""

    is_costly = True

    def __init__(self, find_ending: Callable[[str], str | None]) -> None:
        super().__init__()
        self._find_ending = find_ending

    def ending(self, spot: Spot) -> Ending | None:
        text = self._find_ending(self.text[: spot.offset])
        return None if text is None else Ending(text, ((),))


class JsonPart(ReplyPart):
    """An answer under a schema, or a tool call's arguments."""

    def __init__(self, schema: BoundSchema, endings: Endings) -> None:
        super().__init__()
        self._cursor = JsonCursor(schema.outline, schema.spelled)
        self._endings = endings

    def feed(self, text: str) -> list[Spot]:
        cursor, known = self._cursor, len(self._cursor.places)
        cursor.feed(text)
        self.text = cursor.text
        spots = [Spot(*place) for place in cursor.places[known:]]
        # Half a number is a wrong number, so a member is left out or filled in instead.
        if (scalar := cursor.open_scalar) and (self._is_string(scalar) or scalar.frame is None):
            spots.append(Spot(scalar.end, scalar.frame, scalar))
        return spots

    def ending(self, spot: Spot) -> Ending | None:
        if spot.scalar is None:
            return self._endings.after(spot.frame, self.text)
        written = self.text[spot.scalar.start : spot.offset]
        return None if written == '"' else self._endings.inside(spot.scalar, written, self.text)

    def loop_spots(self, loop: Repetition) -> list[Spot]:
        scalar, frame = self._cursor.open_scalar, self._cursor.frame
        if scalar is not None and scalar.start < loop.repeats:
            is_fraction = self.is_in_number and "." in self.text[scalar.start :]  # a third is 0.333…
            if is_fraction or not any(_is_open_ended(shape) for shape in scalar.shapes):
                return []
            return [Spot(offset, scalar.frame, scalar) for offset in _cycle_ends(self.text, loop)]
        while frame is not None and frame.start >= loop.repeats:
            frame = frame.parent
        if frame is None:
            return []
        places = [one for one in self._cursor.places if one.frame and one.frame.start == frame.start]
        later = [
            Spot(*one)
            for one in places
            if one.offset >= loop.repeats - SEPARATOR and one.frame and one.frame.size
        ]
        if not later:  # it nests without end
            return [Spot(*one) for one in reversed(places)]
        if any(isinstance(one, ObjectShape) and frame.keys[-1] in one.members for one in frame.shapes):
            return []  # the schema's own keys are alike
        fewest = min((shape.min_size for shape in frame.shapes), default=0)
        return [spot for spot in later if spot.frame and spot.frame.size >= fewest][:2]

    @property
    def is_in_number(self) -> bool:
        return (scalar := self._cursor.open_scalar) is not None and not self._is_string(scalar)

    def _is_string(self, scalar: Scalar) -> bool:
        return self.text[scalar.start] == '"'


def _is_open_ended(shape: object) -> bool:
    return isinstance(shape, ir.StringVariant | ir.NumberVariant) and not shape.quoted


def _cycle_ends(text: str, loop: Repetition) -> list[int]:
    """The end of the first cycle, moved to the end of a word, and then those of a few more."""
    period, end = loop.repeats - loop.start, loop.repeats
    word = _WORD_REST.match(text, end)
    if word and word.end() - end < period:
        end = word.end()
    ends = range(end, len(text) + 1, period)
    return [max(offset - SEPARATOR, len(text[:offset].rstrip())) for offset in ends[:: 1 + len(ends) // 8]]
