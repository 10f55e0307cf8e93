"""Learn how a template writes arguments that are not plain JSON.

The fixed texts are read off simple calls. Escapes and nested values are found by trying each way that we
know, and a syntax is taken only if it then writes a hard sample as the template does.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from hfclient.structured.grammar.escaping import Escaping
from hfclient.structured.grammar.notation import (
    JSON_STRINGS,
    JSON_WORDS,
    PYTHON_STRINGS,
    PYTHON_WORDS,
    KeyOrder,
    MemberSyntax,
    StringStyle,
    ValueNotation,
)
from local_backend.chat.learning.probe import KEY, TemplateProbe

NUMBER = 7351
_TEXT = "probe_value"
_SCALARS = {"probe_s": "a\"b'c\\d\ne<f", "probe_t": "it's", "probe_u": True, "probe_v": False, "probe_a": 1.5}
SAMPLE = {
    **_SCALARS,
    "probe_n": ["x\n'", False, {"probe_z": [NUMBER, True], "probe_x": "w", "Probe_y": 0}, None],
}
_CDATA = StringStyle("<![CDATA[", "]]>", when="[<&\n]")


class MemberLearner:
    """Builds a `MemberSyntax` up, a part at a time."""

    def __init__(
        self, probe: TemplateProbe, render: Callable[[Mapping[str, Any]], str], opening: str, end: str
    ) -> None:
        """`render` gives a call's arguments. `opening` precedes a first key, and `end` follows a number."""
        self._probe = probe
        self._render = render
        self._opening = opening
        self._end = end

    def learn(self) -> MemberSyntax | None:
        number, string = self._around(NUMBER, str(NUMBER)), self._around(_TEXT, _TEXT)
        pair = re.search(f"{NUMBER}(.+?){KEY}s", self._render({KEY: NUMBER, f"{KEY}s": 0}), re.DOTALL)
        if number is None or string is None or pair is None:
            return None
        terminator = self._probe.shared_start(pair[1], self._end, in_words=False)
        if string[2]:
            style, string_assign = StringStyle(string[0].removeprefix(number[0]), string[2]), number[0]
        else:
            style, string_assign = StringStyle("", ""), string[0]
        true, false, null = (
            self._around(value, pattern) or (number[0], json.dumps(value), "")
            for value, pattern in ((True, "[Tt]rue"), (False, "[Ff]alse"), (None, "null|None"))
        )
        array, mapping = (
            self._around(value, pattern) or number for value, pattern in (([], r"\[\]"), ({}, r"\{\}"))
        )
        syntax = MemberSyntax(
            opening=self._opening,
            assigns=(string_assign, number[0], true[0], null[0], array[0], mapping[0]),
            terminator=terminator,
            separator=pair[1].removeprefix(terminator),
            closing=self._end.removeprefix(terminator),
            empty=self._render({}),
            scalars=ValueNotation((style,), (true[1], false[1], null[1])),
        )
        if not _is_readable(syntax):
            return None
        orders = [
            syntax._replace(scalars=syntax.scalars._replace(key_order=one)) for one in get_args(KeyOrder)
        ]
        ordered = self._fitting(iter(orders), {"probe_b": 1, "Probe_c": 2, "probe_a": 3})
        escaped = ordered and self._fitting(_with_strings(ordered), _SCALARS)
        # Indentation is the one thing that we leave to differ.
        return escaped and (
            self._fitting(_with_nested(escaped), SAMPLE)
            or self._fitting(_with_nested(escaped), SAMPLE, lambda text: "".join(text.split()))
        )

    def _around(self, value: object, written: str) -> tuple[str, str, str] | None:
        """What stands between the key and the value, the value, and what only this type has after it."""
        pattern = f"{re.escape(self._opening)}{KEY}(.+)({written})(.*){re.escape(self._end)}"
        found = re.fullmatch(pattern, self._render({KEY: value}), re.DOTALL)
        return None if found is None or "probe" in found[1] + found[3] else (found[1], found[2], found[3])

    def _fitting(
        self, candidates: Iterator[MemberSyntax], sample: Mapping[str, Any], plain: Callable[[str], str] = str
    ) -> MemberSyntax | None:
        expected, arguments = plain(self._render(sample)), json.dumps(sample)
        return next((one for one in candidates if plain(one.write(arguments)) == expected), None)


def _is_readable(syntax: MemberSyntax) -> bool:
    """Whether every part's end can be told from the text that follows it."""
    (style,) = syntax.scalars.strings
    afters = [syntax.terminator + syntax.separator, syntax.terminator + syntax.closing]
    return (
        all((syntax.opening, syntax.separator, syntax.closing, style.closing + syntax.terminator))
        and bool(style.opening) == bool(style.closing)
        and not syntax.opening.startswith(syntax.empty)
        and not any(re.match(r"[\w.+-]", text) for text in (*afters, *syntax.assigns, syntax.opening))
        and not any(a != b and a.startswith(b) for a, b in itertools.permutations(syntax.assigns, 2))
    )


def _with_strings(syntax: MemberSyntax) -> Iterator[MemberSyntax]:
    (raw,) = syntax.scalars.strings
    quoted = [(StringStyle.escaped(escaping),) for escaping in (Escaping.SINGLE, Escaping.DOUBLE)]
    for styles in ((raw,), JSON_STRINGS, PYTHON_STRINGS, *quoted, (_CDATA, raw)):
        yield syntax._replace(scalars=syntax.scalars._replace(strings=styles))


def _with_nested(syntax: MemberSyntax) -> Iterator[MemberSyntax]:
    strings = [JSON_STRINGS, PYTHON_STRINGS]
    if all(style.opening for style in syntax.scalars.strings):
        strings.append(syntax.scalars.strings)
    words = (JSON_WORDS, PYTHON_WORDS, syntax.scalars.words)
    for parts in itertools.product(
        strings, words, (", ", ","), (": ", ":"), (False, True), get_args(KeyOrder)
    ):
        yield syntax._replace(nested=ValueNotation(*parts))
