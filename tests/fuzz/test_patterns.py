"""The parser of patterns and its translators, against `re`."""

import contextlib
import itertools
import re
import warnings

from hypothesis import given
from hypothesis import strategies as st

from hfclient import Regex, UsageError
from hfclient.structured.formats import resolve_format
from hfclient.structured.regex.examples import examples
from hfclient.structured.regex.foreign import pattern_size, to_python
from hfclient.structured.regex.portable import gbnf_string, portable_regex, string_pattern
from hfclient.structured.regex.syntax import UnsupportedPattern
from hfclient.structured.regex.translation import json_string_terminal, translate
from tests.fuzz.constraints import encode_for_servers

PIECES = [
    *"ab()[]{}|*+?.^$-,\\:&~#é \n\0\ud800\U0010ffff",
    *(
        "(?:",
        "(?i)",
        "(?x)",
        "(?a)",
        "(?L)",
        "(?u)",
        "(?s:",
        "(?-i:",
        "(?=",
        "(?!",
        "(?<=",
        "(?<!",
        "(?>",
        "(?#",
    ),
    *(
        "(?<n>",
        "(?P<n>",
        "(?P=n)",
        r"\k<n>",
        "(?(1)",
        "(?(n)",
        r"\1",
        r"\2",
        "(a)",
        "()",
        "(a|)",
        "[^",
        "[^]",
    ),
    *(
        r"\d",
        r"\D",
        r"\s",
        r"\W",
        r"\b",
        r"\A",
        r"\Z",
        r"\z",
        r"\cA",
        r"\x4",
        r"\u{e9}",
        r"\x{110000}",
        r"\N{",
    ),
    *(
        r"\p{Greek}",
        r"\P{Cc}",
        r"\p{Nope}",
        r"\p{a=b}",
        r"\pZ",
        r"\p",
        "[:alpha:]",
        "[:^digit:]",
        "&&",
        "--",
        "~~",
    ),
    *("{0}", "{2}", "{,3}", "{2,}", "{3,2}", "{999}", "{0,99999}", "{4294967294}", "{99999999999}", "[a-c]"),
]
SOUP = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
COUNTS = st.sampled_from(["?", "*", "+", "??", "*+", "{2}", "{0}", "{,2}", "{2,}", "{1,3}", "{2,6}"])
GROUPS = st.sampled_from(["(", "(?:", "(?i:", "(?s:", "(?=", "(?!", "(?>"])


def patterns(atoms, counts):
    return st.recursive(
        st.sampled_from(atoms),
        lambda inner: st.one_of(
            st.lists(inner, min_size=2, max_size=3).map("".join),
            st.lists(inner, min_size=2, max_size=3).map("|".join),
            st.builds("{}{})".format, GROUPS, inner),
            st.builds("({}){}".format, inner, counts),
        ),
        max_leaves=6,
    )


ATOMS = ["a", "b", "", ".", "[ab]", "[^a]", r"\n", '"', r"\\", "^", "$", r"\b", r"\1", "[[:upper:]]", r"\s"]
TEXTS = ["".join(text) for size in range(4) for text in itertools.product('abA\n"', repeat=size)]
COSTLY = st.builds(
    lambda before, inner, after, depth: before * depth + inner + after * depth,
    st.sampled_from(["(", "(a|", "(?:a?", "(?=", "[", "[a&&[", "(?:\\w"]),
    patterns([*ATOMS, r"\w"], COUNTS | st.sampled_from(["{1000}", "{0,1000}", "{1000,}"])),
    st.sampled_from([")", ")*", ")+", "){2}", "){0,2}", "){2,}", r")\1", "]", "]]"]),
    st.sampled_from([0, 1, 2, 3, 12, 70, 199, 2000]),
)


def compiled(pattern):
    with warnings.catch_warnings(action="ignore"):
        return re.compile(pattern)


def re_accepts(pattern):
    try:
        compiled(pattern)
    except (re.error, OverflowError, ValueError):
        return False
    return True


@given(SOUP | COSTLY)
def test_any_text_is_refused_or_translated(pattern):
    try:
        form = resolve_format(Regex(pattern))
    except UsageError as error:
        assert error.code == "limit_exceeded" or not re_accepts(pattern)  # noqa: PT017
        return
    assert re_accepts(to_python(pattern))
    encode_for_servers(form.constraint)
    next(examples(pattern), None)
    for write in (
        lambda: translate(pattern),
        lambda: json_string_terminal(pattern, wide=True),
        lambda: string_pattern(pattern, 2, 9),
        lambda: gbnf_string(pattern, 0, 5, 1000, brief=True),
    ):
        with contextlib.suppress(UnsupportedPattern, UsageError):
            write()


@given(patterns(ATOMS, COUNTS))
def test_a_translation_admits_what_re_does(pattern):
    if not re_accepts(to_python(pattern)):
        return
    original, size = compiled(to_python(pattern)), pattern_size(pattern)
    for write in (translate, portable_regex):
        expression, exact = write(pattern)
        translated = compiled(expression)
        for text in TEXTS:
            if original.fullmatch(text):
                assert len(text) >= size.shortest
                # A back-reference under (?i) may differ in case from its group, which is not generated.
                assert translated.fullmatch(text) or r"\1" in pattern, (expression, text)
            elif exact:
                assert not translated.fullmatch(text), (expression, text)
