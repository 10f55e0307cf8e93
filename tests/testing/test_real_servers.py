"""The same raw requests go to a fake server and to the real one, and get the same status and shape.

Most of them are refused or ask for a token or two, because generating is what takes time.
"""

import json
import re

import httpx
import pytest

from hfclient.testing import FakeEndpoint, Reply
from tests.support.parts import weather_lessons
from tests.testing.shapes import ask, ask_fake, shape

PYTHON = ("vllm", "sglang", "transformers")
XGRAMMAR = ("vllm", "sglang")
GGUF = ("llamacpp", "ollama")
ALL = (*PYTHON, *GGUF)
CONTEXT = 1024

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
BRIEFLY = "What is the capital of France? Answer in one short sentence."
PARIS = "The capital of France is Paris."
CITY = {"type": "object", "properties": {"city": {"const": "Paris"}}, "required": ["city"]}
NAMED = {"type": "function", "function": {"name": "weather"}}


def chat(text="What is the capital of France?", **fields):
    return CHAT, {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 1} | fields


def complete(**fields):
    return COMPLETE, {"prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 2} | fields


def under(schema, **fields):
    return chat(
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}, **fields
    )


def tools(parameters=CITY | {"additionalProperties": False}, **fields):
    return [{"type": "function", "function": {"name": "weather", "parameters": parameters, **fields}}]


def string(**keywords):
    return {"type": "string", **keywords}


def regex(pattern, **fields):
    """In the spellings of both vLLM and SGLang."""
    return chat(regex=pattern, structured_outputs={"regex": pattern}, **fields)


class Case:
    """A request, the servers that get it, and what the fake is scripted to say."""

    def __init__(self, servers, request, reply=PARIS, *, streams=False, same_text=False):
        self.servers, (self.path, self.body), self.reply = servers, request, reply
        self.streams, self.same_text = streams, same_text


OWN = {"prompt": "1, 2, 3,", "raw": True, "stream": False, "options": {"num_predict": 2, "temperature": 0}}
CALL = Reply(tool_calls=[("weather", {"city": "Paris"})])
GATED = {
    "url": string(format="uri", minLength=1),
    "pattern-and-length": string(pattern="^a+$", maxLength=3),
    "unknown-format": string(format="uuid4"),
    "multiple": {"type": "integer", "multipleOf": 3},
    "unique": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
    "huge-bound": {"type": "integer", "maximum": 2**64 - 1},
    "category": string(pattern=r"^\p{Lu}$"),
    "all-of": {"allOf": [string(), {"enum": ["a"]}]},
    "not": {"enum": [1, 2], "not": {"const": 1}},
    "names-and-properties": CITY | {"propertyNames": {"pattern": "^c.*$"}},
    "dangling": {"$ref": "#/$defs/absent"},
}
CASES = {
    # Answers
    "chat": Case(ALL, chat(BRIEFLY, max_tokens=64), streams=True),
    "length": Case(ALL, chat(max_tokens=2), streams=True, same_text=True),
    "stop": Case(ALL, chat(max_tokens=9, stop=["f Fr"]), streams=True, same_text=True),
    "completion": Case(ALL, complete(), "Four, five, six", streams=True),
    "logprobs": Case(ALL, chat(logprobs=True, top_logprobs=1), streams=True),
    "completion-logprobs": Case(ALL, complete(max_tokens=1, logprobs=1)),
    "no-usage": Case(PYTHON, chat(max_tokens=2, stream=True)),
    "native": Case(["ollama"], ("/api/generate", OWN), "Four, five, six", streams=True),
    # Tools
    "call": Case(GGUF, chat(messages=weather_lessons(), tools=tools(), max_tokens=60), CALL, streams=True),
    "named-call": Case(
        XGRAMMAR,
        chat(tools=tools(strict=True), tool_choice=NAMED, parallel_tool_calls=False, max_tokens=60),
        Reply(),
    ),
    "cut-call": Case(XGRAMMAR, chat(tools=tools(strict=True), tool_choice="required"), Reply()),
    "ignored-choice": Case(
        ["transformers", *GGUF], chat(tools=tools(), tool_choice=NAMED, max_tokens=2), Reply()
    ),
    "choice-without-tools": Case(ALL, chat(tool_choice="required")),
    "call-and-schema": Case(["sglang"], under(CITY, tools=tools(), tool_choice="required")),
    "call-and-regex": Case(XGRAMMAR, regex("a", tools=tools(), tool_choice=NAMED)),
    "gated-tool": Case(["sglang"], chat(tools=tools(GATED["unique"]), tool_choice="required")),
    # Settings
    "five-stops": Case(ALL, chat(stop=list("vwxyz"))),
    "many-stops": Case(XGRAMMAR, chat(stop=[f"z{number}" for number in range(33)])),
    "greedy-n": Case(ALL, chat(n=2)),
    "many-n": Case(GGUF, chat(n=5)),
    "hot": Case(["vllm"], chat(temperature=3)),
    "top-p": Case(ALL, chat(top_p=2), streams=True),
    "top-k": Case(PYTHON, chat(top_k=5)),
    "penalty": Case(PYTHON, chat(presence_penalty=3)),
    "top-logprobs-alone": Case(ALL, chat(top_logprobs=1)),
    "many-logprobs": Case(["vllm", "ollama"], chat(logprobs=True, top_logprobs=30)),
    "whole-bias": Case(PYTHON, chat(logit_bias={"100": 1})),
    "usage-unstreamed": Case(PYTHON, chat(stream_options={"include_usage": True})),
    "role": Case(["vllm", "sglang"], chat(messages=[{"role": "human", "content": "Hi"}])),
    # Mistakes
    "absent-model": Case(ALL, chat(model="absent")),
    "absent-native-model": Case(["ollama"], ("/api/generate", OWN | {"model": "absent"})),
    "adapter": Case(["sglang"], chat(model="org/name:together")),
    "malformed": Case(ALL, chat(messages=42), streams=True),
    "absent-route": Case(ALL, ("/absent", {})),
    # Overflows. Ollama would read all of a long prompt.
    "long-prompt": Case([*PYTHON, "llamacpp"], chat("a " * 1500), streams=True),
    "long-answer": Case(ALL, chat(max_tokens=5000, stop=["capital"])),
    "no-room": Case(XGRAMMAR, complete(max_tokens=CONTEXT, stop=[" "]), " 4"),
    # Constraints
    "schema": Case(ALL, under({"const": 7}), Reply()),
    "completion-schema": Case(["transformers"], complete(response_format={"type": "json_object"})),
    **{f"gate-{name}": Case(XGRAMMAR, under(schema)) for name, schema in GATED.items()},
    "gate-streamed": Case(XGRAMMAR, under(GATED["url"], **STREAM)),
    "full-match": Case(XGRAMMAR, under(string(pattern="^zq"), max_tokens=9), Reply(), same_text=True),
    "escape": Case(XGRAMMAR, under(string(pattern=r'^\\"é{0}$'), max_tokens=9), Reply(), same_text=True),
    "sibling": Case(XGRAMMAR, under(CITY | {"anyOf": [{"const": 7}]}, max_tokens=3), Reply(), same_text=True),
    "unanchored": Case(GGUF, under(string(pattern="zq"))),
    "true-schema": Case(["llamacpp"], under({"type": "array", "items": True})),
    "bad-grammar": Case(["llamacpp"], chat(grammar='root ::= a_b\na_b ::= "z"', max_tokens=2), Reply()),
    "grammar-and-tools": Case(["llamacpp"], chat(grammar='root ::= "z"', tools=tools())),
    **{
        f"regex-{name}": Case(XGRAMMAR, regex(pattern))
        for name, pattern in {
            "flag": "(?i)z",
            "name": "(?P<a>z)",
            "count": "z{,2}",
            "ahead": "(?=z)z",
        }.items()
    },
    "regex-anchors": Case(XGRAMMAR, regex(r"\Azq\Z", max_tokens=9), Reply(), same_text=True),
}
RUNS = [
    pytest.param(server, case, more, id=f"{server}-{name}{'-streamed' if more else ''}")
    for server in ALL
    for name, case in CASES.items()
    for more in ([{}, STREAM] if case.streams else [{}])
    if server in case.servers
]


@pytest.fixture(scope="module")
def connect_to():
    """Gives an httpx client of a real server, and the name of its model."""
    known = {}

    def connect(server, url):
        if url not in known:
            # A server closes its connection after a 500, so none is kept.
            http = httpx.Client(base_url=url, timeout=300, verify=False, headers={"Connection": "close"})
            known[url] = http, http.get("/v1/models").json()["data"][0]["id"]
            if server == "vllm":  # its first constraint chooses the grammar backend, for all later tests
                path, body = under({"const": 7})
                assert http.post(path, json=body).status_code == 200
        return known[url]

    yield connect
    for http, _ in known.values():
        http.close()


def text_of(answer):
    chunks = answer if isinstance(answer, list) else [answer]
    choices = [choice for chunk in chunks if isinstance(chunk, dict) for choice in chunk["choices"]]
    return "".join(choice.get("message", choice.get("delta")).get("content") or "" for choice in choices)


def overflow_wording(answer):
    found = re.search(r'"(?:message|detail)": "(.*?)(?<!\\)"', json.dumps(answer))
    return re.sub(rf"\b(?!{CONTEXT})\d+", "N", found[1]) if found else None


@pytest.mark.servers
@pytest.mark.parametrize(("server", "case", "more"), RUNS)
def test_a_fake_answers_as_the_real_server_does(request, connect_to, server, case, more):
    http, model = connect_to(
        server, request.getfixturevalue("llamacpp" if server == "llamacpp" else f"{server}_url")
    )
    body = {"model": model} | case.body | more
    fake = FakeEndpoint(server, model=model, context_length=CONTEXT).script(case.reply)
    *real_head, real = ask(http, case.path, body)
    *fake_head, faked = ask_fake(fake, case.path, body)
    assert (fake_head, shape(faked)) == (real_head, shape(real)), real
    if case.same_text:
        assert text_of(faked) == text_of(real)
    if case in (CASES["long-prompt"], CASES["long-answer"], CASES["no-room"]):
        assert overflow_wording(faked) == overflow_wording(real)
