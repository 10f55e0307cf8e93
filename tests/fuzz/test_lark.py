"""Any Lark text is followed or refused, and never crashes or holds up the process that has the engine."""

import contextlib
import json
import time
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from hfclient import BadRequest, UsageError
from local_backend.constraints import sources, worker
from tests.fuzz.conftest import IS_LONG
from tests.support.masks import placed, small_matchers, walk

STALL_SECONDS = 1.0
one_of = st.sampled_from
# A large count can take a worker to its caps, which is too slow for the quick run.
counts = one_of([0, 1, 2, 3, 7, *([20, 90, 400, 990, 3000, 9000, 10**5, 10**9, 2**64] if IS_LONG else [])])
copies = one_of([2, 3, *([12, 25, 90, 400, 990] if IS_LONG else [])])
repeats = one_of("?*+") | st.builds(
    str.format, one_of(["{{{0}}}", "{{{0},}}", "{{0,{0}}}", "{{{0},{1}}}", "{{,{0}}}"]), counts, counts
)


def expressions(leaves, separator, *forms):
    def extend(inner):
        return st.one_of(
            st.builds(str.format, one_of(["{0}|{1}", "{0}" + separator + "{1}", *forms]), inner, inner),
            st.builds("({}){}".format, inner, repeats),
            st.builds(
                lambda text, count: separator.join([text] * min(count, 1 + 5000 // len(text))), inner, copies
            ),
        )

    return st.recursive(leaves, extend, max_leaves=6)


characters = one_of([*"ab.é^$ ", "[ab]", "[^a]", r"\w", r"\pL", r"[^\s\S]", "[a&&b]", r"\b", r"\x{0}", "()"])
patterns = expressions(characters, "", "(?i:{0})", "(?x:{0} {1})", "(?s-u:{0})", ".*{0}")
texts = one_of(['"a"', '"b"', '"ab"i', '""', '" "', '"a".."z"', r'"\u00e9"', r'"\""'])
literals = texts | st.builds("/{}/{}".format, patterns, one_of(["", "", "i", "s", "x"]))
schemas = st.one_of(
    st.builds(lambda pattern: {"type": "string", "pattern": pattern}, patterns),
    st.builds(lambda count: {"type": "array", "items": {"$ref": "#"}, "minItems": count}, counts),
    st.builds(lambda count: {"allOf": [{"$ref": "#"}], "multipleOf": count}, counts),
)
extensions = st.builds("%json {}".format, schemas.map(json.dumps)) | one_of(
    [
        "<s>",
        "<[5-9]>",
        "<[^5]>",
        "<[*]>",
        '%regex {"substring_chars": "abab"}',
        '%lark {\nstart: "a"\n}',
        "p::0",
    ]
)
terminals = expressions(literals | one_of("BC"), " ", "[{0}]", "{0} & {1}", "~({0})")
rules = expressions(one_of(["a", "b", "start", *"abABC"]) | literals | texts, " ", "[{0}]", "({0})~2..3")
attributes = one_of(["", "", "", "[lazy]", '[stop="b"]', '[suffix="b"]', "[max_tokens=2]", "[capture]"])
statements = one_of(
    ["", "", '%ignore " "', "%ignore A", "%import common.INT", '%llguidance {"no_forcing": true}', "// a"]
)


@st.composite
def chains(draw):
    """Each definition uses the next, perhaps many times."""
    name, length = draw(one_of("tT")), draw(copies)
    link = draw(expressions(one_of(["@", "@", '"a"', '"b"?', "/[ab]/"]), " ", "[{0}]"))
    length = min(length, 100_000 // len(link))
    lines = [f"{name}{at}: {link.replace('@', f'{name}{at + 1}')}" for at in range(length)]
    return "\n".join([f"start: {name}0", *lines, f"{name}{length}: {draw(literals)}"])


# Over one letter nearly every byte is forced, and lexemes run into one another.
letters = expressions(one_of(["a", "a", "aa", "[a]", "b"]), "")
runs = st.builds(
    "start: ({}) ({})\nA: {}".format,
    *[expressions(st.builds("/{}/".format, letters) | one_of(['"a"', "A"]), " ")] * 2,
    expressions(one_of(['"a"', '"aa"', '"a".."a"']), " ", "[{0}]"),
)


@st.composite
def grammars(draw):
    lines = [
        f"start: {draw(rules | extensions)}",
        f'a: {draw(rules)} | "a"',
        f"b{draw(attributes)}: {draw(terminals)}",
        f"A: {draw(terminals)}",
        f"B: {draw(literals)}",
        f"C: {draw(texts)}",
        'p::_: "a" p::incr([0:3]) %if lt([0:3], 5) | "b"',
        draw(statements),
    ]
    return "\n".join(lines)


@st.composite
def damaged(draw, valid):
    text = draw(valid)
    at = draw(st.integers(0, len(text)))
    junk = draw(
        one_of([*'()[]{}|/"\\\n\r\t:%#~&<>.!\0', "", "->", "//", "::", "\ud800"]) | st.text(max_size=2)
    )
    return text[:at] + junk + text[at + draw(st.integers(0, 2)) :]


@given(grammars() | chains() | runs | damaged(grammars()), st.integers(0, 9))
def test_any_text(text, seed):
    small_matchers()
    started, steps = time.process_time(), []
    with contextlib.suppress(UsageError, BadRequest), mock.patch.object(worker, "_STEP_SECONDS", 0.5):
        source = sources.from_lark(text, "It")
        started = time.process_time()  # the reading moves to a worker when it is slow
        constraint = placed(source, source.placement)
        if source.placement != "here":  # a worker has tried it, and compiling does not hold the GIL
            started = time.process_time()
        steps.extend(walk(constraint, seed))
    assert not IS_LONG or time.process_time() - started < STALL_SECONDS
    assert all(step is None or step[1] for step in steps), "a step allows no token"
