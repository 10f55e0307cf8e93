"""Follow a JSON text through a schema's outline, as the text grows.

Under a union, a container may still be any of several shapes, and each key and value rules some out. Frames
never change, so an old `Place` can still be ended after the text has gone on. The text must be the beginning
of valid JSON, except that a member's number may be written with separators, as in `{"total": 1,542.24}`.
"""

import json
import re
from collections.abc import Container
from typing import NamedTuple

from hfclient.structured.grammar import ir
from hfclient.structured.grammar.outline import (
    ArrayShape,
    ObjectShape,
    SchemaOutline,
    Shape,
    read_scalar,
    write_scalar,
)
from hfclient.structured.streaming.json_text import Path

MAX_OPTIONS = 1_000

_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_BARE_ITEM = re.compile(r"[^\s,\]}]++(?=.)", re.DOTALL)
_BARE_MEMBER = re.compile(r"(?:[^\s,\]}]|[\s,](?=\d))++(?=[\]}]|..)", re.DOTALL)


class Frame(NamedTuple):
    """An open array or object."""

    parent: "Frame | None"
    path: Path
    start: int
    shapes: tuple[ArrayShape | ObjectShape, ...]
    is_array: bool
    size: int = 0
    """Its finished items or members."""
    keys: tuple[str, ...] = ()
    """Those of its finished members, and of the one whose value is being written."""

    def rule(self, shape: ArrayShape | ObjectShape) -> int | None:
        """Of the value that is being written."""
        return shape.rule(self.size) if isinstance(shape, ArrayShape) else shape.rule(self.keys[-1])


class Scalar(NamedTuple):
    """A string, number, boolean or null, and every shape that the schema allows in its place."""

    frame: Frame | None
    path: Path
    start: int
    end: int
    shapes: tuple[Shape, ...]


class Place(NamedTuple):
    """An offset right after a value or an opening bracket. With no frame, the document is complete."""

    offset: int
    frame: Frame | None


class JsonCursor:
    """Reads one document."""

    def __init__(self, outline: SchemaOutline, spelled: Container[Shape] = ()) -> None:
        """A value may be written in another way than the `spelled` leaves say, so none rules them out."""
        self._spelled = spelled
        self._outline = outline
        self.text = ""
        self.frame: Frame | None = None
        self.scalars: list[Scalar] = []
        self.places: list[Place] = []
        self.open_scalar: Scalar | None = None
        """The value that the text ends inside, up to its last whole character or escape."""
        self._offset = 0
        self._scanned = 0

    def feed(self, text: str) -> None:
        self.text += text
        while self._offset < len(self.text) and self._step():
            pass

    def finish(self) -> None:
        """The text is whole, so a number at its end is too."""
        if self.open_scalar is not None and self.text[self._offset] != '"':
            self._end_scalar(len(self.text.rstrip()))

    def _step(self) -> bool:
        """Take one token of JSON. False if that needs more text."""
        character, frame = self.text[self._offset], self.frame
        if character == '"':
            return self._string()
        if character in "[{":
            kind = ArrayShape if character == "[" else ObjectShape
            shapes = tuple(one for one in self._expected() if isinstance(one, kind))
            self.frame = Frame(frame, self._path(), self._offset, shapes, character == "[")
            self.places.append(Place(self._offset + 1, self.frame))
        elif character in "]}" and frame is not None:
            self.frame = frame.parent
            self._end_value(self._offset + 1, [one for one in frame.shapes if _is_whole(one, frame)])
        elif not (character in ",:]}" or character.isspace()):
            found = (_BARE_ITEM if frame and frame.is_array else _BARE_MEMBER).match(self.text, self._offset)
            if found is None:
                self._extend_scalar(len(self.text))
                return False
            self._end_scalar(found.end())
            return True
        self._offset += 1
        return True

    def _string(self) -> bool:
        body = _STRING.match(self.text, max(self._scanned, self._offset + 1))
        assert body is not None
        end, frame = body.end(), self.frame
        self._scanned = end
        is_key = frame is not None and not frame.is_array and len(frame.keys) == frame.size
        if not self.text.startswith('"', end):
            if not is_key:
                self._extend_scalar(end)
            return False
        if frame is not None and is_key:
            frame = frame._replace(keys=(*frame.keys, json.loads(self.text[self._offset : end + 1])))
            self.frame = frame._replace(shapes=tuple(s for s in frame.shapes if frame.rule(s) is not None))
            self._offset = end + 1
        else:
            self._end_scalar(end + 1)
        return True

    def _extend_scalar(self, end: int) -> Scalar:
        if self.open_scalar is None:
            self.open_scalar = Scalar(self.frame, self._path(), self._offset, end, self._expected())
        self.open_scalar = self.open_scalar._replace(end=end)
        return self.open_scalar

    def _end_scalar(self, end: int) -> None:
        scalar = self._extend_scalar(end)
        self.scalars.append(scalar)
        self.open_scalar, self._offset = None, end
        is_union = self.frame is not None and len(self.frame.shapes) > 1
        matched = []
        if is_union:
            matched = admitting(scalar.shapes, self.text[scalar.start : end])
            leaves = (one for one in scalar.shapes if isinstance(one, ir.StringVariant | ir.NumberVariant))
            matched += [one for one in leaves if one in self._spelled]
        self._end_value(end, matched)

    def _end_value(self, end: int, matched: list[Shape]) -> None:
        if (frame := self.frame) is not None:
            shapes = frame.shapes
            if len(shapes) > 1:
                fitting = [one for one in shapes if any(s in matched for s in self._shapes_in(frame, one))]
                shapes = tuple(fitting) or shapes  # a server's answer may match none
            self.frame = frame._replace(shapes=shapes, size=frame.size + 1)
        self.places.append(Place(end, self.frame))

    def _expected(self) -> tuple[Shape, ...]:
        if (frame := self.frame) is None:
            return self._outline[0]
        return tuple(shape for parent in frame.shapes for shape in self._shapes_in(frame, parent))

    def _shapes_in(self, frame: Frame, parent: ArrayShape | ObjectShape) -> tuple[Shape, ...]:
        return () if (rule := frame.rule(parent)) is None else self._outline[rule]

    def _path(self) -> Path:
        frame = self.frame
        return () if frame is None else (*frame.path, frame.size if frame.is_array else frame.keys[-1])


def _is_whole(shape: ArrayShape | ObjectShape, frame: Frame) -> bool:
    return frame.size >= shape.min_size and (
        isinstance(shape, ArrayShape) or shape.required <= set(frame.keys)
    )


def admitting(shapes: tuple[Shape, ...], text: str) -> list[Shape]:
    """The shapes that take this scalar. Any string counts as a quote."""
    if (value := read_scalar(text)) is None:
        return []
    return [
        one
        for one in shapes
        if isinstance(one, ir.Variant)
        and (isinstance(value, str) if getattr(one, "quoted", "") else one.admits(value))
    ]


def options_of(shapes: tuple[Shape, ...]) -> dict[str, str] | None:
    """If the shapes are a list of constants: each one's JSON, and its name in `Evidence.options`."""
    enums = [one for one in shapes if isinstance(one, ir.EnumVariant)]
    if not enums or len(enums) < len(shapes) or sum(len(one.values) for one in enums) > MAX_OPTIONS:
        return None
    values = {write_scalar(value): value for one in enums for value in one.values}
    if list(values) == ["null"]:  # all that is left of a quote with no passage
        return None
    names = {text: value if isinstance(value, str) else text for text, value in values.items()}
    return names if len(set(names.values())) == len(names) else {text: text for text in names}  # 1 and "1"
