"""The GBNF parser and its writers."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from hfclient import Grammar, Unsupported, UsageError
from hfclient.structured.formats import resolve_format
from hfclient.structured.grammar.gbnf import normalise, parse
from hfclient.structured.grammar.gbnf.lark import to_lark
from hfclient.structured.grammar.gbnf.matching import matches
from tests.fuzz.constraints import encode_for_servers, lark_fault

PIECES = [
    *'"[]()|*+?.^-\\#<>!{}, \n\0é\ud800',
    *("root", "a", "a_b", "a-b", "true", "0", "\na ::= ", "\nroot ::= ", "\na_b ::= ", "\na-b ::= ", "::="),
    *(
        '"a"',
        '""',
        "[a-c]",
        "[^a]",
        "[c-a]",
        "[]",
        "[^]",
        r"\x41",
        r"\ud800",
        r"\UFFFFFFFF",
        r"\U0010FFFF",
        r"\n",
    ),
    *("<t>", "!<t>", "<[7]>", "<[1,3-2]>", "{0}", "{2,}", "{3,2}", "{2000}", "{0,999999999}", "{ 1 , 2 }"),
]
SOUP = st.lists(st.sampled_from(PIECES), max_size=10).map(lambda pieces: "root ::= " + "".join(pieces))
NAMES = ["root", "a", "a_b", "a-b"]
ATOMS = [*NAMES, '"a"', '"b"', '"ab"', '""', "[ab]", "[^a]", "[b-a]", ".", r'"\x61"']
COUNTS = ["?", "*", "+", "{0}", "{1}", "{2}", "{0,2}", "{2,}", "{1,3}", "{0,2500}"]
TEXTS = ["".join(text) for size in range(4) for text in itertools.product("ab", repeat=size)]


def grammars(atoms, counts):
    bodies = st.recursive(
        st.sampled_from(atoms),
        lambda inner: st.one_of(
            st.lists(inner, min_size=2, max_size=3).map(" ".join),
            st.lists(inner, min_size=2, max_size=3).map(" | ".join),
            st.builds("({}){}".format, inner, st.sampled_from(["", *counts])),
        ),
        max_leaves=6,
    )
    rules = st.tuples(*[bodies] * len(NAMES))
    return rules.map(
        lambda found: "\n".join(f"{name} ::= {body}" for name, body in zip(NAMES, found, strict=True))
    )


def chain(link, length):
    rules = [f"r{number} ::= " + link.replace("next", f"r{number + 1}") for number in range(length)]
    return "\n".join(["root ::= r0", *rules, f'r{length} ::= "a"?'])


LINKS = [
    "next",
    '"a" next',
    "next next",
    "next? next?",
    "next{0,2}",
    "next*",
    '"(" root ")" | next',
    "next{9}",
]
COSTLY = st.one_of(
    grammars([*ATOMS, "<t>", "!<[1-3]>"], [*COUNTS, "{1000}", "{1999,}", "{5,999999999}"]),
    st.builds(chain, st.sampled_from(LINKS), st.sampled_from([1, 5, 40, 400, 4000])),
    st.builds(
        lambda before, after, depth: f'root ::= {before * depth} "b" {after * depth}',
        st.sampled_from(["(", '("a" ', '("a" | ', "(root? "]),
        st.sampled_from([")", ")?", ")*", "){0,2}", "){0,3000}", " root?)"]),
        st.sampled_from([2, 20, 66, 99, 199, 2000]),
    ),
)


def is_accepted(source):
    try:
        resolve_format(Grammar(source))
    except UsageError:
        return False
    return True


@given(SOUP | COSTLY)
def test_any_text_is_refused_or_written_for_every_engine(source):
    if not is_accepted(source):
        return
    encode_for_servers(Grammar(source))
    try:
        lark = to_lark(parse(source), lambda token: {1, 2} if token.negated else {3})
    except Unsupported:
        return
    if len(source) < 500 and "<" not in source:  # a long one is not for this process
        assert lark_fault(lark) is None


@given(grammars(ATOMS, COUNTS))
def test_a_rewritten_grammar_has_the_same_language(source):
    # Large counts are rewritten as blocks, whose least counts may then be over a limit.
    if is_accepted(source) and is_accepted(normalise(source)):
        original, rewritten = parse(source), parse(normalise(source))
        assert [matches(rewritten, text) for text in TEXTS] == [matches(original, text) for text in TEXTS]
