"""Split a docstring into its prose and the descriptions of its parameters.

It reads the styles of Google, NumPy and Sphinx. Docstring libraries reformat or drop the sections that they
do not know, and the model should see all of the prose as it was written.
"""

import inspect
import re
from typing import NamedTuple

_TITLE = r"(?:(?:keyword|other) )?(?:args|arguments|params|parameters)|kwargs|attributes"
_GOOGLE_TITLE = re.compile(rf"(?:{_TITLE}):", re.IGNORECASE)
_NUMPY_TITLE = re.compile(_TITLE, re.IGNORECASE)
_UNDERLINE = re.compile(r"\s*(-{3,}|={3,})\s*")
_NAME = r"`*\\?\*?\\?\*?\w+`*"
_NAMES = rf"(?P<names>{_NAME}(?:, *{_NAME})*)"
_GOOGLE_ENTRY = re.compile(rf"(?:[-*] +)?{_NAMES} *(?:\(.*?\) *)?(?::| -{{1,2}} )(?P<text>.*)")
_NUMPY_ENTRY = re.compile(rf"{_NAMES} *(?::.*)?(?P<text>)")
_SPHINX_ENTRY = re.compile(
    rf"[:@](?:param|parameter|arg|argument|key|keyword|ivar) +(?:[^:]+ )?{_NAMES} *:(?P<text>.*)"
)
_SPHINX_TYPE = re.compile(rf"[:@](?:type|kwtype|vartype) +{_NAME} *:.*")


class Docstring(NamedTuple):
    """A docstring without its parameters, and their descriptions by name."""

    prose: str
    parameters: dict[str, str]


def parse_docstring(text: str | None) -> Docstring:
    lines = inspect.cleandoc(text or "").splitlines()
    prose: list[str] = []
    parameters: dict[str, str] = {}
    at = 0
    while at < len(lines):
        line, end = lines[at].strip(), at
        if _GOOGLE_TITLE.fullmatch(line):
            end = _read_section(lines, at, at + 1, _GOOGLE_ENTRY, parameters)
        elif _NUMPY_TITLE.fullmatch(line) and _is_underlined(lines, at):
            end = _read_section(lines, at, at + 2, _NUMPY_ENTRY, parameters)
        elif entry := _SPHINX_ENTRY.fullmatch(line):
            end = _read_entry(lines, at, entry, parameters)
        elif _SPHINX_TYPE.fullmatch(line):
            end = _end_of_block(lines, at)
        if end == at:
            prose.append(lines[at])
        at = max(end, at + 1)
    return Docstring(re.sub(r"\n{3,}", "\n\n", "\n".join(prose)).strip(), parameters)


def _read_section(
    lines: list[str], title: int, start: int, form: re.Pattern[str], found: dict[str, str]
) -> int:
    """Read entries for as long as they last. Returns the line after them, or `title` if there are none."""
    end, indent = title, None
    while (at := _next_text(lines, max(start, end))) < len(lines):
        indent = _indent(lines[at]) if indent is None else indent
        entry = form.fullmatch(lines[at].strip())
        if entry is None or _indent(lines[at]) != indent or _is_underlined(lines, at):
            break
        # Level with the title, the next section's title looks like an entry.
        is_level = indent <= _indent(lines[title])
        if is_level and form is _GOOGLE_ENTRY and re.match(r"(Return|Yield|Raise|Example|Note)s?:", entry[0]):
            break
        end = _read_entry(lines, at, entry, found)
    return end


def _read_entry(lines: list[str], at: int, entry: re.Match[str], found: dict[str, str]) -> int:
    end = _end_of_block(lines, at)
    if text := " ".join(" ".join([entry["text"], *lines[at + 1 : end]]).split()):
        found.update(dict.fromkeys(re.findall(r"\w+", entry["names"]), text))
    return end


def _end_of_block(lines: list[str], first: int) -> int:
    """The line after `first` and all that is indented under it."""
    end = first + 1
    while (at := _next_text(lines, end)) < len(lines) and _indent(lines[at]) > _indent(lines[first]):
        end = at + 1
    return end


def _next_text(lines: list[str], start: int) -> int:
    return next((at for at in range(start, len(lines)) if lines[at].strip()), len(lines))


def _is_underlined(lines: list[str], at: int) -> bool:
    return at + 1 < len(lines) and _UNDERLINE.fullmatch(lines[at + 1]) is not None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
