"""JSON strings, as terminals of a Lark grammar.

Each character has one spelling, so terminals can be intersected (`&`) and negated (`~`) as they stand.
"""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from hfclient.structured.grammar.compiler.ir import Text
from hfclient.structured.regex import translation as patterns
from hfclient.structured.regex.ecma import category, for_python
from hfclient.structured.regex.translation import Ranges, Writer

_ESCAPED: Ranges = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_CHARACTER = r'([^"\\\x00-\x1F]|\\(["\\bfnrt]|u00(0[0-7bef]|1[0-9a-f])))'
_LONGEST = 10**7  # no context holds more, so a greater limit needs no counting


class Terminal(NamedTuple):
    expression: str
    exact: bool


def literals(texts: Iterable[str]) -> str:
    return " | ".join(
        json.dumps(_quoted(text), ensure_ascii=False).replace("\x7f", r"\u007f") for text in texts
    )


def _quoted(text: str) -> str:
    # Half of a surrogate pair can only be written as an escape.
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def terminal(text: Text) -> Terminal:
    """It may admit nothing at all: see `is_void`."""
    parts, exact = list[str](), True
    if text.least or text.most < _LONGEST or not text.patterns:
        most = int(text.most) if text.most < _LONGEST else ""
        parts.append(f'/"{_CHARACTER}{{{min(text.least, _LONGEST)},{most}}}"/')
    for pattern in text.patterns:
        found = _pattern(pattern, wide=False)
        parts.append(found.expression)
        exact &= found.exact
    for pattern in text.banned_patterns:
        found = _pattern(pattern, wide=True)
        parts += [f"~({found.expression})"] if found.exact else []
        exact &= found.exact
    parts += [f"~({literals(text.banned)})"] if text.banned else []
    return Terminal(" & ".join(parts), exact)


def is_void(text: Text) -> bool:
    """Whether no string fits. Only llguidance can tell, so without it the answer is no."""
    if not (text.patterns or text.banned_patterns or (text.banned and text.most == 0)):
        return False
    return trial(terminal(text).expression) is False


@functools.lru_cache(maxsize=4096)
def trial(expression: str) -> bool | None:
    """Whether a terminal admits anything; `None` if llguidance finds it too costly."""
    try:
        import llguidance
    except ImportError:
        return True
    # After a first letter, so that an empty terminal shows as an empty mask and not as an error.
    grammar = f'start: "a" | T\nT: {expression}'
    matcher = llguidance.LLMatcher(_bytes(llguidance), grammar, log_level=0)
    mask = matcher.compute_logit_bias()
    return None if matcher.is_error() else any(mask[byte] for byte in b'"-0123456789')


@functools.cache
def _bytes(llguidance: Any) -> Any:
    return llguidance.LLTokenizer("byte")


@functools.lru_cache(maxsize=1024)
def _pattern(pattern: str, *, wide: bool) -> Terminal:
    """Readers differ on `\\w`, `\\s` and `$`. This admits what all do or, if `wide`, what any does."""
    try:
        items, flags = patterns.parse(for_python(pattern))
        parts, exact = [], True
        # Look-aheads at the very start, as in `^(?=.*[0-9])(?!admin)`, are further patterns for the whole.
        while len(items) > 1 and patterns.is_beginning(items[0]) and str(items[1][0]).startswith("ASSERT"):
            kind, (direction, body) = items[1]
            if direction < 0:
                break
            negated = str(kind) == "ASSERT_NOT"
            ahead = list(body)[1:] if len(body) and patterns.is_beginning(body[0]) else list(body)
            found = _write([items[0], *ahead], flags, wide=wide != negated)
            parts += [f"{'~' * negated}{found.expression}"] if found.exact or not negated else []
            exact &= found.exact
            del items[1]
        found = _write(items, flags, wide=wide)
        return Terminal(" & ".join([found.expression, *parts]), exact and found.exact)
    except (patterns.UnsupportedPattern, RecursionError):
        return Terminal(terminal(Text()).expression, False)


def _write(items: list[Any], flags: int, *, wide: bool) -> Terminal:
    writer = _JsonWriter(wide)
    return Terminal(f'/"{writer.sequence(items, flags, True, True)}"/', writer.exact)


class _JsonWriter(Writer):
    def __init__(self, wide: bool) -> None:
        self._wide = wide
        super().__init__(search=True)
        self.at_end = r"(\\n)?" if wide else ""  # Python's `$` also stands before a last line break

    def category(self, name: str, flags: int, *, excluded: bool) -> Ranges:
        if flags & re.ASCII:
            return super().category(name, flags, excluded=excluded)
        return category(name, wide=self._wide != excluded)

    def characters(self, ranges: Ranges) -> str:
        outside = patterns.invert(ranges)
        if not outside:
            return _CHARACTER
        plain = patterns.invert(outside + _ESCAPED + patterns.SURROGATES)
        escaped = patterns.invert(outside + patterns.invert(_ESCAPED))
        spellings = [json.dumps(chr(code))[1:-1] for low, high in escaped for code in range(low, high + 1)]
        options = [super().characters(plain)] if plain else []
        options += [spelling.replace("\\", "\\\\") for spelling in spellings]
        if not options:
            raise patterns.UnsupportedPattern("it needs a character that cannot be generated")
        return f"({'|'.join(options)})" if spellings else options[0]
