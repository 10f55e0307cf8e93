import itertools
import json
import random
import re

import pytest

from hfclient import Regex, UsageError, check_schema
from hfclient.structured.formats import ConstraintViolation, resolve_format
from hfclient.structured.regex import matching
from hfclient.structured.regex.translation import alternation, json_string_terminal, translate
from hfclient.testing.fake.samples import sample

BACKTRACKS = "This is quite an ordinary sentence that a model might write here " * 3 + ", with a comma."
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
def test_what_a_grammar_cannot_express_is_loosened_and_flagged(pattern):
    expression, exact = translate(pattern)
    matched = [text for text in TEXTS if re.fullmatch(pattern, text)]
    assert not exact
    assert matched
    assert all(re.fullmatch(expression, text) for text in matched)


def test_digits_are_ascii_and_non_digits_exclude_every_script():
    assert not re.fullmatch(translate(r"\d|\D|[^\d]").expression, "٣")


def test_a_regex_may_name_a_script():
    form = Regex(r"\p{Script=Greek}+")
    assert resolve_format(form).parse(sample(form))
    assert re.fullmatch(translate(form.pattern).expression, "αβ")
    with pytest.raises(ConstraintViolation):
        resolve_format(form).parse("ab")
    with pytest.raises(UsageError, match="not one that"):
        Regex(r"\p{Script=Nowhere}")


def test_alternation_is_literal():
    options = ["a.b", "(c)|d", "e\\f $^", "[g]{2}*+?"]
    assert all(re.fullmatch(alternation(options), option) for option in options)
    assert not re.fullmatch(alternation(options), "axb")


@pytest.mark.parametrize("pattern", [r"^(\w+ ?)+\.$", r"^(\w|\w\w| )+\.$"])
def test_a_match_that_backtracks_without_end_times_out(pattern, monkeypatch):
    forms = [(Regex(pattern), str), ({"pattern": pattern}, json.dumps)]
    for form, encode in forms:
        assert resolve_format(form).parse(encode("Fine words.")) == "Fine words."
    monkeypatch.setattr(matching, "TIMEOUT", 0.05)
    for form, encode in forms:
        with pytest.raises(ConstraintViolation) as caught:
            resolve_format(form).parse(encode(BACKTRACKS))
        (violation,) = caught.value.violations
        assert (violation["type"], "match" in violation["msg"]) == ("pattern", True)


def test_the_compiler_treats_a_timeout_as_a_mismatch(monkeypatch):
    monkeypatch.setattr(matching, "TIMEOUT", 0.05)
    with pytest.raises(UsageError, match="No value can satisfy"):
        check_schema({"enum": [BACKTRACKS], "pattern": r"^(\w|\w\w| )+\.$"})


def test_a_timeout_can_count_as_a_mismatch(monkeypatch):
    monkeypatch.setattr(matching, "TIMEOUT", 0.1)
    assert not matching.matches_in_time(r"(a+)+\1b|a*", "a" * 60, whole=True)


@pytest.mark.parametrize(("pattern", "text"), [("(a)+b{e}", "ab{e}"), ("(a{9999}){9999}|b", "b")])
def test_patterns_are_read_as_re_reads_them(pattern, text):
    assert matching.matches(pattern, text, whole=True)
    assert not matching.matches(pattern, "ab", whole=True)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("^[[:upper:]]{3}$", "ABC", ":]]]"),
        ("^[^[:digit:][:space:]]+$", "ab", "a 1"),
        ("^[[:^alpha:]x]$", "1", "a"),
        ("^[a-z&&[^aeiou]]+$", "xyz", "a]"),
        ("^[a-z--[aeiou]]+$", "xyz", "e"),
        ("^[[a-c][x-z]]$", "y", "ax]"),
        (r"^[\w&&\D]+$", "ab", "a1"),
        (r"^\p{Script=Greek}+$", "αβ", "ab"),
        (r"^\p{Han}\P{Han}$", "字a", "a字"),
        (r"^[\p{sc=Cyrillic}&&\p{Lu}]$", "Я", "я"),
        (r"^[\s\S]$", "\u3000", ""),
        (r"^[[\]]$", "[", "a"),
        ("^[0-9+--]$", ",", "a"),
        ("^[[][a-z]+[]]$", "[ab]", "a"),
    ],
)
def test_classes_mean_what_they_do_to_pydantic(pattern, good, bad):
    assert check_schema({"type": "string", "pattern": pattern}).unenforced == []
    terminal = json_string_terminal(pattern, wide=False).expression.strip("/")
    for text in good, bad:
        assert matching.matches(pattern, text) == (text == good)
        assert bool(re.fullmatch(terminal, json.dumps(text, ensure_ascii=False))) == (text == good)
