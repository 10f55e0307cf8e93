"""Bad requests, and what a request or a web page must not be able to do."""

import json
import random

import httpx
import pytest

from hfclient import AsyncClient, UsageError
from hfclient.server.config import Config
from hfclient.server.running import Server, check_auth_config
from tests.server.helpers import (
    BODIES,
    CHAT,
    COMPLETIONS,
    HI,
    KEY,
    PET,
    constrained,
    error_message,
    http,
    post,
    raw_post,
)
from tests.support.fake import says, streams


@pytest.mark.parametrize("path", BODIES)
def test_a_body_that_is_no_json_object(url, path):
    for body in (b"", b"{", b"[]", b"\xff", b'{"seed": NaN}', b"[" * 100_000, b'{"inputs": "\\ud800"}'):
        assert "JSON" in error_message(http().post(url + path, content=body), 400)


@pytest.mark.parametrize("path", BODIES)
def test_a_bad_schema(url, upstream, path):
    assert "not valid" in error_message(post(url, path, **constrained(path, {"type": "nothing"})), 400)
    assert not upstream.seen


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "required"),
        (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "content"),
        (CHAT, {"temprature": 1}, "'temperature'"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"temperature": 10**400}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"n": 10**9}, "128"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"guided_regex": "a"}, "guided_regex"),
        (CHAT, {"validation_retries": 99}, "validation_retries"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (COMPLETIONS, {"prompt": [1, 2]}, "prompt"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"echo": True, "logprobs": 1}, "echo"),
        ("/generate", {"inputs": None}, "inputs"),
        ("/generate", {"parameters": {"best_of": 2}}, "best_of"),
        ("/generate", {"parameters": {"grammar": {"type": "regex", "value": "("}}}, "pattern"),
    ],
)
def test_a_bad_field_is_named(url, upstream, path, fields, words):
    assert words in error_message(post(url, path, **fields), 400)
    assert not upstream.seen


def test_no_mangled_request_gets_a_5xx(local_url):
    tools = [{"type": "function", "function": {"name": "f", "parameters": PET}}]
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "tool_calls": [call]},
    ]
    shared = {
        "stop": ["x"],
        "seed": 1,
        "top_k": 3,
        "temperature": 0.5,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
    }
    openai = {**shared, "n": 1, "logit_bias": {"5": 1}, **constrained(CHAT, PET)}
    samples = {
        CHAT: {**openai, "messages": turns, "tools": tools, "tool_choice": {"function": {"name": "f"}}},
        COMPLETIONS: {**openai, "prompt": ["Hi"], "logprobs": 1},
        "/generate": {"inputs": "Hi", "parameters": {**shared, "grammar": {"type": "json", "value": PET}}},
    }
    odd = [None, True, -1, 0, 2**70, 1e308, "", "é\0", [], [[]], [None], {}, {"type": []}, {"$ref": "#"}]
    rng, statuses = random.Random(0), set()
    for _ in range(200):
        path = rng.choice(list(samples))
        body = node = json.loads(json.dumps(samples[path]))
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
                break
            node = node[key]
        node[key] = rng.choice(odd)
        if path != "/generate":
            body["max_tokens"] = 1
        elif isinstance(body["parameters"], dict):
            body["parameters"] |= {"max_new_tokens": 1, "details": True}
        else:
            continue
        response = http().post(local_url + path, json=body)
        assert response.status_code in (200, 400, 422), (body, response.text)
        statuses.add(response.status_code)
    assert statuses >= {200, 400}


@pytest.mark.parametrize("path", [CHAT, "/generate"])
def test_an_oversized_body(url, path):
    body = b" " * (Config.max_body + 1)
    assert "limit" in error_message(http().post(url + path, content=body), 413)
    assert "limit" in error_message(http().post(url + path, content=iter([body])), 413)
    with raw_post(url, path, b"{", length=10**12) as connection:  # refused before it is sent
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_an_unknown_route(url):
    for path in ("/v1/moderations", "/embed"):
        assert CHAT in error_message(http().post(url + path), 404)


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [("GET", "/generate", "POST"), ("PUT", CHAT, "POST"), ("POST", "/v1/models/", "GET, HEAD")],
)
def test_a_wrong_method(url, method, path, allowed):
    response = http().request(method, url + path)
    assert error_message(response, 405) == f"{path.rstrip('/')} takes {allowed}."
    assert (response.headers["allow"], response.headers["x-content-type-options"]) == (allowed, "nosniff")


def test_a_trailing_slash_is_not_redirected(url, upstream):
    upstream.script(says("Hi"))
    assert http().post(f"{url}{CHAT}/", json=BODIES[CHAT]).status_code == 200
    assert http().get(f"{url}/health//").status_code == 200


def test_the_origin_is_checked_before_the_key_and_the_key_before_the_route(local_url):
    wrong_key = {"Authorization": "Bearer wrong"}
    error_message(http().get(f"{local_url}/nowhere", headers={**wrong_key, "Origin": "null"}), 403)
    error_message(http().get(f"{local_url}/nowhere", headers=wrong_key), 401)


def test_the_key(local_url):
    for given in (None, "Bearer", "Bearer wrong", f"Basic {KEY}", f"Bearer {KEY}x", "Bearer é".encode()):
        for path in (*BODIES, "/v1/models", "/info", "/health"):
            request = httpx.Request(
                "POST" if path in BODIES else "GET",
                local_url + path,
                headers={"Authorization": given} if given else {},
            )
            response = http().send(request)
            assert response.is_success if path == "/health" else KEY not in error_message(response, 401)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_another_address_needs_a_key_or_no_auth(address):
    with pytest.raises(UsageError, match="--no-auth"):
        check_auth_config(Config(), address)
    check_auth_config(Config(key="k"), address)
    check_auth_config(Config(no_auth=True), address)


@pytest.mark.parametrize("settings", [{"key": ""}, {"key": "a b"}, {"key": "k", "no_auth": True}])
def test_a_malformed_or_contradicted_key(settings):
    with pytest.raises(UsageError, match="key"):
        Server(AsyncClient("m"), Config(port=0, **settings))


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1", "Content-Type": "text/plain"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "page.example", "Origin": "http://page.example"},  # DNS rebinding
        {"Host": "localhost.page.example"},
        {"Host": "127.0.0.1.page.example:80"},
        {"Host": "page.example@localhost"},
    ],
)
def test_a_web_page_is_kept_out(url, upstream, headers):
    for response in (
        post(url, CHAT, headers),
        http().get(f"{url}/info", headers=headers),
        http().options(url + CHAT, headers={**headers, "Access-Control-Request-Method": "POST"}),
    ):
        error_message(response, 403)
        assert not any(name.startswith("access-control") for name in response.headers)
    assert not upstream.seen


def test_allowed_host_names(gateway, local_url):
    url = gateway(config={"allowed_hosts": ("LLM",)})
    for host in ("localhost:1", "LOCALHOST.", "[::1]:80", "192.0.2.1", "llm:8080"):
        assert http().get(f"{url}/health", headers={"Host": host}).is_success
    assert http().get(f"{local_url}/info", headers={"Host": "behind.a.proxy.example"}).is_success
    error_message(http().get(f"{local_url}/info", headers={"Origin": "https://page.example"}), 403)


def test_only_declared_fields_reach_the_upstream(url, upstream):
    upstream.script(says("Hi"))
    post(url, CHAT)  # after an earlier test's error, the shared gateway detects its upstream again
    upstream.seen.clear()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    turn = {"role": "user", "content": [{**image, "video_url": "x"}], "images": ["x"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": PET}}
    fields = {"model": f"{upstream.url}/other", "messages": [turn], "tools": [{**tool, "server_url": "x"}]}
    response = post(
        url, CHAT, {"X-HF-Bill-To": "x"}, **fields, chat_template_kwargs={"enable_thinking": False}
    )
    assert response.json()["model"] == "org/m"
    (seen,) = upstream.seen
    assert (seen.path, seen.headers["X-HF-Bill-To"]) == (CHAT, None)
    assert seen.body == {
        "model": "org/m",
        "stream": False,
        "messages": [{"role": "user", "content": [image]}],
        "tools": [{"type": "function", "function": tool["function"] | {"strict": True}}],
        "chat_template_kwargs": {"enable_thinking": False},
    }


def test_a_request_can_name_no_address_file_or_template(url, upstream, tmp_path):
    upstream.script(streams("{}"))
    (file := tmp_path / "schema.json").write_text("{}")
    attempts = [(CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}})]
    for place in (f"{upstream.url}/elsewhere", file.as_uri(), str(file)):
        parts = [
            {"type": "image_url", "image_url": {"url": place}},
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,\n{place}"}},
            {"type": "image_url", "image_url": place},
            {"type": "video_url", "video_url": {"url": place}},
            {"type": "input_audio", "input_audio": {"data": place, "format": "wav"}},
        ]
        schemas = [
            {"$ref": place},
            {"type": "object", "properties": {"a": {"$dynamicRef": place}}},
            {"type": "object", "x-extra": [{"$ref": place}]},
            {"$id": place, "type": "object", "properties": {"a": {"$ref": place}}},
        ]
        attempts += [(CHAT, {"messages": [{**HI[0], "content": [part]}]}) for part in parts]
        attempts += [(CHAT, {"tools": [{"function": {"name": "f", "parameters": one}}]}) for one in schemas]
        attempts += [(CHAT, constrained(CHAT, one)) for one in schemas]
        attempts += [("/", constrained("/", json.dumps(one))) for one in schemas]
        attempts += [(CHAT, {name: place}) for name in ("base_url", "chat_template", "lora_path", "api_key")]
        attempts += [(CHAT, {"extra_body": {"model": place}}), ("/", {"parameters": {"adapter_id": place}})]
    attempts += [(CHAT, {"structured_outputs": {"grammar": "%import .schema.RULE\nstart: RULE"}})]
    for path, fields in attempts:
        error_message(post(url, path, **fields), 400)
    assert not upstream.seen


def test_naming_another_model_loads_nothing(local_url, folder, tmp_path):
    assert post(local_url, CHAT, model=str(tmp_path), max_tokens=1).json()["model"] == str(folder)
