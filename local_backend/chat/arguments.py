"""Read a call's arguments as they are written, and give them as JSON.

A grammar has held them to their syntax and their schema, so nothing here checks either.
"""

import json
import re
from collections.abc import Generator, Iterable
from typing import NamedTuple, Self, TypeVar

from hfclient.structured.grammar import ir
from hfclient.structured.grammar.escaping import Escaping
from hfclient.structured.grammar.notation import (
    JSON_WORDS,
    TYPES,
    MemberSyntax,
    StringStyle,
    ValueNotation,
    read_json,
)
from hfclient.structured.grammar.outline import ObjectShape, SchemaOutline, Shape
from hfclient.structured.streaming.cursor import JsonCursor
from hfclient.structured.streaming.stops import StopFilter
from local_backend.chat.bare_values import as_json, fits, has_strings, is_only_strings

_T = TypeVar("_T")
_Steps = Generator[None, None, _T]
"""Yields whenever it needs more text."""

_WORD = re.compile(r"[\w.+-]*")
_NUMBER_START = re.compile(r"-?([0-9]+\.?[0-9]*([eE][+-]?[0-9]*)?)?")
_ESCAPED = {quote: re.compile(rf"(?:[^\\{quote}]|\\(?:u....|x..|[^ux]))*", re.DOTALL) for quote in "\"'"}
_LITERAL = {quote: re.compile(rf"""(?:[^\\\n{quote}]+|\\[\\'"nrt])*""") for quote in "\"'"}
_ESCAPE = re.compile(r"\\(?:x..|.)")


class BraceScanner(NamedTuple):
    """The state of an incremental scan for the brace that closes a JSON object."""

    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    def scan(self, text: str) -> tuple[Self, int | None]:
        """The state after `text`, and where in it the object ends."""
        depth, quoted, escaped = self
        for at, character in enumerate(text):
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            elif character == '"':
                quoted = True
            elif character in "{}":
                depth += 1 if character == "{" else -1
                if not depth:
                    return type(self)(), at + 1
        return type(self)(depth, quoted, escaped), None


class ScalarSpan(NamedTuple):
    """Where a scalar is in the text that the model wrote."""

    lead: int
    """Where the text begins that depends on its type."""
    start: int
    end: int


class ArgumentReader:
    """Turns arguments in a `MemberSyntax` into JSON, however they are cut into pieces."""

    def __init__(self, syntax: MemberSyntax, outline: SchemaOutline) -> None:
        self._syntax = syntax
        self._outline = outline
        self.written = ""
        self.length = 0
        """How much of `written` is known not to lie beyond the arguments."""
        self.json = ""
        self.spans: dict[int, ScalarSpan] = {}
        """By the scalar's offset in `json`."""
        self.ends: dict[int, int] = {}
        """For the offset in `json` at which each value ends, the offset in `written`."""
        self._at = 0
        self._num_doubtful = 0
        self._steps = self._arguments()

    def feed(self, text: str) -> tuple[str, int | None]:
        """The new JSON, and where in `written` the arguments end."""
        known = len(self.json)
        self.written += text
        is_done = next(self._steps, True)
        self.length = self._at if is_done else len(self.written) - self._num_doubtful
        return self.json[known:], self._at if is_done else None

    def _arguments(self) -> _Steps[None]:
        syntax = self._syntax
        more = (yield from self._take([syntax.opening, syntax.empty])) == syntax.opening
        self.json += "{"
        while more:
            key, assign = yield from self._until(syntax.assigns)
            self.json += f"{json.dumps(key, ensure_ascii=False)}: "
            yield from self._argument(key, assign)
            more = (yield from self._take([syntax.separator, syntax.closing])) == syntax.separator
            self.json += ", " if more else ""
        self._close("}")

    def _argument(self, key: str, assign: str) -> _Steps[None]:
        """A value of the root, and its terminator."""
        syntax, lead = self._syntax, self._at - len(assign)
        kinds = [kind for kind in TYPES if syntax.assign(kind) == assign]
        style = (yield from self._style(syntax.scalars)) if "string" in kinds else None
        if style is not None and not style.opening and len(kinds) > 1:
            shapes = self._shapes_of(key)
            others = tuple(one for one in shapes if not is_only_strings(one))
            if not any(map(has_strings, shapes)):
                style = None
            elif others and (yield from self._other_than_string(others, lead)):
                return
        if style is not None:
            yield from self._string(style, lead, key)
            return
        yield from self._value(lead)
        yield from self._take([syntax.terminator])
        self.ends[len(self.json)] = self._at

    def _shapes_of(self, key: str) -> list[Shape]:
        roots = self._outline[0]
        if len(roots) > 1:  # earlier members may have ruled some out
            cursor = JsonCursor(self._outline)
            cursor.feed(self.json)
            roots = cursor.frame.shapes if cursor.frame else roots
        rules = [root.rule(key) for root in roots if isinstance(root, ObjectShape)]
        return [shape for rule in rules if rule is not None for shape in self._outline[rule]]

    def _other_than_string(self, shapes: tuple[Shape, ...], lead: int) -> _Steps[bool]:
        """Take a bare value that could be a string too, if it is a value of one of `shapes`."""
        # A model that writes null or true where its template has None or True hardly means a string.
        words = dict(zip((*self._syntax.scalars.words, *JSON_WORDS), JSON_WORDS * 2, strict=True))
        start = read = self._at
        until_end, text = StopFilter([self._syntax.terminator]), ""
        while True:
            text += until_end.feed(self.written[read:])
            read = len(self.written)
            is_word = any(word.startswith(text) for word in words)
            if not (is_word or text.startswith(("[", "{")) or _NUMBER_START.fullmatch(text)):
                return False
            if until_end.stopped:
                break
            yield
        value = words.get(text) or as_json(text, self._syntax.nested)
        if value is None or not fits(read_json(value), shapes, self._outline):
            return False
        if not value.startswith(("[", "{")):
            self.spans[len(self.json)] = ScalarSpan(lead, start, start + len(text))
        self._at = read - len(until_end.rest)
        self._close(value)
        return True

    def _value(self, lead: int) -> _Steps[None]:
        """Any value that shows its own type. There is no recursion, since the model chooses the depth."""
        nested, closers = self._syntax.nested, list[str]()
        while True:
            if bracket := (yield from self._take(["[", "{", ""])):
                self.json += bracket
                closers.append("]" if bracket == "[" else "}")
                more = (yield from self._peek([closers[-1], ""])) == ""
            else:
                yield from self._scalar(lead if not closers else self._at, is_nested=bool(closers))
                more = False
            while closers and not more:
                more = (yield from self._take([nested.comma, closers[-1]])) == nested.comma
                if more:
                    self.json += ", "
                else:
                    self._close(closers.pop())
            if not closers:
                return
            if closers[-1] == "}":
                yield from self._key()

    def _key(self) -> _Steps[None]:
        nested = self._syntax.nested
        if nested.has_bare_keys:
            key, _ = yield from self._until([nested.colon])
            self.json += json.dumps(key, ensure_ascii=False)
        else:
            yield from self._scalar(self._at, is_nested=True)
            yield from self._take([nested.colon])
        self.json += ": "

    def _scalar(self, lead: int, *, is_nested: bool) -> _Steps[None]:
        notation = self._syntax.nested if is_nested else self._syntax.scalars
        if is_nested and (style := (yield from self._style(notation))):
            yield from self._string(style, lead, None)
            return
        while (end := _match_end(_WORD, self.written, self._at)) == len(self.written):
            yield
        word, self.spans[len(self.json)] = self.written[self._at : end], ScalarSpan(lead, self._at, end)
        self._at = end
        self._close(JSON_WORDS[notation.words.index(word)] if word in notation.words else word)

    def _style(self, notation: ValueNotation) -> _Steps[StringStyle | None]:
        """Take the opening of a string."""
        styles = {style.opening: style for style in notation.strings}
        return styles.get((yield from self._take([*styles, ""])))

    def _string(self, style: StringStyle, lead: int, key: str | None) -> _Steps[None]:
        """A nested string has no `key`."""
        place, start, is_nested = len(self.json), self._at, key is None
        self.json += '"'
        if style.escaping is Escaping.RAW:
            end, stops = self._syntax.string_ends(style, is_nested=is_nested)
            if key is not None and self._syntax.followers:
                yield from self._raw_quoted_text(end, key)
            else:
                yield from self._raw_text(stops)
        else:
            end = style.closing if is_nested else style.closing + self._syntax.terminator
            yield from self._escaped_text(style)
        self.spans[place] = ScalarSpan(lead, start, self._at)
        yield from self._take([end])
        self._close('"')

    def _raw_text(self, stops: list[str]) -> _Steps[None]:
        until_end, read = StopFilter(stops), self._at
        while True:
            text = until_end.feed(self.written[read:])
            read, self._at = len(self.written), self._at + len(text)
            self.json += Escaping.JSON.escape(text)
            if until_end.stopped:
                return
            yield

    def _raw_quoted_text(self, quote: str, key: str) -> _Steps[None]:
        """Only what really follows a string ends it. Free text that is a whole Python literal is read as one.

        The template escapes nothing, but a model that writes Python does.
        """
        roots = [one for one in self._outline[0] if isinstance(one, ObjectShape)]
        keys = [name for root in roots for name in root.members if name != key]
        leads = self._syntax.after_quote(None if any(root.extras for root in roots) else keys)
        until_end = StopFilter([quote + lead + one for lead, real in leads.items() for one in real])
        strings = filter(has_strings, self._shapes_of(key))
        is_literal = all(isinstance(one, ir.StringVariant) and one.is_free_text for one in strings)
        read, held, closing = self._at, "", quote + self._syntax.closing
        while True:
            text = until_end.feed(self.written[read:])
            read, self._at, held = len(self.written), self._at + len(text), held + text
            self._num_doubtful = (
                len(until_end.held) - len(closing) if until_end.held.startswith(closing) else 0
            )
            beyond = held[_match_end(_LITERAL[quote], held, 0) :]
            is_literal &= not beyond or (beyond == "\\" and not until_end.stopped)
            if is_literal and until_end.stopped:
                held = _unescaped(held)
            if until_end.stopped or not (is_literal and "\\" in held):
                self.json, held = self.json + Escaping.JSON.escape(held), ""
            if until_end.stopped:
                return
            yield

    def _escaped_text(self, style: StringStyle) -> _Steps[None]:
        while True:
            end = _match_end(_ESCAPED[style.closing], self.written, self._at)
            text, self._at = self.written[self._at : end], end
            if style.escaping is not Escaping.JSON:
                text = Escaping.JSON.escape(_unescaped(text))
            self.json += text
            if self.written.startswith(style.closing, end):
                return
            yield

    def _close(self, text: str) -> None:
        self.json += text
        self.ends[len(self.json)] = self._at

    def _peek(self, options: Iterable[str]) -> _Steps[str]:
        """The longest of `options` that comes next."""
        for option in sorted(options, key=len, reverse=True):
            while (text := self.written[self._at : self._at + len(option)]) != option and option.startswith(
                text
            ):
                yield
            if text == option:
                return option
        while True:  # the grammar admits no such text
            yield

    def _take(self, options: Iterable[str]) -> _Steps[str]:
        option = yield from self._peek(options)
        self._at += len(option)
        return option

    def _until(self, ends: Iterable[str]) -> _Steps[tuple[str, str]]:
        """Take a key, and the one of `ends` that follows it."""
        while not (found := [(at, end) for end in ends if (at := self.written.find(end, self._at + 1)) >= 0]):
            yield
        at, end = min(found)
        key, self._at = self.written[self._at : at], at + len(end)
        return key, end


def _match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    assert found is not None
    return found.end()


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda one: one[0].encode().decode("unicode_escape"), text)
