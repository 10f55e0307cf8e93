"""A dedicated endpoint's state: by name through the management API, and by what its URL answers."""

import json
import logging
import pickle
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import httpx
import huggingface_hub.constants
import huggingface_hub.errors
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hfclient as hf
from hfclient.backends.http import management
from hfclient.testing import Failure, FakeEndpoint
from tests.support.fake import Answer, document, says

NAME = "acme/llama"
SECRET = "fake-endpoint-secret"
IN_ERROR = document({"error": "Bad Request: Your endpoint is in error", "code": "BAD_REQUEST"}, 400)


@pytest.fixture
def fake():
    with FakeEndpoint("tgi", endpoint=NAME, api_key="hf_the_key") as endpoint:
        yield endpoint


@pytest.fixture
def on_its_port(fake, connect, monkeypatch):
    """Makes clients that reach the fake over real sockets, and wait in real time."""
    monkeypatch.setattr(management, "API_URL", fake.url)
    return lambda **options: connect(endpoint=NAME, api_key="hf_the_key", **options)


class Api:
    """Stands between a client and the fake, to record the management API's requests and edit its replies."""

    def __init__(self, fake, edit=lambda request, body: None):
        self.fake, self.edit, self.seen = fake, edit, []

    def __call__(self, request):
        if request.url.host != "api.endpoints.huggingface.cloud":
            return self.fake.transport.handle_request(request)
        self.seen.append(request)
        response = self.fake.transport.handle_request(request)
        body = json.loads(response.read())
        return self.edit(request, body) or httpx.Response(response.status_code, json=body)

    def client(self, **options):
        return self.fake.client(http_client=httpx.Client(transport=httpx.MockTransport(self)), **options)


def resumes(fake):
    return [request for request in fake.requests if request.path.endswith("/resume")]


def status_is(**fields):
    return lambda request, body: body.get("status", {}).update(fields)


def all_said(error):
    chain = [error, error.__cause__, error.__context__]
    return "".join([*traceback.format_exception(error), *(repr(vars(one)) for one in chain if one)])


def test_huggingface_hubs_client_agrees_with_the_fake(fake, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "INFERENCE_ENDPOINTS_ENDPOINT", f"{fake.url}/v2")
    api = huggingface_hub.HfApi(token="hf_the_key")
    endpoint = api.get_inference_endpoint("llama", namespace="acme")
    assert (endpoint.name, endpoint.status, endpoint.url) == ("llama", "running", fake.url)
    assert [one.name for one in api.list_inference_endpoints("acme")] == ["llama"]
    assert endpoint.resume().status == "running"  # it reads "already running" as we do
    assert endpoint.scale_to_zero().status == "scaledToZero"
    assert endpoint.pause().status == "paused"
    fake.cold_start(0.2)
    assert endpoint.resume().wait(timeout=60, refresh_every=0.05).status == "running"
    fake.fail("Out of memory")
    with pytest.raises(huggingface_hub.InferenceEndpointError, match="failed to deploy"):
        endpoint.fetch().wait(timeout=60)
    assert endpoint.raw["status"]["message"] == "Out of memory"
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match="404"):
        api.get_inference_endpoint("other", namespace="acme")


def test_we_send_what_huggingface_hub_sends(fake):
    api = Api(fake.pause())
    api.client(resume_paused=True).chat("Hi")
    route = f"{huggingface_hub.constants.INFERENCE_ENDPOINTS_ENDPOINT}/endpoint/{NAME}"
    sent = [(request.method, str(request.url), request.content) for request in api.seen]
    assert sent[:2] == [("GET", route, b""), ("POST", f"{route}/resume", b"")]
    assert {request.headers["authorization"] for request in api.seen} == {"Bearer hf_the_key"}


@pytest.mark.all_modes
def test_a_name_is_enough(fake, on_its_port):
    client = on_its_port()
    assert client.wait_until_ready().dialect == "tgi"
    assert client.chat("Hi").meta.answered_by == fake.url


def test_an_endpoint_that_serves_is_read_once(fake):
    api = Api(fake)
    client = api.client()
    for _ in range(5):
        client.chat("Hi")
    assert len(api.seen) == 1


def test_waits_show_the_state_and_the_replicas(fake):
    statuses = []
    result = fake.cold_start(90).script("Up.").client(on_status=statuses.append).chat("Hi")
    assert (result.text, round(result.meta.waited / 10)) == ("Up.", 9)
    assert {status.kind for status in statuses} == {"cold"}
    assert "acme/llama is initializing, with 0 of 1 replicas ready" in statuses[-1].message
    assert not any("X-Scale-Up-Timeout" in request.headers for request in fake.requests)


def test_an_endpoint_that_is_not_deployed_has_no_url_yet(fake):
    def pending(request, body):
        if len(api.seen) < 4:
            del body["status"]["url"]
            body["status"] |= {"state": "pending", "readyReplica": 0, "message": "Waiting for hardware"}

    api, statuses = Api(fake.script("Up."), pending), []
    assert api.client(on_status=statuses.append).chat("Hi").text == "Up."
    assert "pending, with 0 of 1 replicas ready: Waiting for hardware" in statuses[0].message


@pytest.mark.parametrize("ask", [lambda client: client.chat("Hi"), lambda client: client.wait_until_ready()])
def test_a_failed_start_raises_within_seconds(fake, ask):
    statuses = []
    client = fake.cold_start(100).fail("CUDA out of memory").client(on_status=statuses.append)
    with pytest.raises(hf.EndpointFailed, match="acme/llama failed to start: CUDA out of memory") as caught:
        ask(client)
    assert 100 <= statuses[-1].elapsed + statuses[-1].delay < 104
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, hf.BadRequest)
    assert (error.message, error.code) == ("CUDA out of memory", "endpoint_failed")
    fake.resume()
    ask(client)


def test_a_failed_update_fails_a_wait_but_not_a_call_that_an_old_replica_answers(fake):
    client = Api(fake.script("Old."), status_is(state="updateFailed", message="Bad image")).client()
    assert client.chat("Hi").text == "Old."
    with pytest.raises(hf.EndpointFailed, match="failed to update: Bad image"):
        client.wait_until_ready()
    fake.script(Failure(503), repeat=True)
    with pytest.raises(hf.EndpointFailed):
        client.chat("Hi")


def test_a_paused_endpoint_is_not_resumed_unasked(fake):
    with pytest.raises(hf.EndpointPaused, match="resume_paused=True"):
        fake.pause().client().chat("Hi")
    assert fake.requests == []


@pytest.mark.all_modes
def test_it_is_resumed_once_however_many_callers_wait(fake, on_its_port):
    client, together = on_its_port(resume_paused=True), threading.Barrier(30, timeout=60)

    def ask(number):
        together.wait()
        return client.chat("Hi").text

    for pauses in (1, 2):  # the second time, the URL is known and is the first to tell
        fake.script("Up.", repeat=True).cold_start(0.3).pause()
        with ThreadPoolExecutor(30) as pool:
            assert set(pool.map(ask, range(30))) == {"Up."}
        assert len(resumes(fake)) == pauses


def test_an_api_that_lags_behind_the_resume_does_not_get_another(fake):
    def lag(request, body):
        if len(api.seen) < 8:
            body["status"]["state"] = "paused"

    api = Api(fake.pause(), lag)
    api.client(resume_paused=True).chat("Hi")
    assert len(resumes(fake)) == 1


def test_a_proxy_that_lags_behind_the_resume_is_waited_for(fake):
    fake.pause().script(Failure(400, "The endpoint is paused"), Failure(502), "Up.")
    client = fake.client("m", dialect="tgi", resume_paused=True, max_retries=0)
    assert client.chat("Hi").text == "Up."


def test_someone_else_may_resume_it_first(fake):
    api = Api(
        fake, lambda request, body: status_is(state="paused")(request, body) if len(api.seen) == 1 else None
    )
    api.client(resume_paused=True).chat("Hi")
    assert len(resumes(fake)) == 1


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (403, hf.AuthError, "may not resume"),
        (400, hf.EndpointPaused, "No quota"),
        (402, hf.PaymentRequired, "402"),
    ],
)
def test_a_refused_resume(fake, status, kind, words):
    def refuse(request, body):
        fake.pause()
        return httpx.Response(status, json={"error": "No quota"}) if request.method == "POST" else None

    with pytest.raises(kind, match=words):
        Api(fake.pause(), refuse).client(resume_paused=True).chat("Hi")


@pytest.mark.parametrize("status", [401, 403])
def test_a_key_that_may_not_manage_needs_the_url(fake, status, caplog):
    api = Api(fake.cold_start(30), lambda request, body: httpx.Response(status, json={"error": "Forbidden"}))
    with pytest.raises(hf.AuthError, match="may not read the endpoint acme/llama.*base_url=") as caught:
        api.client().chat("Hi")
    assert (caught.value.code, len(api.seen)) == ("cannot_manage", 1)
    assert api.client(base_url="http://fake.invalid").chat("Hi").meta.waited >= 30
    assert len(api.seen) == 2
    assert caplog.text.count("Polling its URL instead") == 1


@pytest.mark.parametrize("status", [403, 500, 503])
def test_a_url_that_was_learnt_outlasts_the_api(fake, status):
    api = Api(fake)
    client = api.client()
    client.chat("Hi")
    api.edit = lambda request, body: httpx.Response(status)
    fake.cold_start(30)
    assert client.chat("Hi").meta.waited >= 30


def test_one_bad_read_or_weak_key_does_not_stop_a_resume(fake):
    def edit(request, body):
        if "weak" in request.headers["authorization"]:
            return httpx.Response(403)
        return httpx.Response(429) if len(api.seen) == 2 else None

    api, fake._api_key = Api(fake.pause(), edit), None
    client = api.client(base_url="http://fake.invalid", resume_paused=True, api_key="strong")
    with pytest.raises(hf.EndpointPaused, match="is paused. This key may not read"):
        client.with_options(api_key="weak").chat("Hi")
    client.chat("Hi")
    assert len(resumes(fake)) == 1


@pytest.fixture
def slow_api(server, monkeypatch):
    """A management API that answers only once it is let."""
    asked, may_answer = threading.Event(), threading.Event()

    def page(seen):
        asked.set()
        may_answer.wait(60)
        return document({"status": {"state": "running", "url": server.url}})

    server.pages[f"/v2/endpoint/{NAME}"] = page
    monkeypatch.setattr(management, "API_URL", server.url)
    yield asked, may_answer
    may_answer.set()


@pytest.mark.all_modes
def test_the_caller_who_began_a_read_may_leave_it_to_the_others(connect, server, slow_api):
    client, (asked, may_answer) = connect("m", endpoint=NAME, max_retries=0), slow_api
    server.script(says("Up."))
    with pytest.raises(hf.RequestTimeout, match="deadline"):
        client.with_options(deadline=0.5).chat("Hi")
    assert asked.wait(60)
    may_answer.set()
    assert client.chat("Hi").text == "Up."


def test_a_slow_api_does_not_hold_up_the_fallback(connect, server, slow_api, monkeypatch):
    monkeypatch.setattr(management, "TIMEOUT", 1000)
    server.script(Answer([], 503))
    spare = FakeEndpoint().script("Spare.").client()
    client = connect(
        "m", endpoint=NAME, base_url=server.url, fallbacks=[spare], fallback_after=0, deadline=50
    )
    assert client.chat("Hi").text == "Spare."


def test_an_exception_from_the_users_transport_reaches_the_caller(fake):
    with pytest.raises(ZeroDivisionError):
        Api(fake, lambda request, body: 1 / 0).client().chat("Hi")


def test_a_log_is_rid_of_secrets_in_each_place_and_keeps_its_numbers(fake):
    def edit(request, body):
        body["model"] |= {
            "secrets": {"PEM": "PRIVATE-one\nPRIVATE-two"},
            "env": {"HF_TOKEN": "PRIVATE-env", "MAX_TOTAL_TOKENS": "4096", "DB": "pg://ana:PRIVATE-url@db/x"},
            "args": ["--api-key", "PRIVATE-flag", "--hf-token=PRIVATE-joined", "--port", "8000"],
            "image": {"custom": {"credentials": {"username": "ana", "password": "PRIVATE-registry"}}},
        }
        body["status"] |= {"state": "failed", "message": repr(body["model"])}

    with pytest.raises(hf.EndpointFailed, match="4096.*8000") as caught:
        Api(fake, edit).client().chat("Hi")
    assert "PRIVATE" not in all_said(caught.value)


def test_an_api_that_is_down_is_no_cold_start(fake):
    api = Api(fake, lambda request, body: httpx.Response(503))
    with pytest.raises(hf.ServerError, match="management API"):
        api.client().chat("Hi")
    assert len(api.seen) == 4


def test_a_mistyped_name(fake):
    with pytest.raises(hf.NotFound, match="acme/lama.*namespace"):
        fake.client(endpoint="acme/lama").chat("Hi")


def test_an_endpoint_that_was_made_again_has_a_new_url(fake):
    def route(request):
        return httpx.Response(404) if request.url.host == gone else api(request)

    gone, api = None, Api(fake)
    client = fake.client("m", http_client=httpx.Client(transport=httpx.MockTransport(route)))
    client.chat("Hi")
    gone, api.edit = "fake.invalid", status_is(url="http://new.invalid")
    assert client.chat("Hi").meta.answered_by == "m at http://new.invalid"


@pytest.mark.parametrize(
    "edit",
    [
        status_is(state="failed", message=f"Exit code 1. env: FAKE_SECRET={SECRET} KEY=hf_the_key"),
        status_is(state="initializing", readyReplica=0, message=f"Pulling with {SECRET}"),
        status_is(state="paused"),
        status_is(state={"nested": SECRET}),
        status_is(url=f"ftp://{SECRET}"),
        lambda request, body: body.pop("status") and None,
        lambda request, body: httpx.Response(200, text=json.dumps(body)[:-20]),
        lambda request, body: httpx.Response(500, json=body),
        lambda request, body: httpx.Response(400, json={"error": f"Invalid: {body}"}),
        lambda request, body: httpx.Response(403, text=json.dumps(body)[:-20]),
    ],
)
def test_the_reply_reaches_no_log_and_no_error(fake, edit, caplog):
    statuses = []
    client = Api(fake, edit).client(cold_start_timeout=5, on_status=statuses.append)
    with caplog.at_level(logging.DEBUG), pytest.raises(hf.HFClientError) as caught:
        client.chat("Hi")
    said = f"{all_said(caught.value)} {caplog.text} {statuses} {client!r}"
    assert not any(word in said for word in (SECRET, "hf_the_key", "nvidia-l4"))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.text(max_size=5) | st.just("running"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
PLACES = [("status", key) for key in ("state", "message", "url", "readyReplica", "targetReplica")]
PLACES += [("status",), ("model",), ("model", "secrets"), ("model", "env"), ("model", "image")]


@given(st.sampled_from(PLACES), VALUES)
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
def test_any_reply_gives_an_answer_or_one_of_our_errors(place, value):
    def edit(request, body):
        (body[place[0]] if place[1:] else body)[place[-1]] = value

    try:
        outcome = (
            Api(FakeEndpoint(endpoint=NAME).script("Up."), edit).client(cold_start_timeout=3).chat("Hi").text
        )
    except (hf.ProtocolError, hf.ColdStartTimeout) as error:
        outcome = all_said(error)
    assert SECRET not in outcome


def test_a_bare_502_is_no_cold_start_when_the_api_says_running(fake):
    statuses = []
    client = fake.script(Failure(502, "Bad Gateway"), repeat=True).client(on_status=statuses.append)
    with pytest.raises(hf.ServerError, match="is running, with 1 of 1 replicas ready") as caught:
        client.chat("Hi")
    assert (caught.value.status, [status.kind for status in statuses]) == (502, ["passing"] * 3)


@pytest.mark.parametrize("failure", [Failure(502, "Bad Gateway"), Failure(404), Failure(500)])
def test_any_failure_is_a_cold_start_when_the_api_says_so(fake, failure):
    api = Api(fake.script(failure, failure, "Up."), status_is(readyReplica=0))
    assert api.client(max_retries=0).chat("Hi").text == "Up."


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"endpoint": "llama"}, "namespace/name"),
        ({"endpoint": "a/b/../c"}, "namespace/name"),
        ({"endpoint": "a/.."}, "namespace/name"),
        ({"endpoint": "a/b?x=1"}, "namespace/name"),
        ({"endpoint": "https://abc.endpoints.huggingface.cloud"}, "base_url="),
        ({"endpoint": NAME, "base_url": ["http://a", "http://b"]}, "one URL"),
        ({"endpoint": NAME, "base_url": "a"}, "http://"),
        ({"endpoint": NAME, "dialect": "klingon"}, "tgi"),
        ({"endpoint": NAME, "resume_paused": "false"}, "True or False"),
        ({"endpoint": NAME, "model": "m", "backend": "local"}, "endpoint"),
        ({"base_url": "http://a", "resume_paused": True}, "endpoint="),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(hf.UsageError, match=words):
        hf.Client(**options)


class TestByUrlAlone:
    @pytest.mark.parametrize("model", [None, "m"])
    def test_an_endpoint_in_error(self, model):
        fake = FakeEndpoint().cold_start(20).fail()
        for ask in (hf.Client.wait_until_ready, lambda client: client.chat("Hi")):
            with pytest.raises(hf.EndpointFailed, match="endpoint is in error"):
                ask(fake.client(model))

    def test_the_warm_up_is_not_taken_for_a_sign_of_life(self, client, server):
        server.script(IN_ERROR)
        with pytest.raises(hf.EndpointFailed):
            client.wait_until_ready()

    def test_an_error_that_quotes_the_prompt_is_that_rows_alone(self):
        prompt = "Ticket: the endpoint is in error again"
        client = FakeEndpoint().script(Failure(400, f"Flagged: {prompt}")).client("m")
        (item,) = client.batch([prompt], progress=False)
        assert type(item.error) is hf.BadRequest

    def test_it_falls_back(self):
        spare = FakeEndpoint().script("Spare.").client()
        assert FakeEndpoint().fail().client(fallbacks=[spare]).chat("Hi").text == "Spare."

    def test_it_stops_a_batch(self):
        fake = FakeEndpoint().fail()
        with pytest.raises(hf.EndpointFailed):
            list(fake.client("m").batch(map(str, range(500)), concurrency=2, progress=False))
        assert len(fake.requests) <= 2

    @pytest.mark.all_modes
    @pytest.mark.parametrize(("model", "status"), [(None, 404), ("m", 404), ("m", 405)])
    def test_404_to_everything_is_not_ready(self, connect, server, model, status):
        server.script(Answer([b"Nothing here"], status))
        with pytest.raises(hf.NotFound, match="no route that generates"):
            connect(model, base_url=server.url).wait_until_ready()

    @pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/generate"])
    @pytest.mark.parametrize("answer", [says("H"), document({"error": "max_tokens is too small"}, 400)])
    def test_one_route_that_generates_is_enough(self, client, server, route, answer):
        server.script(lambda seen: answer if seen.path == route else Answer([], 404))
        assert client.wait_until_ready() == hf.ServerInfo("openai", "m", None)

    @pytest.mark.parametrize(
        "words",
        [
            "This model is currently experiencing high demand. Please try again later.",
            "We're experiencing high traffic right now!",
            "llama-3 is currently over capacity.",
            "Server is too busy.",
        ],
    )
    def test_a_busy_provider_is_not_cold(self, words):
        fake = FakeEndpoint().script(Failure(503, words), repeat=True)
        with pytest.raises(hf.ServerError):
            fake.client("m").chat("Hi")
        assert len(fake.requests) == 4
