"""The gateway's metrics, defaults, fallbacks and traces."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hfclient import AsyncClient
from hfclient.testing import Failure, FakeEndpoint, Reply
from tests.server.helpers import (
    CHAT,
    COMPLETIONS,
    KEY,
    PET,
    constrained,
    error_message,
    http,
    post,
    wait_until,
)
from tests.support.parts import ROOT
from tests.support.served import served
from tests.support.telemetry import Collector


@pytest.fixture
def fake():
    with FakeEndpoint("vllm", model="own-model") as endpoint:
        yield endpoint


def scrape(url):
    response = http().get(f"{url}/metrics")
    assert response.headers["content-type"].startswith("text/plain")
    samples = (
        sample for family in text_string_to_metric_families(response.text) for sample in family.samples
    )
    return {(one.name.removeprefix("hfclient_"), *sorted(one.labels.values())): one.value for one in samples}


def test_metrics(fake):
    fake.script(Failure(500), "One two three", "Four five", Reply("Six seven", cut_after=1))
    with served(base_url=fake.url, config={"key": KEY}) as url:
        assert httpx.get(f"{url}/metrics").status_code == 401
        prompt = post(url, CHAT).json()["usage"]["prompt_tokens"]
        post(url, CHAT, stream=True), post(url, CHAT, stream=True), post(url, CHAT, max_tokens=0)
        http().get(f"{url}/PRIVATE")
        wait_until(lambda: scrape(url).get(("request_duration_seconds_count", CHAT)) == 4)
        wait_until(lambda: ("requests_total", "404", "other") in scrape(url))
        found = scrape(url)
    expected = {
        ("requests_total", CHAT, "200"): 3,
        ("requests_total", CHAT, "400"): 1,
        ("errors_total", "interrupted"): 1,
        ("tokens_total", "input"): 2 * prompt,
        ("tokens_total", "output"): 7,  # each whole answer has an end token
        ("waits_total", "passing"): 1,
        ("waits_total", "cold"): 0,
        ("time_to_first_token_seconds_count",): 2,
        ("requests_in_flight",): 0,
        ("ready",): 1,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert "PRIVATE" not in str(found)
    manual = (ROOT / "docs/serving.md").read_text(encoding="utf-8")
    names = {key[0].removesuffix("_count") for key in expected}
    assert [name for name in names if f"`hfclient_{name}`" not in manual] == []


def test_metrics_are_there_while_the_model_is_not(fake):
    with served(base_url=fake.cold_start(600).url, wait=False) as url:
        assert scrape(url)["ready",] == 0


def test_a_failed_upstream_is_not_the_callers_fault(fake):
    with served(base_url=fake.url) as url:
        fake.fail()
        response = post(url, CHAT)
    assert "failed to start" in error_message(response, 500)
    assert (response.json()["error"]["code"], response.headers["x-should-retry"]) == (
        "upstream_failed",
        "false",
    )


def test_defaults_fill_what_a_request_leaves_unset(fake):
    defaults = {
        "max_tokens": 70,
        "seed": 4,
        "stop": ["END"],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    with served(base_url=fake.url, defaults=defaults) as url:
        for path in (CHAT, COMPLETIONS, "/generate"):
            assert post(url, path).is_success
        assert post(url, CHAT, max_tokens=50, stop="x", **constrained(CHAT, PET)).is_success
    names = ("max_tokens", "seed", "stop")
    sent = [tuple(map(request.body.get, names)) for request in fake.requests]
    assert sent[:3] == [(70, 4, ["END"])] * 3
    assert sent[3][:2] == (50, 4)
    assert fake.requests[0].body["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_request_can_switch_a_default_off(fake):
    defaults = {"response_format": PET, "stop": "END", "top_logprobs": 2}
    with served(base_url=fake.url, defaults=defaults) as url:
        assert post(url, CHAT, response_format={"type": "text"}, stop=[], logprobs=False).is_success
        assert post(url, CHAT).is_success
    assert [bool(one.body.keys() & {*defaults, "logprobs"}) for one in fake.requests] == [False, True]


def test_a_fallback_that_comes_up_late_makes_it_healthy(fake):
    with FakeEndpoint().fail() as spare:
        fallback = AsyncClient(base_url=spare.url)
        with served(base_url=fake.fail().url, fallbacks=[fallback], wait=False) as url:
            wait_until(lambda: http().get(f"{url}/health").status_code == 500)
            spare.resume()
            wait_until(lambda: http().get(f"{url}/health").is_success)


@pytest.mark.parametrize("stream", [False, True])
def test_a_fallback_keeps_it_healthy_and_is_named_in_its_replies(fake, stream):
    with FakeEndpoint(model="spare-model") as spare:
        options = {"fallbacks": [AsyncClient(base_url=spare.url)], "fallback_after": 0}
        with served("own-model", base_url=fake.cold_start(600).url, **options) as url:
            assert '"model":"spare-model"' in post(url, CHAT, stream=stream).text
            assert http().get(f"{url}/v1/models").json()["data"][0]["id"] == "own-model"
            assert scrape(url)["waits_total", "fallback"] == 1
            fake.cold_start(0)
            wait_until(lambda: '"model":"own-model"' in post(url, CHAT, stream=stream).text)


def test_it_continues_the_callers_trace(fake, monkeypatch):
    otel, trace_id, span_id = Collector(monkeypatch), "ab" * 16, "cd" * 8
    with served(base_url=fake.url, instrument=True) as url:
        post(url, CHAT, headers={"traceparent": f"00-{trace_id}-{span_id}-01"}, stream=True)
        post(url, CHAT, headers={"traceparent": "nonsense"})
    first, second = otel.calls
    assert (first.context.trace_id, first.parent.span_id) == (int(trace_id, 16), int(span_id, 16))
    assert second.parent is None
