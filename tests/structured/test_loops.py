"""Loops in a text, and the place of each scalar in JSON."""

import json
import random

import pytest

from hfclient.structured.grammar.outline import outline_of
from hfclient.structured.streaming.cursor import JsonCursor
from hfclient.structured.streaming.json_text import scalar_spans
from hfclient.structured.streaming.loops import LoopDetector, ends_in_loop


@pytest.mark.parametrize(
    "text",
    [
        '["a", ' + '"b", ' * 12,
        "[" + ", ".join(map(str, range(95, 115))),
        "[" + ", ".join(f'{{"id": {n}, "at": {100 - 5 * n}}}' for n in range(8)),
        '"' + "很好" * 20,
        '{"n": 15' + "0" * 20,
        '{"n": 0.' + "142857" * 5,
        '"' + "".join(map(str, range(7, 25))),
        '{"a": ' * 10,
    ],
)
def test_a_loop_is_recognised(text):
    assert ends_in_loop(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[0, 0, 0, 0",
        "[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4",
        '{"n": 31415926535897932384626433',
        "ha " * 30 + "and then it went on to other things",
        json.dumps([{"name": name, "ok": True} for name in ("Ana", "Bo", "Cy", "Di", "Ed")]),
    ],
)
def test_other_text_is_no_loop(text):
    assert not ends_in_loop(text)


@pytest.mark.parametrize("seed", range(40))
def test_no_repeat_is_ever_found_in_text_that_was_settled(seed):
    rng, detector, settled = random.Random(seed), LoopDetector(), 0
    pieces = ["a", "b, ", "7", "12", " ", "0"]
    cycle = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
    for character in "".join(rng.choices(pieces, k=20)) + cycle * 40:
        detector.feed(character)
        if loop := detector.loop():
            assert loop.repeats >= settled
        settled = max(settled, detector.settled)
    assert loop is not None


def random_value(rng, depth=3):
    kind = rng.randrange(4) if depth else 0
    if kind < 2:
        return rng.choice([None, True, 12, -1.5e-7, "", 'a"\\', "é,]\n", "{"])
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else dict(zip(rng.sample(["a", '"', "1", ":"], len(items)), items, strict=True))


def leaves(value, path=()):
    if not isinstance(value, list | dict):
        return {path: value}
    steps = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for step, item in steps for key, leaf in leaves(item, (*path, step)).items()}


@pytest.mark.parametrize("seed", range(100))
def test_both_scanners_find_every_scalar_however_the_text_is_cut(seed):
    rng = random.Random(seed)
    value = random_value(rng)
    text = json.dumps(value, **rng.choice([{}, {"indent": 1}, {"separators": (",", ":")}]))
    spans = scalar_spans(text)
    assert {path: json.loads(text[start:end]) for path, (start, end) in spans.items()} == leaves(value)
    cursor, size = JsonCursor(outline_of("{}")), rng.choice([1, 3, 1000])
    for start in range(0, len(text), size):
        cursor.feed(text[start : start + size])
    cursor.finish()
    assert {one.path: (one.start, one.end) for one in cursor.scalars} == spans
