"""Strategies for JSON that is almost right, and for text that arrives in pieces."""

import itertools
import json

from hypothesis import strategies as st

_EXTREMES = [
    -1,
    0,
    1,
    2**31,
    2**63,
    -(2**64),
    10**400,
    1e308,
    -1e308,
    5e-324,
    1e-40,
    0.5,
    "",
    "é\0",
    "{}",
    "0",
]
_SCALARS = st.one_of(
    st.sampled_from([None, True, False, *_EXTREMES]),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(max_size=8),
)
JSON = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def _places(node):
    """Each container in `node`, with each of its keys."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


@st.composite
def mutated(draw, original):
    """A copy in which up to three values are replaced, dropped, or copied from elsewhere in it."""
    value = json.loads(json.dumps(original))
    for _ in range(draw(st.sampled_from([1, 1, 2, 3, 0]))):
        if not (places := list(_places(value))):
            break
        pick = st.integers(0, len(places) - 1).map(places.__getitem__)
        (node, key), change = draw(pick), draw(st.sampled_from(["scalar", "value", "drop", "copy", "add"]))
        if change in ("scalar", "value"):
            node[key] = draw(_SCALARS if change == "scalar" else JSON)
        elif change == "drop":
            del node[key]
        else:
            source, name = draw(pick)
            moved = json.loads(json.dumps(source[name]))
            if change == "copy":
                node[key] = moved
            elif isinstance(node, dict):
                node[str(name)] = moved
            else:
                node.append(moved)
    return value


def texts_of(*words):
    return st.lists(st.sampled_from(words), max_size=12).map("".join)


def pieces_of(text):
    """`text` cut at some places, or at all."""
    cuts = st.sets(st.integers(0, len(text)), max_size=8) | st.just(range(len(text)))
    return cuts.map(
        lambda at: [text[start:end] for start, end in itertools.pairwise(sorted({0, *at, len(text)}))] or [""]
    )
