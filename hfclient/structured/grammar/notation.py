"""How a model writes a call's arguments where that is not plain JSON: as XML, as Python, or with tokens.

A special token stands in these texts as a lone surrogate, which no decoded text holds.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self

from hfclient.structured.grammar.escaping import Escaping

SYMBOL = re.compile("([\ud800-\udfff])")
KeyOrder = Literal["given", "sorted", "caseless"]
TYPES = ("string", "number", "boolean", "null", "array", "object")
JSON_WORDS, PYTHON_WORDS = ("true", "false", "null"), ("True", "False", "None")


class StringStyle(NamedTuple):
    """One way to delimit a string. With no opening, it is bare: only the schema says that it is a string."""

    opening: str
    closing: str
    escaping: Escaping = Escaping.RAW
    when: str = ""
    """A pattern for the strings that the template writes so. The last style takes all others."""

    @classmethod
    def escaped(cls, escaping: Escaping, when: str = "") -> Self:
        return cls(escaping.quote, escaping.quote, escaping, when)


JSON_STRINGS = (StringStyle.escaped(Escaping.JSON),)
PYTHON_STRINGS = (
    StringStyle.escaped(Escaping.DOUBLE, """^[^"']*'[^"]*$"""),
    StringStyle.escaped(Escaping.SINGLE),
)


class NumberText(str):
    """A number, as it was written."""

    __slots__ = ()


class ValueNotation(NamedTuple):
    """JSON's brackets, with other scalars and punctuation."""

    strings: tuple[StringStyle, ...] = JSON_STRINGS
    words: tuple[str, ...] = JSON_WORDS
    """For true, false and null."""
    comma: str = ", "
    colon: str = ": "
    has_bare_keys: bool = False
    key_order: KeyOrder = "given"

    def ordered(self, keys: Iterable[str]) -> list[str]:
        if self.key_order == "given":
            return list(keys)
        return sorted(keys, key=str.lower if self.key_order == "caseless" else str)

    def scalar(self, value: object) -> tuple[str, str, str]:
        """Its opening, its own text and its closing."""
        if isinstance(value, NumberText):
            return "", value, ""
        if not isinstance(value, str):
            return "", self.words[JSON_WORDS.index(json.dumps(value))], ""
        style = next(one for one in self.strings if re.search(one.when, value))
        return style.opening, style.escaping.escape(value), style.closing


class MemberSyntax(NamedTuple):
    """Arguments are `empty`, or else `opening`, members with `separator` between them, and `closing`.

    A member is a key, the text in `assigns` for the value's type, the value, and `terminator`.
    """

    opening: str
    assigns: tuple[str, ...]
    """In the order of `TYPES`."""
    terminator: str
    separator: str
    closing: str
    empty: str
    scalars: ValueNotation = ValueNotation()
    """For the arguments that are scalars, and for the order of all."""
    nested: ValueNotation = ValueNotation()
    """For those that are arrays and objects."""
    followers: tuple[str, ...] = ()
    """Where `has_raw_quotes`, each text that may follow the arguments in one request."""

    @property
    def has_raw_quotes(self) -> bool:
        """Whether the template puts strings between quotation marks, and escapes none inside them."""
        style, *others = self.scalars.strings
        is_quoted = style.escaping is Escaping.RAW and style.closing + self.terminator in ("'", '"')
        return is_quoted and not others and max(len(self.separator), len(self.closing)) <= 2

    def map_texts(self, change: Callable[[str], str]) -> Self:
        def changed(notation: ValueNotation) -> ValueNotation:
            styles = (
                s._replace(opening=change(s.opening), closing=change(s.closing)) for s in notation.strings
            )
            return notation._replace(strings=tuple(styles))

        return self._replace(
            opening=change(self.opening),
            assigns=tuple(map(change, self.assigns)),
            terminator=change(self.terminator),
            separator=change(self.separator),
            closing=change(self.closing),
            empty=change(self.empty),
            scalars=changed(self.scalars),
            nested=changed(self.nested),
            followers=tuple(map(change, self.followers)),
        )

    def assign(self, kind: str) -> str:
        return self.assigns[TYPES.index(kind)]

    def string_ends(self, style: StringStyle, *, is_nested: bool) -> tuple[str, list[str]]:
        """The text that follows a raw string, and the texts at the first of which it ends.

        A quotation mark alone is too common to end it, so there the next character counts too.
        """
        end = style.closing if is_nested else style.closing + self.terminator
        if end not in ("'", '"'):
            return end, [end]
        followers = ",:]}" if is_nested else self.separator[0] + self.closing[0]
        return end, [end + one for one in followers]

    def after_quote(self, keys: Iterable[str] | None) -> dict[str, list[str]]:
        """What shows that a raw quotation mark ended its string: the separator or the closing, and more.

        `keys` are those that may come next, or `None` if any may.
        """
        assigns = sorted({assign[0] for assign in self.assigns})
        members = [""] if keys is None else [key + assign for key in keys for assign in assigns]
        return {self.separator: members, self.closing: list(self.followers)}

    def key_stops(self, *, is_nested: bool) -> str:
        """The characters that a bare key cannot hold."""
        if is_nested:
            return self.nested.colon[0] + "}\n"
        return SYMBOL.sub("", "".join(one[0] for one in self.assigns)) + '"\\<>)}\n'

    def can_write(self, schema: object) -> bool:
        """Whether none of the schema's keys and constants would be mistaken for markup."""
        stops = self.key_stops(is_nested=False)
        if self.nested.has_bare_keys:
            stops += self.key_stops(is_nested=True)
        raw = [style for style in self.scalars.strings if style.escaping is Escaping.RAW]
        ends = [end for style in raw for end in self.string_ends(style, is_nested=False)[1]]
        for node in _objects_in(schema):
            keys = _listed(node.get("properties")) + _listed(node.get("required"))
            if any(not key or set(key) & set(stops) for key in keys):
                return False
            if any(
                end in text
                for text in _listed(node.get("enum")) + _listed([node.get("const")])
                for end in ends
            ):
                return False
        return True

    def write(self, arguments: str) -> str:
        """`arguments` is a JSON object."""
        given = read_json(arguments)
        members = [
            key + self.assign(type_of(given[key])) + self._value(given[key], self.scalars) + self.terminator
            for key in self.scalars.ordered(given)
        ]
        return self.opening + self.separator.join(members) + self.closing if members else self.empty

    def _value(self, value: object, scalars: ValueNotation) -> str:
        nested = self.nested
        if isinstance(value, list):
            return f"[{nested.comma.join(self._value(item, nested) for item in value)}]"
        if isinstance(value, dict):
            members = (
                (key if nested.has_bare_keys else self._value(key, nested))
                + nested.colon
                + self._value(value[key], nested)
                for key in nested.ordered(value)
            )
            return f"{{{nested.comma.join(members)}}}"
        return "".join(scalars.scalar(value))


def read_json(text: str) -> Any:
    return json.loads(text, parse_int=NumberText, parse_float=NumberText, parse_constant=NumberText)


def type_of(value: object) -> str:
    """Of what `read_json` gives."""
    names = {str: "string", NumberText: "number", bool: "boolean", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _objects_in(value: object) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict):
            yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _listed(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list | dict) else []
