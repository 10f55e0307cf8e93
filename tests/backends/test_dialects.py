"""Each server is found, and gets its own spelling."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import httpx
import pytest
from pydantic import BaseModel

from hfclient import (
    AuthError,
    Choice,
    Client,
    Grammar,
    ModelLoading,
    NotFound,
    OutputInvalid,
    Regex,
    Token,
    Unsupported,
    UsageError,
)
from tests.support.fake import (
    ASLEEP,
    DONE,
    Answer,
    chunk,
    completion,
    document,
    events,
    native,
    native_stream,
    says,
    streams,
)
from tests.support.parts import Person, Say, check_published

T = TypeVar("T")
CONTINUATION = {"choices": [{"text": " on", "index": 0, "finish_reason": "stop"}]}


class Page(BaseModel, Generic[T]):
    items: list[T] = []


@pytest.mark.parametrize(
    ("ending", "path"),
    [
        *[
            (ending, "/v1/chat/completions")
            for ending in ("", "/", "/v1", "/v1/", "/v1/chat/completions", "/generate")
        ],
        ("/proxy/a%20b?api-version=1", "/proxy/a%20b/v1/chat/completions?api-version=1"),
        ("/deploy/chat/completions", "/deploy/chat/completions"),
        ("/v1beta/openai/", "/v1beta/openai/chat/completions"),
    ],
)
def test_base_urls(server, ending, path):
    with Client("m", base_url=server.script(says("ok")).url + ending) as client:
        client.chat("Hi")
    assert [seen.path for seen in server.seen] == [path]


def test_a_plain_chat_needs_no_probe_and_sends_nothing_unset(client, server):
    server.script(says("ok"))
    client.chat("Hi", temperature=None, stop=[], extra_body={"user": "u"})
    body = {"model": "m", "stream": False, "messages": [{"role": "user", "content": "Hi"}], "user": "u"}
    assert [seen.body for seen in server.seen] == [body]


@pytest.mark.all_modes
def test_many_callers_cause_one_probe_which_gives_the_model(connect, server):
    server.pages["/v1/models"] = document({"data": [{"id": "served", "owned_by": "vllm"}]})
    client = connect(server.script(says("ok")).url)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client.chat, ["Hi"] * 8))
    assert [seen.path for seen in server.seen if seen.method == "GET"] == ["/v1/models", "/version"]
    assert {seen.body["model"] for seen in server.posts} == {"served"}


def test_one_of_several_models_is_not_guessed(connect, server):
    server.pages["/v1/models"] = document({"data": [{"id": "a"}, {"id": "b"}]})
    with pytest.raises(UsageError, match="a, b"):
        connect(server.url).chat("Hi")


def test_a_failed_probe_is_not_remembered(client, server):
    answers = [server.play_tgi().pages["/v1/models"], document({"error": "oops"}, 500)]
    server.pages["/v1/models"] = lambda seen: answers.pop()
    server.script(native("ok"))
    assert client.text_generation("Hi").text == "ok"


def test_a_key_that_may_not_list_models_can_still_generate(client, server):
    server.pages["/v1/models"] = document({"error": "no"}, 403)
    server.script(says("ok"))
    assert client.chat("Hi", top_p=0.5).text == "ok"
    assert client.wait_until_ready().dialect == "openai"
    server.script(document({"error": "no"}, 403))
    with pytest.raises(AuthError):
        client.wait_until_ready()


@pytest.mark.parametrize("status", [307, 500])
def test_a_broken_model_list_does_not_stop_a_call(client, server, status):
    server.pages["/v1/models"] = document({}, status)
    server.script(says("ok"))
    assert client.chat("Hi", top_p=0.5).text == "ok"


@pytest.mark.parametrize(
    ("owner", "pages", "found"),
    [
        ("vllm", {"/version": {"version": "0.35.0"}}, ("vllm", "0.35.0")),
        (
            "sglang",
            {"/server_info": {"version": "1.0.1"}, "/api/version": {"version": "0"}},
            ("sglang", "1.0.1"),
        ),
        ("someone", {"/api/version": {"version": "0.24.0"}}, ("ollama", "0.24.0")),
        ("someone", {}, ("openai", None)),
    ],
)
def test_detection(connect, server, owner, pages, found):
    info = connect(server.play(owner, pages).url).wait_until_ready()
    assert (info.dialect, info.version, info.model) == (*found, "org/m")


GBNF = 'root ::= "ok"'
EITHER = {"structured_outputs": {"regex": "ok"}, "guided_regex": "ok"}


@pytest.mark.parametrize("method", ["chat", "text_generation"])
@pytest.mark.parametrize(
    ("owner", "version", "form", "fields"),
    [
        ("vllm", "0.10.2", Regex("ok"), {"guided_regex": "ok"}),
        ("vllm", "0.10.2", Choice(["ok"]), {"guided_choice": ["ok"]}),
        ("vllm", "0.11.0", Choice(["ok"]), {"structured_outputs": {"choice": ["ok"]}}),
        ("vllm", "0.35.0", Grammar('start: "ok"'), {"structured_outputs": {"grammar": 'start: "ok"'}}),
        ("vllm", "dev", Regex("ok"), EITHER),
        ("sglang", "", Regex("ok"), {"regex": "ok"}),
        ("sglang", "", Choice(["ok", "a.b"]), {"regex": r"(ok|a\.b)"}),
        ("sglang", "", Grammar(GBNF), {"ebnf": GBNF}),
        ("llamacpp", "", Grammar(GBNF), {"grammar": GBNF}),
    ],
)
def test_each_server_gets_its_own_spelling(server, method, owner, version, form, fields):
    server.play(owner, {"/version": {"version": version}})
    server.script(
        says("ok") if method == "chat" else document({"choices": [{"text": "ok", "finish_reason": "stop"}]})
    )
    with Client(server.url) as client:
        result = getattr(client, method)("Hi", response_format=form, max_tokens=5)
    assert result.meta.validated != isinstance(form, Grammar)
    usual = ("model", "stream", "messages", "prompt", "max_tokens")
    assert {key: value for key, value in server.posts[0].body.items() if key not in usual} == fields


@pytest.mark.parametrize(("owner", "field"), [("vllm", "structured_outputs"), ("sglang", "response_format")])
def test_schemas_on_vllm_and_sglang(client, server, owner, field):
    server.play(owner, {}).script(
        says("[1]"), document({"choices": [{"text": "[2]", "finish_reason": "stop"}]})
    )
    assert client.chat("Hi", response_format=list[int], top_k=0).parsed == [1]
    assert client.text_generation("Hi", grammar=list[int]).parsed == [2]
    chat, prompt = (seen.body for seen in server.posts)
    assert (chat["response_format"]["json_schema"]["schema"]["type"], chat["top_k"]) == ("array", -1)
    assert (field in prompt, prompt["max_tokens"]) == (True, 1024)


@pytest.mark.parametrize(
    ("dialect", "form"),
    [
        ("llamacpp", Grammar('start: "a"')),
        ("sglang", Grammar('start: "a"')),
        ("tgi", Grammar(GBNF)),
        ("ollama", Regex("a")),
        ("openai", Grammar(GBNF)),
    ],
)
def test_a_constraint_that_a_server_would_ignore_is_refused(connect, server, dialect, form):
    with pytest.raises(Unsupported, match="local"):
        connect("m", base_url=server.url, dialect=dialect).chat("Hi", response_format=form)
    assert server.seen == []


def test_ollama_behind_a_proxy_without_its_own_routes(connect, server):
    server.script(lambda seen: document(CONTINUATION, 200 if seen.path == "/v1/completions" else 404))
    assert connect("m", base_url=server.url, dialect="ollama").text_generation("Go").text == " on"


def test_the_users_http_client_keeps_its_query_and_may_raise_for_status(server):
    server.script(document({}, 503), says("ok"))
    with httpx.Client(params={"k": "1"}, event_hooks={"response": [httpx.Response.raise_for_status]}) as http:
        assert (
            Client("m", base_url=f"{server.url}?v=2", http_client=http, max_retries=0).chat("Hi").text == "ok"
        )
    assert server.posts[0].path.endswith("?k=1&v=2")


def test_a_guide_is_refused_before_anything_is_sent(client, server):
    with pytest.raises(Unsupported, match="local"):
        client.chat("Hi", response_format=Say("a"))
    assert server.seen == []


class TestOpenAI:
    def test_strict_only_where_the_schema_allows_it(self, client, server):
        server.script(says('{"name": "Ana", "age": 31}'), says("{}"))
        client.chat("Hi", response_format=Person)
        client.chat("Hi", response_format=Page[int])
        person, page = (seen.body["response_format"]["json_schema"] for seen in server.posts)
        assert (person["strict"], person["schema"]["additionalProperties"]) == (True, False)
        assert (page["name"], "strict" in page) == ("Page_int", False)
        check_published(server.posts[0].body, "CreateChatCompletionRequest")

    def test_a_list_travels_in_an_object_and_comes_out_bare(self, client, server):
        server.script(streams(*'{ "value": [{"name": "}", "age": 1}] }\n'))
        stream = client.chat_stream("Hi", response_format=list[Person])
        assert [{"name": "}"}] in list(stream.partials())
        assert stream.final().text == '[{"name": "}", "age": 1}]'
        assert list(server.posts[0].body["response_format"]["json_schema"]["schema"]["properties"]) == [
            "value"
        ]

    @pytest.mark.parametrize("text", ['{"value": [1]}', '```json\n{"value": [1]}\n```', "[1]"])
    def test_a_wrapped_value_without_a_finish_reason(self, client, server, text):
        server.script(events(chunk(text), DONE))
        assert client.chat_stream("Hi", response_format=list[int]).final().parsed == [1]

    def test_a_choice_travels_as_an_enum(self, client, server):
        server.script(streams('{"value": "n', '\\u00f6"}'))
        assert list(client.chat_stream("Hi", response_format=Choice(["ja", "nö"])).iter_text()) == ["nö"]

    def test_what_the_format_lacks_is_refused(self, client, server):
        with pytest.raises(Unsupported, match="Regex"):
            client.chat("Hi", response_format=Regex("a"))
        with pytest.raises(Unsupported, match="chat"):
            client.text_generation("Hi", grammar=Person)
        assert server.posts == []

    def test_completions_get_a_limit_that_fits(self, client, server):
        refusal = "This model's maximum context length is 512 tokens. You requested 1036 (12 in messages)"
        server.script(document({"error": {"message": refusal}}, 400), document(CONTINUATION))
        assert client.text_generation("Go").text == " on"
        assert [seen.body["max_tokens"] for seen in server.posts] == [1024, 500]

    def test_legacy_logprobs(self, client, server):
        logprobs = {"tokens": [" on"], "token_logprobs": [-1.5], "top_logprobs": [{" in": -1.0}]}
        server.script(events({"choices": [{**CONTINUATION["choices"][0], "logprobs": logprobs}]}))
        stream = client.text_generation_stream("Go", top_logprobs=1)
        assert list(stream.tokens()) == [Token(None, " on", -1.5)]
        assert stream.final().choices[0].logprobs.content[0].top_logprobs[0].token == " in"


class TestTGI:
    @pytest.mark.parametrize(("version", "limit"), [("2.0.4", 1024), ("3.3.6", None)])
    def test_only_an_old_one_gets_a_token_limit(self, client, server, version, limit):
        server.play_tgi(version).script(native("ok"))
        result = client.text_generation("Hi")
        assert (server.posts[0].path, result.usage.total_tokens) == ("/generate", 5)
        assert server.posts[0].body["parameters"].get("max_new_tokens") == limit

    @pytest.mark.parametrize(("version", "method"), [("2.0.4", "chat"), ("1.4.0", "text_generation")])
    def test_one_too_old_for_a_grammar(self, client, server, version, method):
        server.play_tgi(version)
        with pytest.raises(Unsupported, match=version):
            getattr(client, method)("Hi", response_format=Person)

    def test_chat_requests_fit_its_published_schema(self, client, server):
        call = {
            "id": "0",
            "type": "function",
            "function": {"name": "Person", "arguments": '{"name": "A", "age": 1}'},
        }
        server.play_tgi().script(says("Calling.", tool_calls=[call]), says('{"name": "A", "age": 1}'))
        first = client.chat(
            "Hi", tools=[Person], tool_choice=Person, stop="x", top_p=1, seed=1, top_logprobs=2
        )
        history = [first.message, {"role": "tool", "tool_call_id": "0", "content": "done"}]
        client.chat_stream(history, response_format=Person).final()
        for seen in server.posts:
            check_published(seen.body, "ChatRequest", "tgi-openapi.json")

    def test_native_settings(self, client, server):
        server.play_tgi().script(native("ok"))
        client.text_generation("Hi", temperature=0, top_p=0.5, presence_penalty=0, max_tokens=5)
        client.text_generation("Hi", temperature=0.7, top_p=1, top_k=3, grammar=Choice(["ok", "a.b c"]))
        greedy, sampled = (seen.body["parameters"] for seen in server.posts)
        fixed = {"details": True, "return_full_text": False}
        assert greedy == {"do_sample": False, "max_new_tokens": 5, **fixed}
        grammar = {"type": "regex", "value": r"(ok|a\.b c)"}
        assert sampled == {"do_sample": True, "temperature": 0.7, "top_k": 3, "grammar": grammar, **fixed}
        for seen in server.posts:
            check_published(seen.body, "GenerateRequest", "tgi-openapi.json")

    def test_native_tokens_and_a_stop_string_across_them(self, client, server):
        server.play_tgi().script(native_stream("a", " EN", "D"))
        assert list(client.text_generation_stream("Hi").tokens()) == [
            Token(10, "a", -0.5),
            Token(11, " EN", -0.5),
            Token(12, "D", -0.5),
        ]
        assert list(client.text_generation_stream("Hi", stop="END")) == ["a", " "]
        assert "".join(client.text_generation_stream("Hi", stop="ENDING")) == "a END"

    def test_chat_gets_its_own_spelling_of_a_schema(self, client, server):
        server.play_tgi().script(says('{"name": "Ana", "age": 31}'))
        result = client.chat("Hi", response_format=Person)
        sent = server.posts[0].body["response_format"]
        assert (sent["type"], list(sent["value"]["properties"])) == ("json", ["name", "age"])
        assert result.meta.unenforced == ["maximum", "minimum"]

    @pytest.mark.parametrize(
        "setting", [{"n": 2}, {"top_k": 5}, {"presence_penalty": 1}, {"logit_bias": {1: 5}}]
    )
    def test_what_it_would_ignore_is_refused(self, client, server, setting):
        server.play_tgi()
        with pytest.raises(Unsupported, match=next(iter(setting))):
            client.chat("Hi", **setting)


class TestKnownHosts:
    """They are played by an in-process transport."""

    def route(self, model, response, **options):
        self.seen = []
        transport = httpx.MockTransport(lambda request: self.seen.append(request) or response)
        return Client(model, api_key="k", http_client=httpx.Client(transport=transport), **options)

    def test_chat(self):
        client = self.route("org/m:together", httpx.Response(200, json=completion("ok")))
        assert client.chat("Hi", top_p=0.5).text == "ok"
        assert [str(request.url) for request in self.seen] == [
            "https://router.huggingface.co/v1/chat/completions"
        ]
        assert b'"org/m:together"' in self.seen[0].content

    def test_text_generation_uses_the_provider_that_has_it(self):
        assert (
            self.route("org/m:cheapest", httpx.Response(200, json=CONTINUATION)).text_generation("Go").text
            == " on"
        )
        assert self.seen[0].url.path == "/featherless-ai/v1/completions"
        assert b'"org/m"' in self.seen[0].content

    @pytest.mark.parametrize(("model", "requests"), [("org/m", 1), ("org/m:groq", 0)])
    def test_text_generation_elsewhere_points_to_chat(self, model, requests):
        with pytest.raises(Unsupported, match=r"chat\(\)"):
            self.route(model, httpx.Response(404)).text_generation("Go")
        assert len(self.seen) == requests

    def test_openais_own_service_gets_the_newer_name_of_the_limit(self):
        self.route(
            "m", httpx.Response(200, json=completion("ok")), base_url="https://api.openai.com/v1"
        ).chat("Hi", max_tokens=5)
        assert b'"max_completion_tokens":5' in self.seen[0].content

    def test_the_retired_host_means_the_router(self):
        url = "https://api-inference.huggingface.co/models/org/m/v1/chat/completions"
        with pytest.warns(UserWarning, match="retired"):
            client = self.route(url, httpx.Response(200, json=completion("ok")))
        assert client.wait_until_ready().model == "org/m"
        assert self.seen[0].url.host == "router.huggingface.co"


class TestProbing:
    """Only a client that has found TGI takes the stop string out."""

    def ask(self, client, server):
        server.script(says("one END"))
        return client.chat("Hi", stop="END").text

    @pytest.mark.parametrize("failure", [document({}, 500), Answer([b'{"data": ['])])
    def test_a_transient_failure_after_a_cold_start(self, client, server, failure):
        answers = [server.play_tgi().pages["/v1/models"], failure]
        server.scale_to_zero(4).pages["/v1/models"] = lambda seen: answers.pop()
        del server.pages["/info"]
        assert self.ask(client, server) == "one "

    @pytest.mark.parametrize("status", [403, 404])
    def test_one_that_learnt_nothing_is_forgotten_when_the_call_fails_too(self, client, server, status):
        server.script(document({}, status)).pages["/v1/models"] = document({}, status)
        with pytest.raises((AuthError, NotFound)):
            client.chat("Hi", stop="END")
        assert self.ask(client, server.play_tgi()) == "one "

    def test_a_502_on_one_route_is_no_cold_start(self, client, server):
        server.play("someone", {}).pages["/api/version"] = document({}, 502)
        assert self.ask(client.with_options(cold_start_timeout=0), server) == "one END"

    @pytest.mark.all_modes
    def test_a_caller_does_not_wait_for_anothers_held_probe(self, connect, server):
        held, released = threading.Event(), threading.Event()
        server.pages["/v1/models"] = ASLEEP

        def answer(seen):
            held.set()
            released.wait(60)
            return says("up")

        server.script(answer)
        client = connect(server.url)
        with ThreadPoolExecutor() as pool:
            first = pool.submit(client.chat, "Hi")
            assert held.wait(60)
            with pytest.raises(ModelLoading):
                client.with_options(wait_for_model=False).chat("Hi")
            released.set()
            assert first.result().text == "up"


def test_a_wrapped_number_needs_its_closing_brace(client, server):
    server.script(streams('{"value": 1', "2}"), streams('{"value": 1', "2"))
    assert client.chat_stream("Hi", response_format=int).final().parsed == 12
    with pytest.raises(OutputInvalid):
        client.chat_stream("Hi", response_format=int).final()


def test_a_model_that_was_replaced_is_looked_up_again(connect, server):
    client = connect(base_url=server.url)
    server.pages["/v1/models"] = document({"data": [{"id": "old"}]})
    server.script(says("Hi"), document({"error": "No such model"}, 404), says("Hi"))
    client.chat("Hi")
    server.pages["/v1/models"] = document({"data": [{"id": "new"}]})
    with pytest.raises(NotFound):
        client.chat("Hi")
    client.chat("Hi")
    assert [seen.body["model"] for seen in server.posts] == ["old", "old", "new"]
