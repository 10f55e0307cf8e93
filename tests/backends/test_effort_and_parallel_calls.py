"""`reasoning_effort` and `parallel_tool_calls`, in each server's spelling."""

import pytest

from hfclient import BadRequest, Client, OutputInvalid, Unsupported, UsageError
from hfclient.testing import FakeEndpoint, Reply
from tests.support.fake import document, says
from tests.support.parts import ROOT, check_published, weather, weather_lessons
from tests.support.servers import llama_server, wait_for

OSLO, LIMA = ("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})
ONE_CALL = {"tools": [weather], "parallel_tool_calls": False}


def variables(effort):
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}


def spelling(body):
    return body.get("reasoning_effort"), body.get("chat_template_kwargs")


@pytest.mark.parametrize("effort", ["none", "low"])
@pytest.mark.parametrize(
    ("dialect", "has_field", "has_variables"),
    [
        ("openai", True, False),
        ("router", True, False),
        ("ollama", True, False),
        ("hfclient", True, False),
        ("vllm", True, True),
        ("sglang", True, True),
        ("llamacpp", True, True),
        ("transformers", False, True),
    ],
)
def test_each_servers_spelling_of_an_effort(connect, server, dialect, has_field, has_variables, effort):
    server.script(says("Hi"))
    connect("m", base_url=server.url, dialect=dialect).chat("Hi", reasoning_effort=effort)
    expected = (effort if has_field else None, variables(effort) if has_variables else None)
    assert spelling(server.posts[-1].body) == expected


def test_a_recent_vllm_gets_no_variables_which_it_may_refuse(client, server):
    server.play("vllm", {"/version": {"version": "0.33.0"}}).script(says("Hi"))
    client.chat("Hi", reasoning_effort="none")
    assert spelling(server.posts[0].body) == ("none", None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"chat_template_kwargs": {"thinking": False}},
            ("low", {"reasoning_effort": "low", "thinking": False}),
        ),
        ({"extra_body": {"chat_template_kwargs": {"a": 1}}}, ("low", variables("low") | {"a": 1})),
        ({"extra_body": {"reasoning_effort": "ultra"}}, ("ultra", variables("ultra"))),
    ],
)
def test_the_callers_own_fields_win(connect, server, options, expected):
    server.script(says("Hi"))
    client = connect("m", base_url=server.url, dialect="sglang", defaults={"reasoning_effort": "low"})
    client.chat("Hi", **options)
    assert spelling(server.posts[0].body) == expected


def test_extra_body_alone_is_sent_as_it_is(connect, server):
    server.script(Reply(tool_calls=[OSLO, LIMA]))
    fields = {"reasoning_effort": "default", "parallel_tool_calls": False}
    result = connect("m", base_url=server.url, dialect="ollama").chat(
        "Hi", tools=[weather], extra_body=fields
    )
    assert len(result.tool_calls) == 2
    assert fields.items() <= server.posts[-1].body.items()


def test_tgi_cannot_take_an_effort(client, server):
    server.play_tgi()
    with pytest.raises(Unsupported, match="reasoning_effort"):
        client.chat("Hi", reasoning_effort="low")


@pytest.mark.parametrize("dialect", ["openai", "vllm"])
def test_an_effort_that_the_model_refuses_is_not_dropped(connect, server, dialect):
    server.script(document({"error": "reasoning_effort='minimal' is not supported by Harmony."}, 400), "Hi")
    with pytest.raises(BadRequest, match="Harmony"):
        connect("m", base_url=server.url, dialect=dialect).chat("Hi", reasoning_effort="minimal")


def test_an_old_engine_is_spared_only_the_levels_that_it_lacks(connect, server):
    fault = {"loc": ["body", "reasoning_effort"], "msg": "Input should be 'low', 'medium' or 'high'"}
    server.script(document({"detail": [fault]}, 400), says("Hi"))
    client = connect("m", base_url=server.url, dialect="vllm")
    for effort in ("none", "high"):
        client.chat("Hi", reasoning_effort=effort)
    sent = [spelling(post.body) for post in server.posts[1:]]
    assert sent == [(None, variables("none")), ("high", variables("high"))]


def test_reasoning_that_was_switched_off_is_a_warning(client, server):
    server.script(Reply("Hi", reasoning="Hm."))
    with pytest.warns(UserWarning, match="reasoned despite"):
        assert client.chat_stream("Hi", reasoning_effort="none").final().text == "Hi"


@pytest.mark.parametrize(
    ("template", "outcome"), [("{{ messages }}", "has no effect"), ("{{ enable_thinking }}", "only switches")]
)
def test_llama_cpp_shows_a_template_that_has_no_levels(client, server, template, outcome):
    server.play("llamacpp", {"/props": {"chat_template": template}}).script(says("Hi"))
    with pytest.warns(UserWarning, match=outcome):
        client.chat("Hi", reasoning_effort="high")


@pytest.mark.all_modes
def test_a_second_call_is_invalid_and_asked_again(client, server):
    server.script(*[Reply(tool_calls=[OSLO, LIMA])] * 3, Reply(tool_calls=[OSLO]))
    for ask in (client.chat, lambda *given, **options: client.chat_stream(*given, **options).final()):
        with pytest.raises(OutputInvalid, match="2 tool calls") as caught:
            ask("Hi", **ONE_CALL)
        assert caught.value.errors[0]["type"] == "tool_count"
    assert len(client.chat("Hi", validation_retries=1, **ONE_CALL).tool_calls) == 1
    assert server.posts[0].body["parallel_tool_calls"] is False
    check_published(server.posts[0].body, "CreateChatCompletionRequest")


@pytest.mark.parametrize(
    ("dialect", "is_sent", "is_enforced"),
    [
        *((name, True, True) for name in ("vllm", "sglang")),
        ("llamacpp", True, False),
        *((name, False, False) for name in ("ollama", "transformers")),
        ("tgi", False, True),
    ],
)
def test_which_servers_hold_a_model_to_one_call(dialect, is_sent, is_enforced):
    with FakeEndpoint(dialect) as fake, fake.script(Reply(tool_calls=[OSLO])).client() as client:
        result = client.chat("Hi", **ONE_CALL)
    assert ("parallel_tool_calls" in fake.requests[-1].body) == is_sent
    assert ("parallel_tool_calls" not in result.meta.unenforced) == is_enforced


def test_a_provider_that_refuses_the_field_is_still_held_to_it(client, server):
    refusal = document({"error": "Unsupported parameter: 'parallel_tool_calls'"}, 400)
    server.script(refusal, Reply(tool_calls=[OSLO, LIMA]))
    with pytest.raises(OutputInvalid, match="could not enforce parallel_tool_calls"):
        client.chat("Hi", **ONE_CALL)


def test_defaults_go_only_where_they_apply(connect, server):
    server.script("Hi")
    defaults = {"reasoning_effort": "low", "parallel_tool_calls": False}
    client = connect("m", base_url=server.url, defaults=defaults)
    client.text_generation("Hi")
    client.chat("Hi")
    client.chat("Hi", tools=[weather])
    client.chat("Hi", extra_body={"tools": [{"type": "function", "function": {"name": "own"}}]})
    client.chat("Hi", tools=[weather], reasoning_effort="high", parallel_tool_calls=True)
    sent = [tuple(map(post.body.get, defaults)) for post in server.posts]
    assert sent == [(None, None), ("low", None), ("low", False), ("low", False), ("high", True)]


def test_a_fallback_gets_its_own_spelling(connect, server):
    with FakeEndpoint("transformers") as spare, spare.script("Hi").client() as fallback:
        client = connect("m", base_url=server.url, max_retries=0, fallbacks=[fallback])
        assert client.chat("Hi", reasoning_effort="none").text == "Hi"
    assert spelling(server.posts[0].body) == ("none", None)
    assert spelling(spare.requests[-1].body) == (None, variables("none"))


def test_a_fallback_has_its_own_default_effort(connect, server):
    spare = FakeEndpoint()
    fallback = spare.client("m", defaults={"reasoning_effort": "low"})
    client = connect("m", base_url=server.url, max_retries=0, fallbacks=[fallback])
    client.chat("Hi")
    client.chat("Hi", reasoning_effort="high")
    client.text_generation("Hi")
    assert [one.body.get("reasoning_effort") for one in spare.requests] == ["low", "high", None]


@pytest.mark.parametrize("setting", [{"reasoning_effort": "low"}, {"parallel_tool_calls": False}])
def test_a_checkpoint_knows_the_setting(client, server, tmp_path, setting):
    server.script("Hi")
    options = {"tools": [weather], "checkpoint": tmp_path / "job"}
    list(client.batch(["Hi"], **options))
    list(client.batch(["Hi"], **options, **dict.fromkeys(setting)))
    assert len(server.posts) == 1
    with pytest.raises(UsageError, match=next(iter(setting))):
        list(client.batch(["Hi"], **options, **setting))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        *(
            ("chat", {"reasoning_effort": bad}, "one of none,")
            for bad in ("hgih", "LOW", "", 1, False, ["low"])
        ),
        *(("chat", {"parallel_tool_calls": bad}, "True or False") for bad in ("false", 0)),
        ("text_generation", {"reasoning_effort": "none"}, "Drop reasoning_effort"),
        ("text_generation", {"parallel_tool_calls": False}, "Drop parallel_tool_calls"),
    ],
)
def test_bad_settings(method, options, message):
    with pytest.raises(UsageError, match=message):
        getattr(Client("org/m"), f"{method}_stream")("Hi", **options)


@pytest.mark.servers
def test_on_a_real_llama_server(connect, tmp_path):
    # The prompt's length shows which variables reached the template.
    effort = "{{ 'a ' * 9 if reasoning_effort == 'high' }}{{ 'a ' * 3 if enable_thinking is false }}"
    template = tmp_path / "template.jinja"
    template.write_text(effort + (ROOT / "tests" / "data" / "tools.jinja").read_text())
    with llama_server(tmp_path / "server.log", "--chat-template-file", template) as url:
        client = connect(wait_for(url), defaults={"temperature": 0})
        low, none, high = (
            client.chat("Hi", reasoning_effort=level, max_tokens=1).usage.prompt_tokens
            for level in ("low", "none", "high")
        )
        assert low < none < high
        with pytest.raises(OutputInvalid, match="2 tool calls.*could not enforce parallel_tool_calls"):
            ask_for_one_call(client)


def test_on_a_real_vllm(connect, vllm_url):
    client = connect(vllm_url, defaults={"temperature": 0, "reasoning_effort": "none"})
    assert len(ask_for_one_call(client).tool_calls) == 1


def test_on_a_real_ollama(connect, ollama_url):
    client = connect("smol", base_url=ollama_url, defaults={"max_tokens": 1})
    assert client.chat("Hi", reasoning_effort="none").reasoning is None
    with pytest.raises(BadRequest, match="does not support thinking"):
        client.chat("Hi", reasoning_effort="low")


def ask_for_one_call(client):
    """After a history in which each turn of the model has two calls."""
    history = []
    for turn in weather_lessons():
        if turn["role"] == "assistant":
            turn["tool_calls"].append(turn["tool_calls"][0] | {"id": "again"})
        history.append(turn)
        if turn["role"] == "tool":
            history.append(turn | {"tool_call_id": "again"})
    return client.chat(history, tool_choice="required", max_tokens=120, **ONE_CALL)
