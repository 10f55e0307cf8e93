"""Patterns in schemas are written for JavaScript, or by Pydantic's users for Rust. Read them with `re`."""

import functools
import itertools
import re
import sys
import unicodedata
import warnings

from hfclient.structured.regex.translation import Ranges, invert

_TOKEN = re.compile(
    r"\\(?P<sign>[pP])(?:\{(?P<property>[\w=]+)\}|(?P<letter>[A-Z]))|\\[ux]\{(?P<code>[0-9A-Fa-f]{1,6})\}"
    r"|\\c(?P<control>[A-Za-z])|\\k<(?P<group>\w+)>|\\.|\(\?<(?![=!])|\[\^\]|\[\^?\]?|.",
    re.DOTALL,
)
_ALIASES = {"Letter": "L", "Alpha": "L", "Alphabetic": "L", "Number": "N", "Digit": "Nd", "digit": "Nd"}
_ASCII: dict[str, Ranges] = {
    "DIGIT": [(0x30, 0x39)],
    "SPACE": [(0x9, 0xD), (0x20, 0x20)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
}


@functools.lru_cache(maxsize=1024)
def for_python(pattern: str) -> str:
    """`pattern` itself if `re` takes it, and else with `\\p{L}`, `(?<name>` and their kin spelled out."""
    if _compiles(pattern):
        return pattern
    parts, in_class = list[str](), False
    for token in _TOKEN.finditer(pattern):
        text = token[0]
        if token["sign"] and (ranges := _property(token["property"] or token["letter"])):
            members = "".join(
                f"\\U{low:08X}-\\U{high:08X}"
                for low, high in (invert(ranges) if token["sign"] == "P" else ranges)
            )
            text = members if in_class else f"[{members}]"
        elif token["code"] or token["control"]:
            text = f"\\U{int(token['code'], 16) if token['code'] else ord(token['control']) % 32:08X}"
        elif token["group"]:
            text = f"(?P={token['group']})"
        elif in_class:
            in_class = not text.endswith("]") or text == r"\]"
            after_category = parts[-1] in (r"\w", r"\d", r"\s")
            text = r"\-" if text == "-" and after_category else text
        else:
            in_class = text.startswith("[") and text != "[^]"
            text = {"(?<": "(?P<", "[^]": r"[\s\S]", r"\z": r"\Z"}.get(text, text)
        parts.append(text)
    return "".join(parts)


def is_readable(pattern: str) -> bool:
    return _compiles(for_python(pattern))


def _compiles(pattern: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # of what "[[" may come to mean
            re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True


@functools.cache
def category(name: str, *, wide: bool) -> Ranges:
    """`\\d`, `\\s` or `\\w`: what Python and Rust both mean by it or, if `wide`, what anyone may."""
    match name, wide:
        case "WORD", False:
            return _ASCII[name] + _property("L")
        case "WORD", True:  # with circled letters, joiners, and what a newer Unicode may assign
            return [
                (0x200C, 0x200D),
                (0x24B6, 0x24E9),
                (0x1F130, 0x1F189),
                *_property("L", "M", "N", "Pc", "Cn"),
            ]
        case "SPACE", True:
            return [(0x9, 0xD), (0x1C, 0x1F), (0x85, 0x85), (0xFEFF, 0xFEFF), *_property("Z")]
        case "DIGIT", True:
            return _property("Nd", "Cn")
    return _ASCII[name]


def _property(*names: str) -> Ranges:
    wanted = tuple(_ALIASES.get(name, name) for name in names)
    return invert(invert([(low, high) for kind, low, high in _runs() if kind.startswith(wanted)]))


@functools.cache
def _runs() -> list[tuple[str, int, int]]:
    runs, at = [], 0
    for kind, run in itertools.groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        length = len(list(run))
        runs.append((kind, at, at + length - 1))
        at += length
    return runs
