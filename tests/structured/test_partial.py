import itertools
import json
import random

import pytest

from hfclient.structured.streaming.partial import PartialParser


def snapshots(pieces):
    seen, length = [], 0
    parser, drafts = PartialParser(lambda: "".join(seen), as_json=True), []
    for piece in pieces:
        seen.append(piece)
        length += len(piece)
        drafts += parser.take(length)
    return drafts + parser.take(length, final=True)


def random_value(rng, depth=0):
    def text():
        return "".join(
            rng.choices(
                ["a", "1", "e", " ", '"', "\\", "\n", "é", "🦜", "```", "}", "true"], k=rng.randrange(5)
            )
        )

    makers = [text, lambda: rng.choice([True, False, None, 0, -120, 1.5e-7, 31.25, 10**25])]
    if depth < 3:
        makers.append(lambda: [random_value(rng, depth + 1) for _ in range(rng.randrange(4))])
        makers.append(lambda: {text(): random_value(rng, depth + 1) for _ in range(rng.randrange(4))})
    return rng.choice(makers)()


def leads_to(draft, final):
    if isinstance(final, dict):
        return list(draft) == list(final)[: len(draft)] and all(
            leads_to(draft[key], final[key]) for key in draft
        )
    if isinstance(final, list):
        return len(draft) <= len(final) and all(map(leads_to, draft, final))
    return final.startswith(draft) if isinstance(final, str) else draft == final


@pytest.mark.parametrize("layout", ["{}", "```json\n{}\n```", '<think>A {{ or a "?</think>\n{} '])
def test_drafts_only_grow(layout):
    rng = random.Random(3)
    for _ in range(400):
        value = random_value(rng)
        text = layout.format(json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1])))
        drafts = snapshots(text)
        assert drafts[-1] == value, text
        for before, after in itertools.pairwise(drafts):
            assert before != after, text
            assert leads_to(before, after), text


def test_strings_grow_and_other_scalars_wait():
    assert snapshots(['{"a', '": "x', 'y", "n": 1', "2", ', "t": tr', "ue", "}"]) == [
        {},
        {"a": "x"},
        {"a": "xy"},
        {"a": "xy", "n": 12},
        {"a": "xy", "n": 12, "t": True},
    ]


def test_drafts_are_independent():
    first, second = snapshots(['{"a": [1], "b": "', 'x"}'])
    first["a"].append(2)
    assert second == {"a": [1], "b": "x"}


def test_the_text_parsed_is_linear_in_the_answer():
    def work(items):
        return sum(map(len, snapshots(["[", *["1234, "] * items, "0]"])))

    assert work(100_000) < 12 * work(10_000)
