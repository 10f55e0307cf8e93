"""`defaults=`, `with_options(model=)` and `from_env()`."""

import pickle

import pytest

import hfclient as hf
from hfclient.testing import Failure, FakeEndpoint
from tests.support.fake import says
from tests.support.parts import Person

ANA = {"name": "Ana", "age": 31}


def weather(city: str):
    """The weather."""


@pytest.fixture
def fake():
    with FakeEndpoint("vllm") as endpoint:
        yield endpoint


def sent(fake, *names):
    return tuple(fake.requests[-1].body.get(name) for name in names)


@pytest.mark.all_modes
def test_defaults_reach_every_kind_of_call(connect, fake):
    client = connect("m", base_url=fake.url, defaults={"temperature": 0.3, "max_new_tokens": 9})
    client.chat("Hi"), client.text_generation("Hi"), list(client.batch(["Hi"], progress=False))
    client.chat_stream("Hi").final(), client.text_generation_stream("Hi").final()
    assert [(one.body["temperature"], one.body["max_tokens"]) for one in fake.requests] == [(0.3, 9)] * 5


def test_a_call_wins_under_any_name_unless_it_is_none(fake):
    client = fake.client("m", defaults={"temperature": 0.3, "max_tokens": 9, "stop": "x", "seed": 4})
    client.chat("Hi", temperature=0, max_completion_tokens=5, stop=[], seed=None)
    assert sent(fake, "temperature", "max_tokens", "stop", "seed") == (0, 5, None, 4)
    with pytest.raises(hf.UsageError, match="one setting"):
        client.chat("Hi", max_tokens=1, max_new_tokens=1)
    with pytest.raises(TypeError, match="'temperature'"):
        client.chat("Hi", temprature=1)


def test_dicts_are_merged_and_copied(fake):
    defaults = {"extra_body": {"a": [1], "b": 2}}
    client = fake.client("m", defaults=defaults)
    defaults["extra_body"]["a"].append(2)
    client.chat("Hi", extra_body={"b": 3})
    assert sent(fake, "a", "b") == ([1], 3)
    client.chat("Hi")
    assert sent(fake, "a", "b") == ([1], 2)


def test_with_options_adds_and_takes_away(fake):
    client = fake.client("m", defaults={"temperature": 0.3, "max_tokens": 9, "seed": 4})
    client.with_options(defaults={"max_new_tokens": 5, "seed": None}).with_options(timeout=9).chat("Hi")
    assert sent(fake, "temperature", "max_tokens", "seed") == (0.3, 5, None)
    client.chat("Hi")
    assert sent(fake, "max_tokens", "seed") == (9, 4)


def test_a_method_skips_the_defaults_that_it_cannot_take(fake):
    defaults = {"tools": [weather], "tool_choice": "none", "validation_retries": 1, "top_logprobs": 2}
    client = fake.client("m", defaults=defaults | {"chat_template_kwargs": {"enable_thinking": False}})
    client.text_generation("Hi", logprobs=False)
    assert sent(fake, "tools", "logprobs", "chat_template_kwargs") == (None, None, None)
    client.chat_stream("Hi").final()
    assert sent(fake, "tool_choice", "top_logprobs") == ("none", 2)


def test_a_format_examples_and_retries(fake):
    examples = iter([("Ana is 31.", ANA)])
    client = fake.client("m", defaults={"grammar": Person, "examples": examples, "validation_retries": 1})
    for _ in range(2):
        fake.script("No JSON", ANA)
        assert client.chat("Hi").parsed == Person(**ANA)
        assert fake.requests[-1].body["messages"][0]["content"] == "Ana is 31."
    fake.script("5")
    assert client.chat("Hi", response_format=int, examples=[]).parsed == 5


def test_a_checkpoint_knows_a_default_as_it_does_a_keyword(fake, tmp_path):
    def resumed(client, **params):
        return next(client.batch(["Hi"], checkpoint=tmp_path / "c", progress=False, **params)).resumed

    assert not resumed(fake.client("m"), temperature=0.3)
    assert resumed(fake.client("m", defaults={"temperature": 0.3}))
    for other in (fake.client("m", defaults={"temperature": 0.4}), fake.client("m").with_options(model="n")):
        with pytest.raises(hf.UsageError, match="was made with"):
            resumed(other)


def test_a_fallbacks_defaults_fill_what_is_unset(fake):
    spare = fake.client("b", defaults={"max_tokens": 7, "temperature": 1, "n": 2, "extra_body": {"a": 1}})
    first = FakeEndpoint().script(Failure(500), repeat=True)
    first.client("a", fallbacks=[spare], defaults={"temperature": 0.3}).chat("Hi")
    assert sent(fake, "max_tokens", "temperature", "n", "a") == (7, 0.3, None, 1)
    assert sent(first, "max_tokens", "a") == (None, None)


@pytest.mark.parametrize(
    ("defaults", "kind", "words"),
    [
        ({"temprature": 1}, TypeError, "'temperature'"),
        ({"timeout": 1}, TypeError, "with_options"),
        ({"temperature": -1}, hf.UsageError, "at least 0"),
        ({"on_limit": "stop"}, hf.UsageError, "on_limit"),
        ({"max_tokens": 1, "max_new_tokens": 2}, hf.UsageError, "one setting"),
        ("temperature=0", hf.UsageError, "dict"),
    ],
)
def test_bad_defaults_raise_at_once(defaults, kind, words):
    with pytest.raises(kind, match=words):
        hf.Client("org/m", defaults=defaults)
    with pytest.raises(kind, match=words):
        hf.Client("org/m").with_options(defaults=defaults)


@pytest.mark.all_modes
def test_another_model_shares_the_connection(connect, fake):
    client = connect(fake.url)
    other = client.with_options(model="n")
    assert [one.chat("Hi").meta.answered_by for one in (other, client)] == [f"n at {fake.url}", fake.url]
    assert [request.body["model"] for request in fake.requests] == ["n", "fake-model"]
    assert len({request.port for request in fake.requests}) == 1
    other.close()
    client.chat("Hi")
    client.close()
    with pytest.raises(hf.UsageError, match="closed"):
        other.chat("Hi")


def test_another_model_is_detected_once_and_survives_pickling(connect, server):
    client = connect(server.play_tgi().script(says("Hi")).url, defaults={"seed": 4})
    for _ in range(3):
        client.with_options(model="n").chat("Hi")
    assert [seen.path for seen in server.seen].count("/v1/models") == 1
    with pickle.loads(pickle.dumps(client.with_options(model="n"))) as copy:
        copy.chat("Hi")
    assert (server.posts[-1].body["model"], server.posts[-1].body["seed"]) == ("n", 4)


def test_switching_again_and_again_builds_no_tower(fake):
    client = fake.client("m")
    for number in range(1200):
        client = client.with_options(model=str(number % 2))
    assert client.chat("Hi").model == "1"


def test_one_models_cold_start_diverts_no_other(fake):
    fake.script(lambda request: Failure(503) if request.body["model"] == "a" else "own", repeat=True)
    client = fake.client("a", fallbacks=[FakeEndpoint().script("spare").client()], fallback_after=0)
    assert [one.chat("Hi").text for one in (client, client.with_options(model="b"))] == ["spare", "own"]


@pytest.mark.parametrize(("backend", "model"), [("local", "org/n"), ("remote", "http://a"), ("remote", " ")])
def test_models_that_cannot_be_switched_to(backend, model):
    with pytest.raises(hf.UsageError):
        hf.Client("org/m", backend=backend).with_options(model=model)


@pytest.fixture
def env(monkeypatch):
    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"HFCLIENT_{name.upper()}", value)

    return set_variables


def test_from_env(env, fake):
    env(model="org/m", base_url=f" {fake.url}\n", api_key="the-key\n", backend="")
    with hf.Client.from_env(defaults={"seed": 4}, model=None) as client:
        client.chat("Hi")
    assert sent(fake, "model", "seed") == ("org/m", 4)
    assert fake.requests[0].headers["authorization"] == "Bearer the-key"
    with hf.Client.from_env(token="other") as client:
        client.chat("Hi")
    assert fake.requests[1].headers["authorization"] == "Bearer other"
    assert repr(hf.Client("org/n")) == "<Client org/n at https://router.huggingface.co>"


@pytest.mark.parametrize(
    ("variables", "overrides", "shown"),
    [
        ({"model": "m", "base_url": "http://a"}, {"model": "n"}, "n at http://a"),
        ({"base_url": "http://a, http://b,"}, {}, "http://a and 1 more replica"),
        ({"base_url": "http://a/v1?x=1,2"}, {}, "http://a"),
        ({"base_url": "http://a"}, {"model": "http://b"}, "http://b"),
        ({"model": "http://a"}, {"base_url": "http://b"}, "http://b"),
        ({"base_url": "http://a"}, {"endpoint": "acme/llama"}, "acme/llama"),
        ({"model": "m", "backend": "Local", "base_url": "http://a"}, {}, "m in this process"),
        ({"model": "m", "base_url": "http://a"}, {"backend": "local"}, "m in this process"),
        ({"model": "m", "backend": "local"}, {"base_url": "http://b"}, "m at http://b"),
    ],
)
def test_arguments_win_over_variables(env, variables, overrides, shown):
    env(**variables)
    assert repr(hf.AsyncClient.from_env(**overrides)) == f"<AsyncClient {shown}>"


def test_an_endpoints_key_is_not_the_hubs(env):
    env(model="m", backend="local", api_key="for-the-endpoint")
    assert b"for-the-endpoint" not in pickle.dumps(hf.Client.from_env())


@pytest.mark.parametrize(
    ("variables", "words"), [({"backend": "gpu"}, "HFCLIENT_BACKEND"), ({}, "HFCLIENT_MODEL")]
)
def test_bad_variables(env, variables, words):
    env(**variables)
    with pytest.raises(hf.UsageError, match=words):
        hf.Client.from_env()
