"""What the dialects send, judged by the servers' own feature gates and by their xgrammar."""

import dataclasses
import datetime
import gzip
import itertools
import json
import random
import re
import subprocess
import sys
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, HttpUrl

from hfclient import Regex
from hfclient.backends.http import servers as dialects
from hfclient.backends.http.servers.base import DetectedServer
from hfclient.structured.formats import ConstraintViolation, resolve_format
from hfclient.structured.schema.relax import relax_tool
from hfclient.types.request import Request
from tests.support import servers
from tests.support.parts import ROOT

SAMPLE = ROOT.parent / "shared/workloads/maskbench-sample.jsonl.gz"
pytestmark = pytest.mark.servers
ENGINES = pytest.mark.parametrize("engine", ["vLLM", "SGLang"])  # in capitals, since no server is started


def judge(engine, cases):
    flags = ["--sglang"] if engine == "SGLang" else []
    lines = "".join(f"{json.dumps(case)}\n" for case in cases)
    output = servers.run_script(engine.lower(), ROOT / "benchmarks/xgrammar_matcher.py", *flags, stdin=lines)
    return [json.loads(line) for line in output.splitlines()]


def encode(engine, form, **support):
    dialect = dialects.choose(engine.lower(), host="")
    dialect = dataclasses.replace(dialect, schemas=dataclasses.replace(dialect.schemas, **support))
    request = Request("chat", [{"role": "user", "content": ""}], constraint=resolve_format(form).constraint)
    return DetectedServer(dialect, "m").encode(request)


def is_valid(form, text):
    try:
        resolve_format(form).parse(text)
    except ConstraintViolation:
        return False
    return True


def text_field(**limits):
    return Annotated[str, Field(**limits)]


def holder(**properties):
    return {"type": "object", "properties": properties}


class Tree(BaseModel):
    name: str
    kids: list["Tree"]


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]


A, B = ({"properties": {name: {"type": "integer"}}, "required": [name]} for name in "ab")
BOTH = holder(a={"type": "integer"}, b={"type": "integer"})
DEEP = {"type": "integer"}
for _ in range(60):
    DEEP = holder(a=DEEP)

# A format, what it lists as unenforced, values that must be admitted, and values that must not.
SCHEMAS = [
    (HttpUrl, ["maxLength"], ["https://example.com/a?b=c"], ["example", "ftp://example.com"]),
    (UUID4, [], ["6f1c2b1e-8d3a-4c57-9b0e-2a4d6e8f0a1b"], ["6f1c2b1e-8d3a-1c57-9b0e-2a4d6e8f0a1b"]),
    (datetime.date, [], ["2024-02-29"], ["2025-02-29", "2025-04-31"]),
    (datetime.datetime, [], ["2025-03-04T10:00:00", "2025-03-04T10:00:00Z"], ["2025-03-04T25:00:00"]),
    (Decimal, [], [1.5, "1.50"], ["one"]),
    (text_field(pattern="^[A-Z]+$", min_length=2, max_length=3), [], ["AB", "ABC"], ["A", "ABCD", "ab"]),
    (text_field(pattern="^(ab|c)+$", max_length=3), ["maxLength"], ["abc"], ["b"]),
    (text_field(pattern="^https://"), [], ['https://a.b/"c"'], ["http://a"]),
    (text_field(pattern=r"\S"), [], ["two words", "a\nb"], ["", " "]),
    (text_field(pattern=r"^\p{Lu}\w+$"), [], ["Éric"], ["éric"]),
    (text_field(pattern="^[[:upper:]]{3}$"), [], ["ABC"], [":]]]"]),
    (text_field(pattern="^a(:b+)?$"), [], ["a", "a:bb"], ["ab"]),
    (text_field(pattern=r"^(\d{2}){1,2}$"), [], ["12", "1234"], ["1", "123"]),
    (text_field(max_length=8), ["maxLength"], ["a\nb", '"q"', "\\", "é" * 8], ["a" * 9]),
    (text_field(max_length=3), [], ["a\nb"], ["a\nbc"]),
    (text_field(min_length=1), [], ["a\nb", "\n"], [""]),
    (Annotated[int, Field(ge=0, le=2**64 - 1)], ["maximum"], [2**64 - 1], [-1]),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], [], [2**63 - 1, -(2**63)], [2**63]),
    (Annotated[int, Field(ge=0, le=100, multiple_of=5)], [], [35], [36]),
    (Annotated[int, Field(multiple_of=5)], ["multipleOf"], [35], ["a"]),
    (Annotated[float, Field(gt=0, lt=1e-7)], ["exclusiveMaximum", "exclusiveMinimum"], [1e-9], []),
    (Literal[0.1, 0.3], [], [0.1, 0.3], [0.2]),
    (Literal[2**70], ["enum"], [2**70], []),
    (Literal["a/b", 'q"', "é\n", 1, None], [], ["a/b", 'q"', "é\n", 1, None], ["a", 2]),
    (dict[Literal["x", "y"], int], [], [{"y": 1, "x": 2}], [{"z": 1}]),
    (dict[int, str], [], [{"12": "a"}], [{"a": "a"}]),
    (dict, [], [{"a": [1, {"b": None}]}], [[]]),
    (list, [], [[1, "a", {"b": 2}]], [{}]),
    (tuple[int, str], [], [[1, "a"]], [[1], [1, "a", 2]]),
    (set[int], ["uniqueItems"], [[1, 2]], [["a"]]),
    (Tree, [], [{"name": "a", "kids": [{"name": "b", "kids": []}]}], [{"name": "a", "kids": [{}]}]),
    (Annotated[Cat | Dog, Field(discriminator="kind")], [], [{"kind": "dog"}], [{"kind": "cat"}]),
    ({"type": "object", "allOf": [A, B]}, [], [{"a": 1, "b": 2}], [{"a": 1}, {"a": 1, "b": "2"}]),
    (BOTH | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [], [{"b": 1}], [{}, {"a": "1"}, 1]),
    (BOTH | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [], [{"b": 1}], [{"a": 1, "b": 2}]),
    ({"type": "object", "required": ["a"]}, [], [{"a": 1, "b": 2}], [{}, {"b": 1}]),
    ({"$ref": "#/$defs/n", "maximum": 5, "$defs": {"n": {"type": "integer"}}}, [], [5], [6]),
    ({"enum": ["a", "long", 1], "type": "string", "maxLength": 2}, [], ["a"], ["long", 1]),
    ({"type": "integer", "minimum": 0.5, "maximum": 2.5}, [], [1, 2], [0, 3]),
    ({"type": "string", "not": {"const": "a"}}, ["not"], ["b"], [1]),
    (holder(a=False, b=True), [], [{"b": [1]}], [{"a": 1}]),
    (holder(a={"type": "object", "default": {"type": "string", "format": "x"}}), [], [{"a": {}}], [{"a": 1}]),
    (
        holder(x=holder(title={"type": "string"}), y=holder(title={"type": "integer"}), z=holder(default={})),
        [],
        [{"x": {"title": "a"}, "y": {"title": 1}, "z": {"default": 1}}],
        [{"y": {"title": "a"}}],
    ),
    (
        {"type": "object", "patternProperties": {"^x-": {"type": "integer"}}, "additionalProperties": False},
        [],
        [{"x-a": 1}],
        [{"y": 1}, {"x-a": "1"}],
    ),
    (BOTH | {"patternProperties": {"^x": {"type": "null"}}}, ["patternProperties"], [{"x": None}], []),
    (text_field(pattern=r"\\"), [], ["a\\b"], ['a"b']),
    (text_field(pattern="^a*(-b{1,6}b{1,6})?$"), [], ["a-bb"], ["ab"]),
    (DEEP, [], [{"a": {"a": {}}}], [{"a": 1}]),
]  # fmt: skip
# A tool does not get the second order, which would double its share of the prompt.
SORTED_KEYS = (BOTH | {"required": ["b", "a"]}, [], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], [{"b": 2}])


def random_pattern(rng, depth=0):
    atoms = [
        "a",
        "1",
        "é",
        '"',
        r"\\",
        r"\n",
        r"\^",
        "-",
        ".",
        r"\d",
        r"\s",
        r"\S",
        "[a1]",
        "[^a]",
        "[^é]",
        r"[\^a-]",
    ]
    parts = []
    for _ in range(rng.randrange(1, 4)):
        atom = rng.choice(atoms[:3] if rng.random() < 0.5 else atoms)
        if depth < 2 and rng.random() < 0.35:
            options = "|".join(random_pattern(rng, depth + 1) for _ in range(rng.choice([1, 1, 2])))
            atom = f"({rng.choice(['', '', '?:', '?i:'])}{options}{rng.choice(['', '', '', '|'])})"
        parts.append(atom + rng.choice(["", "", "", "?", "*", "+", "+?", "{2}", "{,2}", "{2,}", "{1,6}"]))
    return "".join(parts)


def random_cases(count):
    rng = random.Random(12)
    short = ["".join(some) for size in range(4) for some in itertools.product("a1é", repeat=size)]
    for _ in range(count):
        texts = short + ["".join(rng.choices('aaA11é"\\\n ^-👍', k=rng.randrange(1, 6))) for _ in range(40)]
        yield random_pattern(rng), rng.choice(["{}", "^{}", r"^({})\Z", r"^({})\Z"]), texts


def schema_cases(engine):
    """Each is a name, what to judge, and for each text True, False, or None where either will do."""
    for form, unenforced, good, bad in (*SCHEMAS, SORTED_KEYS):
        prepared = encode(engine, form)
        texts = [json.dumps(value, ensure_ascii=False) for value in (*good, *bad)]
        assert prepared.unenforced == unenforced, form
        assert [is_valid(form, text) for text in texts] == [True] * len(good) + [False] * len(bad), form
        schema = prepared.body["response_format"]["json_schema"]["schema"]
        yield form, {"schema": schema, "texts": texts}, [True] * len(good) + [False] * len(bad)


def tool_cases(engine):
    for form, _, good, bad in SCHEMAS:
        schema = dict(resolve_format(form).constraint.schema)
        parameters = {"$defs": schema.pop("$defs", {}), **holder(v=schema)}
        fitted, unenforced = relax_tool(parameters, dialects.choose(engine.lower(), host="").schemas)
        tools = [{"function": {"parameters": fitted}}]
        dialects.xgrammar.enforce_tools(tools)
        texts = [json.dumps({"v": value}, ensure_ascii=False) for value in (*good, *bad)]
        expected = [True] * len(good) + [None if unenforced else False] * len(bad)
        yield ("tool", form), {"schema": tools[0]["function"]["parameters"], "texts": texts}, expected


def pattern_cases(engine, count):
    for pattern, anchors, texts in random_cases(count):
        pattern = anchors.format(pattern)
        prepared = encode(engine, {"type": "string", "pattern": pattern})
        schema = prepared.body["response_format"]["json_schema"]["schema"]
        otherwise = None if prepared.unenforced else False
        expected = [True if re.search(pattern, text) else otherwise for text in texts]
        yield (
            pattern,
            {"schema": schema, "texts": [json.dumps(t, ensure_ascii=False) for t in texts]},
            expected,
        )


def regex_cases(engine, count):
    known = [
        r"(?i)zq\d",
        "(?P<a>zq)",
        "z{,2}q",
        r"\Azq\Z",
        r"(?x) z q  # why",
        r"\w+",
        r"(?s)z.",
        r"zq\b",
        r"(z)\1?q",
    ]
    texts = ["zq", "ZQ1", "q", "zzq", "AzqZ", "z\n", "zé"]
    generated = [(pattern, texts) for pattern, _, texts in random_cases(count)]
    for pattern, candidates in [(pattern, texts) for pattern in known] + generated:
        prepared = encode(engine, Regex(pattern))
        sent = prepared.body.get("regex") or prepared.body["structured_outputs"]["regex"]
        otherwise = None if prepared.unenforced else False
        expected = [True if re.fullmatch(pattern, text) else otherwise for text in candidates]
        yield Regex(pattern), {"regex": sent, "texts": candidates}, expected


@ENGINES
def test_the_masks_admit_what_is_valid_and_no_more_than_is_listed(engine):
    count = 150
    cases = [
        *schema_cases(engine),
        *tool_cases(engine),
        *pattern_cases(engine, count),
        *regex_cases(engine, count),
    ]
    wrong = []
    for (name, case, expected), outcome in zip(
        cases, judge(engine, [case for _, case, _ in cases]), strict=True
    ):
        results = zip(case["texts"], expected, outcome.get("admits", ()), strict=False)
        if faults := outcome.get("refused") or [
            (text, got) for text, want, got in results if want is (not got)
        ]:
            wrong.append(f"{name!s:.200}: {faults!s:.200}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.skipif(not SAMPLE.exists(), reason="MaskBench is outside data, and is not in the repository")
def test_real_schemas(tmp_path):
    """A part of what benchmarks/server_schemas.py measures."""
    servers.require(servers.INSTALLED / "vllm/bin/python")
    with gzip.open(SAMPLE, "rt", encoding="utf-8") as lines:
        chosen = [line for line in lines if len(line) < 20_000][::8]
    (path := tmp_path / "cases.jsonl").write_text("".join(chosen), encoding="utf-8")
    command = [sys.executable, ROOT / "benchmarks/server_schemas.py", path]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ours, unchanged = (
        list(map(int, found)) for found in re.findall(r"(\d+) accepted, (\d+) .*, (\d+) invalid", report)
    )
    assert ours[0] == len(chosen)
    assert ours[1] >= 0.95 * len(chosen)
    assert ours[2] >= unchanged[2]
    assert report.endswith("\n0 invalid instances are admitted with nothing listed as unenforced\n")
