"""Endpoints by name, replicas, fallbacks, limits and the environment, as options."""

import json
import re

import httpx
import pytest

from hfclient.backends.http import management
from hfclient.testing import Failure, FakeEndpoint
from tests.cli.support import only_line, started
from tests.support.fake import Answer
from tests.support.servers import reserved_port, wait_for
from tests.support.telemetry import Collector

BY_NAME = ["--endpoint", "acme/llama", "--api-key", "the-key"]


@pytest.fixture
def fake(monkeypatch):
    with FakeEndpoint(endpoint="acme/llama") as endpoint:
        monkeypatch.setattr(management, "API_URL", endpoint.url)
        yield endpoint.script("own", repeat=True)


@pytest.fixture
def spare():
    with FakeEndpoint(model="spare-model") as endpoint:
        yield endpoint.script("spare", repeat=True)


def test_wait_shows_the_state_and_fails_with_the_endpoints_message(hfclient, fake):
    fake.cold_start(1).fail("CUDA out of memory")
    result = hfclient("wait", *BY_NAME)
    assert result.exit_code == 3
    assert re.search(r"acme/llama is \w+, with 0 of \d replicas ready", result.stderr)
    assert "EndpointFailed: The endpoint acme/llama failed to start: CUDA out of memory." in result.stderr


@pytest.mark.parametrize("command", [["wait"], ["wait", "-m", "m"], ["chat", "Hi"]])
def test_a_failed_endpoint_by_its_url(hfclient, fake, command):
    assert "EndpointFailed" in only_line(hfclient(*command, "--base-url", fake.fail().url), 3)


def test_404_to_everything_fails_wait(hfclient, server):
    server.script(Answer([], 404))
    assert "Check the model's name and --base-url" in only_line(hfclient("wait", "--base-url", server.url), 4)


def test_resume_paused(hfclient, fake):
    fake.pause()
    assert "--resume-paused" in only_line(hfclient("chat", *BY_NAME, "Hi"), 3)
    assert hfclient("chat", *BY_NAME, "--resume-paused", "Hi").stdout == "own\n"


def test_a_failed_endpoint_stops_a_batch(hfclient, fake, tmp_path):
    (tmp_path / "in.txt").write_text("Hi\n" * 200)
    options = ["--base-url", fake.fail().url, "-m", "m", "--concurrency", 2]
    assert "EndpointFailed" in only_line(hfclient("batch", "in.txt", "-o", "out.jsonl", *options), 3)
    assert len(fake.requests) <= 2


def test_replicas(hfclient, fake):
    with reserved_port() as port:
        urls = f"http://127.0.0.1:{port},{fake.url}"
        assert hfclient("chat", "--base-url", urls, "--max-retries", 0, "Hi").stdout == "own\n"


@pytest.mark.parametrize("command", ["chat", "generate"])
def test_a_fallback_answers_with_a_key_of_its_own(hfclient, fake, spare, monkeypatch, command):
    fake.cold_start(600)
    monkeypatch.setenv("HFCLIENT_API_KEY", "the-first-key")
    options = ["--base-url", fake.url, "--fallback-base-url", spare.url, "--fallback-after", 0]
    assert hfclient(command, *options, "Hi").stdout == "spare\n"
    monkeypatch.setenv("HFCLIENT_FALLBACK_KEY", "the-second-key")
    hfclient(command, *options, "Hi")
    assert [one.headers.get("authorization") for one in spare.requests] == [None, "Bearer the-second-key"]


def test_a_local_fallback_answers_a_batch(hfclient, fake, small_folder, tmp_path):
    (tmp_path / "in.txt").write_text("Hi\nHo\n")
    options = ["--base-url", fake.cold_start(600).url, "-m", "m", "--max-tokens", 2]
    fallback = ["--fallback-local", "--fallback-model", small_folder, "--fallback-after", 0]
    result = hfclient("batch", "in.txt", "-o", "out.jsonl", *options, *fallback)
    assert "2 of 2 rows answered" in result.stderr


@pytest.mark.parametrize("flag", ["--requests-per-minute", "--tokens-per-minute"])
def test_rate_limits(hfclient, fake, flag):
    fake.script(Failure(429))
    result = hfclient("chat", "--base-url", fake.url, flag, 0.001, "--deadline", 3, "Hi")
    assert (result.exit_code, len(fake.requests)) == (3, 1)
    assert result.stderr.endswith("Raise --deadline, or the rate limit.\n")


def test_instrument(hfclient, fake, monkeypatch):
    assert "no SDK" in hfclient("chat", "--base-url", fake.url, "--instrument", "Hi").stderr
    otel = Collector(monkeypatch)
    assert hfclient("chat", "--base-url", fake.url, "--instrument", "Hi").stderr == ""
    assert len(otel.calls) == 1


def test_the_variables_and_the_flags_that_win(hfclient, fake, spare, monkeypatch):
    for name, value in {"MODEL": "spare-model", "BASE_URL": fake.url, "API_KEY": "the-key"}.items():
        monkeypatch.setenv(f"HFCLIENT_{name}", value)
    assert hfclient("chat", "Hi").stdout == "own\n"
    request = fake.requests[-1]
    assert (request.body["model"], request.headers["authorization"]) == ("spare-model", "Bearer the-key")
    monkeypatch.setenv("HFCLIENT_BACKEND", "local")
    assert hfclient("chat", "--base-url", spare.url, "Hi").stdout == "spare\n"


def test_the_local_backend_from_the_variables(hfclient, small_folder, monkeypatch):
    for name, value in {"MODEL": small_folder, "BASE_URL": "http://127.0.0.1:1", "BACKEND": "local"}.items():
        monkeypatch.setenv(f"HFCLIENT_{name}", str(value))
    assert "(local " in hfclient("wait").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("chat --endpoint llama Hi", "namespace/name"),
        ("chat --endpoint http://a Hi", "as --base-url"),
        ("chat -m m --resume-paused Hi", "Pass --endpoint"),
        ("chat -m m --local --endpoint a/b Hi", "--local"),
        ("chat -m m --fallback-after 1 Hi", "--fallback-model"),
        ("chat -m m --fallback-local Hi", "--fallback-model"),
        ("chat -m m --requests-per-minute 0 Hi", "--requests-per-minute must be"),
        ("wait -m m --fallback-model n", "No such option"),
        ("serve -m m --defaults [1]", "JSON object"),
        ('serve -m m --defaults {"temprature":1}', "'temperature'"),
        ('serve -m m --defaults {"n":2}', "n cannot"),
    ],
)
def test_bad_options(hfclient, arguments, words):
    assert words in only_line(hfclient(*arguments.split()), 2)


def test_the_gateway_takes_them(fake, spare):
    options = [
        "--base-url",
        fake.cold_start(600).url,
        "--fallback-base-url",
        spare.url,
        "--fallback-after",
        0,
    ]
    with started("serve", "--port", 0, *options, "--defaults", json.dumps({"seed": 4}), text=True) as process:
        url = wait_for(process.stderr.readline().split()[-1])
        reply = httpx.post(f"{url}/v1/completions", json={"prompt": "Hi"}, timeout=60).json()
        process.terminate()
        assert process.wait(60) == 0
    assert (reply["choices"][0]["text"], spare.requests[-1].body["seed"]) == ("spare", 4)
