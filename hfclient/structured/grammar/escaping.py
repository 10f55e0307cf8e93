"""The ways to write a string, as text and as Lark terminals: JSON's, Python's, and as it is."""

import enum
import json
import sys
from collections.abc import Iterable

from hfclient.structured.grammar import ir, terminals
from hfclient.structured.regex import syntax
from hfclient.structured.regex.foreign import to_python
from hfclient.structured.regex.syntax import SURROGATES, UNBOUNDED, Ranges, UnsupportedPattern, difference
from hfclient.structured.regex.translation import RegexTranslator, Translation

_ANY = [(0, sys.maxunicode)]
_MAX_COUNTED = 10**7


class Escaping(enum.Enum):
    """Each character has one spelling. All but `RAW` include their quotation marks."""

    JSON = enum.auto()
    SINGLE = enum.auto()
    DOUBLE = enum.auto()
    RAW = enum.auto()

    @property
    def quote(self) -> str:
        return {"SINGLE": "'", "RAW": ""}.get(self.name, '"')

    def escape(self, text: str) -> str:
        """Without quotation marks."""
        if self is Escaping.JSON:
            # Half of a surrogate pair can only be written as an escape.
            return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()
        return text.translate(_ESCAPES[self])

    def constants(self, texts: Iterable[str]) -> str:
        if self is Escaping.JSON:
            return terminals.constants(texts)
        return " | ".join(literal(self.quote + self.escape(text) + self.quote) for text in texts)

    def string(self, variant: ir.StringVariant) -> Translation:
        if self is Escaping.JSON:
            return terminals.string(variant)
        writer, parts = _StringTranslator(self, wide=False), []
        if variant.min_size or variant.max_size < _MAX_COUNTED or not variant.patterns:
            limit = int(variant.max_size) if variant.max_size < _MAX_COUNTED else UNBOUNDED
            parts.append(self.quoted(writer.repeated(writer.characters(_ANY), variant.min_size, limit)))
        wanted = [self._pattern(one, wide=False) for one in variant.patterns]
        unwanted = [self._pattern(one, wide=True) for one in variant.excluded_patterns]
        parts += [one.expression for one in wanted]
        parts += [f"~({one.expression})" for one in unwanted if one.exact]
        if variant.excluded:
            parts.append(f"~({self.constants(variant.excluded)})")
        return Translation(" & ".join(parts), all(one.exact for one in wanted + unwanted))

    def quoted(self, expression: str) -> str:
        """The terminal for a regular expression between quotation marks."""
        return f"/{self.quote}({expression}){self.quote}/"

    def _pattern(self, pattern: str, *, wide: bool) -> Translation:
        try:
            expression, exact = _StringTranslator(self, wide=wide).whole(*syntax.parse(to_python(pattern)))
        except UnsupportedPattern:
            return Translation(self.string(ir.StringVariant()).expression, False)
        return Translation(self.quoted(expression), exact)


def _python_escapes(quote: str) -> dict[int, str]:
    return {code: repr(chr(code))[1:-1] for code in (*range(0x20), ord("\\"))} | {ord(quote): "\\" + quote}


_ESCAPES = {Escaping.SINGLE: _python_escapes("'"), Escaping.DOUBLE: _python_escapes('"'), Escaping.RAW: {}}


class _StringTranslator(RegexTranslator):
    """Writes a schema's pattern over escaped text. With `wide`, it admits what any engine does."""

    def __init__(self, escaping: Escaping, *, wide: bool) -> None:
        self._escapes = _ESCAPES[escaping]
        self._wide = wide
        super().__init__(search=True)
        if wide:  # Python's `$` also matches before a final newline
            self.end_anchor = f"({self.characters([(10, 10)])})?"

    def category(self, name: str, excluded: bool) -> Ranges:
        return syntax.portable_category(name, self._wide != excluded)

    def characters(self, ranges: Ranges) -> str:
        escaped = sorted(code for code in self._escapes if any(low <= code <= high for low, high in ranges))
        plain = difference(ranges, [(code, code) for code in escaped] + SURROGATES)
        options = [pattern_of(self._escapes[code]) for code in escaped]
        if plain or not options:
            options.append(super().characters(plain))
        return f"({'|'.join(options)})"


def literal(text: str) -> str:
    """Lark for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def pattern_of(text: str) -> str:
    """A regular expression for exactly this text, which may stand between slashes."""
    return "".join(one if one.isalnum() or not one.isascii() else f"\\x{ord(one):02X}" for one in text)
