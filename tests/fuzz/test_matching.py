"""Our backtracker against `re`, on texts short enough for `re`."""

import re

from hypothesis import assume, given
from hypothesis import strategies as st

from hfclient.structured.regex import syntax
from hfclient.structured.regex.backtracking import Backtracker
from hfclient.structured.regex.matching import matches

CHARACTERS = ["a", "b", "A", "é", " ", r"\n", ".", r"\w", r"\W", r"\s", r"\d", "[ab]", "[^a]"]
ANCHORS = ["^", "$", r"\A", r"\Z", r"\b", r"\B", "(?<=a)", "(?<!ab|b )", "(?!)"]
COUNTS = ["", "", "?", "*", "+", "??", "*?", "+?", "{2}", "{0,2}", "{2,}", "{1,3}?", "{0}"]
GROUPS = ["(", "(?:", "(?i:", "(?s:", "(?m:", "(?a:", "(?-i:", "(?=", "(?!"]


def patterns(depth):
    atoms = st.sampled_from(CHARACTERS)
    if depth:
        atoms |= st.builds("{}{})".format, st.sampled_from(GROUPS), patterns(depth - 1))
    parts = st.builds("{}{}".format, atoms, st.sampled_from(COUNTS))
    branches = st.lists(st.one_of(parts, parts, parts, st.sampled_from(ANCHORS)), max_size=3).map("".join)
    return st.lists(branches, min_size=1, max_size=2).map("|".join)


@given(
    st.sampled_from(["", "", "(?i)", "(?m)", "(?s)", "(?a)"]),
    patterns(2),
    st.lists(st.text("aaabbAé1 \n\u0301", max_size=6), min_size=4, max_size=12),
)
def test_a_pattern_matches_what_it_does_in_re(flags, body, texts):
    pattern = flags + body
    assume(len(pattern) < 70)  # longer ones can take `re` minutes, even on these texts
    compiled, ours = re.compile(pattern), Backtracker(*syntax.parse(pattern))
    for text in texts:
        is_whole = compiled.fullmatch(text) is not None
        assert ours.matches(text, whole=True) == matches(pattern, text, whole=True) == is_whole, text
        # Not `search`, whose short cut to the first character ignores a group's flags.
        is_found = any(compiled.match(text, at) for at in range(len(text) + 1))
        assert ours.matches(text, whole=False) == is_found, text
