"""The limits on a call's arguments. The compilers' own are tested with them."""

import collections
import enum
import importlib
import itertools
import json
import random
import tracemalloc

import pytest

from hfclient import Choice, Grammar, Regex, UsageError
from hfclient.client.plain_json import plain_json
from hfclient.limits import Limit
from hfclient.testing import FakeEndpoint
from tests.support.parts import ROOT

TURN = {"role": "user", "content": "Hi"}


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def doubled(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


def circular():
    value = {}
    value["self"] = value
    return value


def tool(index, **more):
    return {"name": f"tool_{index}", "parameters": {"type": "object", "properties": {}}} | more


PAST = {
    "50,000 messages": lambda: {"messages": itertools.repeat(TURN)},
    "256,000,000 characters": lambda: {"messages": [TURN | {"content": "a" * 1_000_000}] * 257},
    "1,000,000 JSON values": lambda: {"extra_body": {"a": doubled(100)}},
    "256 levels": lambda: {"chat_template_kwargs": {"a": nested(5_000)}},
    "levels of nesting": lambda: {"messages": [{"role": "tool", "content": circular()}]},
    "2,048 tools": lambda: {"tools": [tool(0)] * 1_000_000},
    "250,000 JSON values": lambda: {"tools": [tool(0, parameters={"enum": doubled(100)})]},
    "10,000,000 characters": lambda: {"tools": [tool(0, description="a" * 10_000_001)]},
    "1,000 strings": lambda: {"stop": ["a"] * 1_001},
    "100,000 characters": lambda: {"stop": "a" * 100_001},
    "300,000 tokens": lambda: {"logit_bias": dict.fromkeys(range(300_001), 1)},
    "250,000 characters": lambda: {"response_format": Regex("a" * 250_001)},
    "1,000,000 characters": lambda: {"response_format": Grammar('root ::= "a"' + " " * 1_000_000)},
    "100,000 options": lambda: {"response_format": Choice(map(str, itertools.count()))},
    "4,000,000 characters": lambda: {"response_format": Choice(["a" * 4_000_001])},
}


def chat(client, make_arguments):
    arguments = make_arguments()
    return client.chat(arguments.pop("messages", "Hi"), **arguments)


@pytest.fixture(scope="module")
def endpoint():
    with FakeEndpoint() as fake:
        yield fake


@pytest.mark.parametrize("limit", PAST)
def test_past_a_limit_nothing_is_sent_and_the_error_names_it(endpoint, limit):
    sent = len(endpoint.requests)
    with endpoint.client() as client, pytest.raises(UsageError, match=limit) as caught:
        chat(client, PAST[limit])
    assert caught.value.code == "limit_exceeded"
    assert caught.value.hint
    assert len(endpoint.requests) == sent


def test_a_choice_counts_its_distinct_options():
    assert Choice(["yes", "no"] * 60_000).options == ("yes", "no")


@pytest.mark.parametrize(
    "arguments",
    [
        {"seed": 10**5000},
        {"temperature": "a" * 100_000},
        {"stop": ["a" * 100_000, 1]},
        {"logit_bias": {10**5000: 1}},
        {"logit_bias": {1: 10**5000}},
        {"logit_bias": {1: nested(5_000)}},
        {"extra_body": {"a": 10**5000}},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_an_error_does_not_echo_a_huge_value(endpoint, arguments):
    with endpoint.client() as client, pytest.raises(UsageError) as caught:
        client.chat("Hi", **arguments)
    assert len(str(caught.value)) < 400


def test_a_long_prompt_is_not_copied():
    text = "é" * 20_000_000
    tracemalloc.start()
    try:
        plain_json("messages", [TURN | {"content": text}])
        assert tracemalloc.get_traced_memory()[1] < len(text) / 2
    finally:
        tracemalloc.stop()
    with pytest.raises(UsageError, match="lone surrogate"):
        plain_json("prompt", text + "\ud800")


Word = enum.Enum("Word", {"ONE": "one"}, type=str)
Number = enum.IntEnum("Number", {"ONE": 1})
SCALARS = [None, True, False, 0, -7, 2**70, 1.5, -0.0, "", "1", "é😀", Word.ONE, Number.ONE]


def random_value(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(SCALARS)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    kind = rng.choice([list, tuple, dict, collections.OrderedDict])
    return kind((rng.choice(SCALARS), item) for item in items) if issubclass(kind, dict) else kind(items)


def test_the_copy_is_what_a_round_trip_through_json_gives():
    rng = random.Random(0)
    for _ in range(500):
        value = random_value(rng, 4)
        assert repr(plain_json("value", value)) == repr(json.loads(json.dumps(value)))


def test_the_manual_lists_every_limit():
    manual = (ROOT / "docs/limits.md").read_text(encoding="utf-8").replace("`", "")
    limits = []
    for path in (*ROOT.glob("hfclient/**/*.py"), *ROOT.glob("local_backend/**/*.py")):
        if "= Limit(" in path.read_text(encoding="utf-8"):
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            limits += [value for value in vars(module).values() if isinstance(value, Limit)]
    assert len(limits) > 30
    assert {text for one in limits if (text := f"{one.maximum:,} {one.unit}") not in manual} == set()
