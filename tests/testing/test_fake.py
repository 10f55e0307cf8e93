"""`FakeEndpoint`, as a user's tests use it."""

import json
import socket
import subprocess
import sys
from typing import Literal, get_args

import httpx
import pytest
from pydantic import BaseModel, Field, computed_field

import hfclient as hf
from hfclient.testing import Failure, FakeEndpoint, Reply
from hfclient.testing.fake.servers import ServerName
from tests.support.parts import Person, weather

SERVERS = [*((name, None) for name in get_args(ServerName)), ("vllm", "0.10.0")]
SERVERS += [("tgi", version) for version in ("2.1.0", "2.4.1")]
PARIS = ("weather", {"city": "Paris"})
BOX = {"type": "object", "properties": {"value": {"const": 7}}, "required": ["value"]}


@pytest.fixture(params=SERVERS, ids=lambda server: "-".join(filter(None, server)))
def fake(request):
    dialect, version = request.param
    with FakeEndpoint(dialect, version=version) as endpoint:
        yield endpoint


def results(client, method, *arguments, **params):
    """Of the call, and of its stream."""
    yield getattr(client, method)(*arguments, **params)
    yield getattr(client, f"{method}_stream")(*arguments, **params).final()


@pytest.mark.parametrize(("dialect", "version"), SERVERS)
def test_it_is_detected_as_the_server_that_it_imitates(dialect, version):
    with FakeEndpoint(dialect, model="org/m", version=version) as fake:
        http = httpx.Client(transport=fake.transport)
        info = hf.Client(base_url="http://fake.invalid", http_client=http).wait_until_ready()
    assert (info.dialect, info.model) == (dialect, "org/m")
    assert version in (None, info.version)


@pytest.mark.all_modes
def test_a_script_and_then_the_default_reply(reach):
    fake = FakeEndpoint().script(
        "Héllo 高领\u2028!", Person(name="Ana", age=31), lambda request: request.path
    )
    client = reach(fake, "my/model", headers={"X-Team": "red"})
    assert list(client.chat_stream("one").iter_text()) == ["Héllo", " 高领", "\u2028!"]
    assert client.chat("two", response_format=Person).parsed == Person(name="Ana", age=31)
    assert client.text_generation("three").text == "/v1/completions"
    assert "fake" in client.chat("four").text
    first = fake.requests[0]
    assert (len(fake.requests), first.body["model"], first.headers["x-team"]) == (4, "my/model", "red")


@pytest.mark.parametrize("method", ["chat", "text_generation"])
def test_limits_and_stop_strings_cut_a_scripted_text(fake, method):
    client = fake.script("One two three four.", repeat=True).client()
    for params, expected in [
        ({}, ("One two three four.", "stop")),
        ({"max_tokens": 2}, ("One two", "length")),
        ({"stop": ["four", "o thr"]}, ("One tw", "stop")),
        ({"stop": "One"}, ("", "stop")),
    ]:
        for result in results(client, method, "Count.", **params):
            assert (result.text, result.finish_reason) == expected
    if "transformers" in repr(fake):  # it has no log-probabilities
        return
    for result in results(client, method, "Count.", logprobs=True, max_tokens=2):
        assert [entry.token for entry in result.choices[0].logprobs.content] == ["One", " two"]


def test_tool_calls_and_reasoning(fake):
    client = fake.script(
        *[Reply(tool_calls=[PARIS])] * 2, *[Reply("Yes.", reasoning="Let me see")] * 2
    ).client()
    for result in results(client, "chat", "Hi", tools=[weather]):
        assert [(call.function.name, call.parsed) for call in result.tool_calls] == [PARIS]
        assert result.finish_reason == "tool_calls"
    for result in results(client, "chat", "Hi"):
        assert (result.reasoning, result.text) == ("Let me see", "Yes.")


def test_a_forced_call_is_made_up(fake):
    def other(count: int = Field(ge=5)): ...

    if "ollama" in repr(fake):
        assert (
            not fake.client().chat("Hi", tools=[weather], extra_body={"tool_choice": "required"}).tool_calls
        )
        return
    if "transformers" in repr(fake):
        with pytest.raises(hf.OutputInvalid):
            fake.client().chat("Hi", tools=[weather], tool_choice="required")
        return
    for result in results(fake.client(), "chat", "Hi", tools=[weather, other], tool_choice=other):
        assert [call.parsed for call in result.tool_calls] == [{"count": 5}]


class Order(BaseModel):
    code: str = Field(pattern=r"^(?:[A-C]{2})-\d{3}$")
    share: int = Field(gt=25, lt=50)
    sizes: set[Literal["s", "m", "l"]] = Field(min_length=2)
    parts: "list[Order]"


@pytest.mark.parametrize(
    "form",
    [
        Order,
        list[int],
        hf.Choice(['say "a"', "b"]),
        hf.Regex(r"(?i)\d{3}-é"),
        hf.Grammar('root ::= "a" [0-9]+'),
    ],
    ids=["model", "list", "choice", "regex", "grammar"],
)
@pytest.mark.parametrize("method", ["chat", "text_generation"])
def test_an_unscripted_reply_fits_its_constraint(fake, form, method):
    try:
        found = [result.parsed for result in results(fake.client(), method, "Hi", response_format=form)]
    except hf.Unsupported:
        assert fake.requests == []
    except hf.OutputInvalid:
        assert "transformers" in repr(fake)  # it has no grammar engine
    else:
        assert found[0] == found[1]
        assert found[0] == "a1" if isinstance(form, hf.Grammar) else found[0]


@pytest.mark.parametrize("dialect", ["tgi", "openai", "vllm"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/box", "$defs": {"box": BOX}},
        {**BOX, "type": ["object", "null"]},
        {"anyOf": [BOX, {**BOX, "minProperties": 1}]},
    ],
)
def test_a_key_named_value_is_not_taken_for_the_clients_wrapper(dialect, schema):
    assert FakeEndpoint(dialect).client().chat("Hi", response_format=schema).parsed == {"value": 7}


def test_over_a_port_a_reply_fits_what_was_sent(connect):
    with FakeEndpoint("llamacpp") as fake:
        client = connect(fake.url)
        assert client.chat("Hi", response_format=Person).parsed == Person(name="text", age=1)
        assert client.chat("Hi", response_format=hf.Regex(r"[x-z]{2}\.\d")).parsed == "xx.1"


def test_a_scripted_reply_is_not_made_to_fit(fake):
    with pytest.raises(hf.OutputInvalid, match="age"):
        fake.script({"name": "Ana"}).client().chat("Hi", response_format=Person)


def test_an_unsatisfiable_schema_is_refused_with_a_hint():
    with pytest.raises(hf.BadRequest, match=r"script\(\)"):
        FakeEndpoint().client().chat("Hi", response_format={"type": "integer", "minimum": 2, "maximum": 1})


@pytest.mark.parametrize("method", ["chat_stream", "text_generation_stream"])
def test_a_cut_stream_in_each_dialect(fake, method):
    with pytest.raises(hf.StreamInterrupted) as caught:
        getattr(fake.script(Reply("One two three", cut_after=2)).client(), method)("Hi").final()
    assert caught.value.partial_text == "One two"


@pytest.mark.all_modes
def test_cuts(reach):
    client = reach(FakeEndpoint().script(Reply("One two", cut_after=1), repeat=True), "m", max_retries=0)
    with pytest.raises(hf.StreamInterrupted) as caught:
        client.chat_stream("Hi").final()
    assert caught.value.partial_text == "One"
    with pytest.raises(hf.ConnectionFailed):
        client.chat("Hi")


@pytest.mark.all_modes
def test_a_stall(reach):
    client = reach(FakeEndpoint().script(Reply("One two three", stall_after=2), repeat=True), "m")
    for timeout in (0.3, 3, 30):  # on a busy machine, a short one may pass before the first token
        with pytest.raises(hf.RequestTimeout, match="no progress") as caught:
            client.with_options(timeout=timeout).chat_stream("Hi").final()
        if caught.value.partial_text == "One two":
            break
    assert caught.value.partial_text == "One two"


@pytest.mark.parametrize(
    ("status", "kind"),
    [(400, hf.BadRequest), (404, hf.NotFound), (429, hf.RateLimited), (500, hf.ServerError)],
)
def test_failures(fake, status, kind):
    with pytest.raises(kind) as caught:
        fake.script(Failure(status, "No luck", retry_after=1.5), repeat=True).client().chat("Hi")
    assert (caught.value.message, caught.value.retry_after) == ("No luck", 1.5)
    assert len(fake.requests) == (1 if status < 429 else 4)


def test_a_response_is_sent_as_it_is(reach):
    fake = FakeEndpoint().script(httpx.Response(400, json={"error": "The endpoint is paused"}), repeat=True)
    for _ in range(2):
        with pytest.raises(hf.EndpointPaused):
            reach(fake).chat("Hi")


def test_a_cold_start_in_each_dialect(fake):
    result = fake.cold_start(60).script("Awake.").client().chat("Hi", top_p=0.5)
    assert result.text == "Awake."  # so no warm-up request took it
    assert 60 <= result.meta.waited < 63.001


def test_it_checks_its_key_and_model():
    fake = FakeEndpoint("vllm", model="org/m", api_key="the-right-key")
    assert fake.client().chat("Hi").model == "org/m"
    assert "the-right-key" not in repr(fake) + repr(fake.requests)
    with pytest.raises(hf.AuthError):
        fake.client(api_key="another").chat("Hi")
    with pytest.raises(hf.NotFound):
        fake.client("org/other").chat("Hi")


def test_the_openai_package_can_use_it():
    import openai

    with FakeEndpoint() as fake, openai.OpenAI(base_url=f"{fake.url}/v1", api_key="x") as theirs:
        asked = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
        reply = theirs.chat.completions.parse(**asked, response_format=Person, n=2)
        assert [choice.message.parsed.age for choice in reply.choices] == [1, 1]
        fake.script(Reply(tool_calls=[PARIS, PARIS]))
        with theirs.chat.completions.stream(**asked) as stream:
            calls = stream.get_final_completion().choices[0].message.tool_calls
        assert [json.loads(call.function.arguments) for call in calls] == [PARIS[1]] * 2


def test_a_malformed_request_is_refused_and_takes_nothing_from_the_script(fake):
    http, good = httpx.Client(transport=fake.script("kept").transport), [{"role": "user", "content": "Hi"}]
    wrong = [{"messages": 4}, {"messages": [{}]}, {"max_tokens": "4"}, {"stop": [1]}, {"stream_options": 1}]
    if "transformers" not in repr(fake):
        wrong += [{"response_format": {"type": "json_schema"}}]
    for content in [
        b"{",
        b"[]",
        b"\xff",
        *(json.dumps({"model": "m", "messages": good} | one) for one in wrong),
    ]:
        status = http.post("http://fake.invalid/v1/chat/completions", content=content).status_code
        assert status in ((422, 500) if "transformers" in repr(fake) else (400, 422))
    assert http.get("http://fake.invalid/absent").status_code == 404
    assert fake.client().chat("Hi").text == "kept"


def test_a_script_that_raises_is_not_hidden():
    with FakeEndpoint().script(lambda request: 1 / 0, repeat=True) as fake:
        with pytest.raises(ZeroDivisionError):
            fake.client().chat("Hi")
        with (
            fake.client(base_url=fake.url) as client,
            pytest.raises(hf.ServerError, match="ZeroDivisionError"),
        ):
            client.chat("Hi")
        assert len(fake.requests) == 2


def test_the_port_takes_a_chunked_body_and_closes():
    with FakeEndpoint().script("ok") as fake, httpx.Client(verify=False, timeout=120) as http:
        url, pieces = httpx.URL(fake.url), iter([b'{"prompt"', b': "Hi"}'])
        assert http.post(url.join("/v1/completions"), content=pieces).json()["choices"][0]["text"] == "ok"
        lingering = socket.create_connection((url.host, url.port), timeout=120)
        lingering.sendall(b"POST / HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n")
        with lingering:
            assert lingering.recv(12) == b"HTTP/1.1 400"
        fake.close()
        with pytest.raises(httpx.TransportError):
            http.get(url)


def test_a_request_that_is_cut_short_is_not_recorded():
    with (
        FakeEndpoint() as fake,
        socket.create_connection(("127.0.0.1", httpx.URL(fake.url).port), 120) as sock,
    ):
        sock.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 20\r\n\r\n{")
        sock.shutdown(socket.SHUT_WR)
        assert (sock.recv(12), fake.requests) == (b"HTTP/1.1 400", [])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: FakeEndpoint("klingon"), "llamacpp"),
        (lambda: FakeEndpoint("tgi", version=2), "strings"),
        (lambda: FakeEndpoint(context_length=0), "context_length"),
        (lambda: FakeEndpoint().script(object()), "JSON"),
        (lambda: FakeEndpoint().script(Person), "instance"),
        (lambda: FakeEndpoint().cold_start(-1), "seconds"),
        (lambda: FakeEndpoint().rate_limit(float("nan")), "seconds"),
        (lambda: FakeEndpoint().client(backend="local"), "server"),
        (lambda: Reply(tool_calls=PARIS), "pairs"),
        (lambda: Reply(cut_after=1, stall_after=1), "one of"),
        (lambda: Failure(200), "400"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(hf.UsageError, match=message):
        mistake()


def test_it_needs_no_extra():
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "llguidance", "starlette", "pytest"]))
from hfclient.testing import FakeEndpoint, run_contract
client = FakeEndpoint("llamacpp").client()
assert client.chat("Hi", response_format={"type": "string", "pattern": "^a+b$"}).parsed == "ab"
assert run_contract(client).ok
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_scripted_model_is_sent_without_its_computed_fields():
    class Square(BaseModel, extra="forbid"):
        side: int

        @computed_field
        def area(self) -> int:
            return self.side**2

    with FakeEndpoint().script(Square(side=2)) as fake:
        assert fake.client().chat("Hi", response_format=Square).parsed == Square(side=2)
