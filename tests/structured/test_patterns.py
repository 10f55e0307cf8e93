import itertools
import random
import re

import pytest

from hfclient.structured.regex.translation import UnsupportedPattern, alternation, translate
from hfclient.structured.streaming.stops import StopFilter

ALPHABET = "aB1é \n-"
TEXTS = ["".join(letters) for size in range(4) for letters in itertools.product(ALPHABET, repeat=size)]


def random_pattern(rng, depth=0):
    atoms = ["a", "B", "1", "é", r"\-", ".", r"\d", r"\D", r"\s", r"\S", "[a-c1]", "[^a]", r"[^\d\s]"]
    parts = []
    for _ in range(rng.randrange(4)):
        atom = rng.choice(atoms)
        if depth < 2 and rng.random() < 0.3:
            options = "|".join(random_pattern(rng, depth + 1) for _ in range(rng.randrange(1, 3)))
            atom = f"({rng.choice(['', '?:', '?i:', '?s:'])}{options})"
        parts.append(atom + rng.choice(["", "", "", "?", "*", "+?", "{2}", "{0,2}"]))
    return "".join(parts)


@pytest.mark.parametrize("search", [False, True])
def test_a_translation_matches_what_the_pattern_matches(search):
    """The output is also a Python pattern, so `re` can judge both."""
    rng = random.Random(4)
    for _ in range(150):
        pattern = rng.choice(["{}", "^{}", r"{}\Z", r"^{}\Z", r"^a|{}\Z"]).format(random_pattern(rng))
        expression, exact = translate(pattern, search=search)
        theirs, ours = re.compile(pattern), re.compile(expression)
        judge = theirs.search if search else theirs.fullmatch
        differing = [text for text in TEXTS if bool(judge(text)) != bool(ours.fullmatch(text))]
        assert exact, pattern
        assert differing == [], pattern


@pytest.mark.parametrize(
    "pattern", [r"(?!aa)\w+", r"(a|B)\1", r"a\b.?", r"(?<!a)1+", r"(a)?(?(1)B|1)", r"a*+a?"]
)
def test_what_a_grammar_cannot_say_is_loosened_and_flagged(pattern):
    expression, exact = translate(pattern)
    matching = [text for text in TEXTS if re.fullmatch(pattern, text)]
    assert not exact
    assert matching
    assert all(re.fullmatch(expression, text) for text in matching)


def test_digits_are_ascii_and_non_digits_exclude_every_script():
    assert not re.fullmatch(translate(r"\d|\D|[^\d]").expression, "٣")


def test_raw_json_never_closes_the_string():
    assert not re.fullmatch(translate(".", raw_json=True).expression, '"')
    with pytest.raises(UnsupportedPattern):
        translate('say "a"', raw_json=True)


def test_alternation_is_literal():
    options = ["a.b", "(c)|d", "e\\f $^", "[g]{2}*+?"]
    assert all(re.fullmatch(alternation(options), option) for option in options)
    assert not re.fullmatch(alternation(options), "axb")


def test_a_stop_filter_cuts_alike_however_the_text_arrives():
    rng = random.Random(5)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=12))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2)]
        prefixes = (text[:end] for end in range(13))
        first = next((prefix for prefix in prefixes if prefix.endswith(tuple(stops))), None)
        expected = text if first is None else min((first.removesuffix(stop) for stop in stops), key=len)
        size, cutter = rng.randint(1, 12), StopFilter(stops)
        assert (
            "".join(cutter.feed(text[at : at + size]) for at in range(0, 12, size)) + cutter.flush()
            == expected
        )
