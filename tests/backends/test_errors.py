"""Refusals, and keeping keys out of them."""

import importlib.util
import logging
import pickle
import traceback

import httpx
import pytest

import hfclient as hf
from hfclient.testing import Failure, FakeEndpoint
from tests.support.fake import CUT, Answer, chunk, completion, document, events, says

KEY = "hf_veryveryverysecret"
TOO_LONG = (
    "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 2048. Given: 2000 `inputs` tokens"
)


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        (document({"error": "no", "error_type": "validation"}, 422), hf.BadRequest, "no"),
        (Answer([b"Failed to deserialize"], 422), hf.BadRequest, "Failed to deserialize"),
        (document({"error": TOO_LONG}, 422), hf.ContextOverflow, TOO_LONG),
        (
            document({"error": {"message": "x", "type": "exceed_context_size_error"}}, 500),
            hf.ContextOverflow,
            "x",
        ),
        (Answer([], 401), hf.AuthError, ""),
        (document({"error": "lacks a permission"}, 403), hf.AuthError, "lacks a permission"),
        (document({"error": "no credit"}, 402), hf.PaymentRequired, "no credit"),
        (
            document({"error": {"message": "spent", "code": "insufficient_quota"}}, 429),
            hf.PaymentRequired,
            "spent",
        ),
        (Answer([], 404), hf.NotFound, ""),
        (document({"error": {"message": "who?", "code": "model_not_supported"}}, 400), hf.NotFound, "who?"),
        (
            document({"error": "Bad Request: Invalid state"}, 400),
            hf.EndpointPaused,
            "Bad Request: Invalid state",
        ),
        (document({"error": "The endpoint is paused"}, 400), hf.EndpointPaused, "The endpoint is paused"),
        (document({"object": "error", "message": "flat"}, 400), hf.BadRequest, "flat"),
        (Answer([], 307, {"Location": "/elsewhere"}), hf.APIError, ""),
    ],
)
def test_a_final_refusal_is_typed_and_not_retried(client, server, answer, kind, message):
    server.script(Answer(answer.parts, answer.status, {**answer.headers, "X-Request-Id": "r1"}))
    with pytest.raises(kind) as caught:
        client.chat("Hi")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.status, error.message, error.request_id) == (
        kind,
        answer.status,
        message,
        "r1",
    )
    assert str(error) == str(caught.value)
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    ("event", "kind"),
    [
        ({"error": "Input validation error: bad", "error_type": "validation"}, hf.BadRequest),
        ({"error": {"message": "bad luck"}}, hf.ServerError),
        (b'error: {"code": 500, "message": "bad slot"}\n\n', hf.ServerError),
        (b"event: error\ndata: bad news\n\n", hf.ServerError),
    ],
)
def test_an_error_in_mid_stream_keeps_the_text_and_is_not_retried(client, server, event, kind):
    server.script(events(chunk("Hel"), event))
    stream = client.chat_stream("Hi")
    for _ in range(2):
        with pytest.raises(kind, match="bad") as caught:
            stream.final()
    assert (caught.value.partial_text, len(server.posts)) == ("Hel", 1)


def test_output_errors_survive_pickling(client, server):
    server.script(says('"x"'))
    with pytest.raises(hf.OutputInvalid) as caught:
        client.chat("Hi", response_format=int)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.result.text, copy.errors, str(copy)) == ('"x"', caught.value.errors, str(caught.value))


@pytest.mark.all_modes
@pytest.mark.parametrize(
    "answer",
    [
        document({"error": f"Invalid key {KEY}"}, 401),
        document({"error": f"Failed for {KEY}"}, 500),
        events({"error": {"message": f"Failed for {KEY}"}}),
        events({**chunk("a"), "created": KEY}),
        Answer([f"<html>{KEY}".encode()]),
        Answer([CUT], None),
    ],
)
@pytest.mark.parametrize("place", ["api_key", "header", "query"])
def test_the_key_reaches_no_error_log_or_repr(connect, server, caplog, answer, place):
    server.script(answer)
    options = {"api_key": {"api_key": KEY}, "header": {"headers": {"X-Api-Key": KEY}}, "query": {}}[place]
    client = connect("m", base_url=f"{server.url}?key={KEY}" if place == "query" else server.url, **options)
    with caplog.at_level(logging.DEBUG, "hfclient"), pytest.raises(hf.HFClientError) as caught:
        client.chat("Hi")
    error = caught.value
    shown = ["".join(traceback.format_exception(error)), caplog.text, repr(getattr(client, "target", client))]
    assert KEY not in "".join(shown)
    assert KEY.encode() not in pickle.dumps(error)
    assert not isinstance(error.__context__, httpx.HTTPError)


@pytest.mark.parametrize("options", [{"api_key": f"{KEY}\r\nX-Evil: 1"}, {"headers": {"X-Key": f"{KEY}\né"}}])
def test_a_malformed_secret_is_refused_without_being_shown(options):
    with pytest.raises(hf.UsageError, match="one line") as caught:
        hf.Client("m", **options)
    assert KEY not in str(caught.value)


def test_a_key_echoed_in_another_spelling(server):
    server.script(lambda seen: Answer([seen.headers["Authorization"].replace("/", "\\/").encode()], 401))
    for client in (
        hf.Client("m", base_url=server.url, api_key="abc/defghi"),
        hf.Client("m", base_url=server.url.replace("//", "//user:pw@")),
    ):
        with client, pytest.raises(hf.AuthError) as caught:
            client.chat("Hi")
        assert caught.value.message in ("Bearer ***", "Basic ***")


@pytest.mark.parametrize("escape", ["\\u{:04x}", "\\u{:04X}", "\\\\u{:04x}", "%{:02X}", "&#x{:x};", "&#{};"])
@pytest.mark.parametrize(
    ("body", "status"),
    [
        ('{"error": {"message": "Bad KEY"}}', 401),
        ('{"detail": ["KEY"], "KEY": 1}', 400),
        ('{"error": "cut KEY', 400),
        ('data: {"error": {"why": ["KEY"]}}\n\n', 200),
        ("<html>KEY", 200),
    ],
)
def test_a_key_echoed_with_escapes(connect, server, escape, body, status):
    echo = KEY.replace("_", escape.format(ord("_")))
    server.script(Answer([body.replace("KEY", echo).encode()], status))
    with pytest.raises(hf.HFClientError) as caught:
        connect("m", base_url=server.url, api_key=KEY, max_retries=0).chat_stream("Hi").final()
    assert "***" in str(caught.value)
    assert b"verysecret" not in pickle.dumps(caught.value)


@pytest.mark.all_modes
def test_an_environment_that_httpx_cannot_use(client, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "gone.pem"))
    with pytest.raises(hf.UsageError, match="SSL_CERT_FILE"):
        client.chat("Hi")


class TestTokenLookUp:
    """Hugging Face's hosts are played by an in-process transport."""

    @pytest.fixture(autouse=True)
    def home(self, monkeypatch, tmp_path):
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        # First, since huggingface_hub reads HF_HOME once, when it is imported.
        if importlib.util.find_spec("huggingface_hub"):  # the core install lacks it
            monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_HOME", str(tmp_path))

    def sent(self, **options):
        seen = []
        transport = httpx.MockTransport(
            lambda request: seen.append(request) or httpx.Response(200, json=completion("ok"))
        )
        with httpx.Client(transport=transport) as http:
            hf.Client("org/m", http_client=http, **options).chat("Hi")
        return seen[0].headers.get("Authorization")

    def test_the_order(self, monkeypatch, tmp_path):
        assert self.sent() is None
        (tmp_path / "token").write_text("from-file\n")
        assert self.sent() == "Bearer from-file"
        monkeypatch.setenv("HF_TOKEN", "from-env")
        assert self.sent() == "Bearer from-env"
        assert self.sent(token="given") == "Bearer given"
        assert self.sent(headers={"authorization": "Basic x"}) == "Basic x"
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        assert self.sent() is None

    def test_a_rewritten_file_is_read_again_and_no_redirect_gets_it(self, tmp_path):
        seen = []

        def redirect(request):
            seen.append((request.url.host, request.headers["Authorization"]))
            return httpx.Response(307, headers={"Location": "https://example.test/"})

        with httpx.Client(transport=httpx.MockTransport(redirect), follow_redirects=True) as http:
            client = hf.Client("org/m", http_client=http)
            for token in ("old", "new"):
                (tmp_path / "token").write_text(token)
                with pytest.raises(hf.APIError, match="Redirects"):
                    client.chat("Hi")
        assert seen == [("router.huggingface.co", "Bearer old"), ("router.huggingface.co", "Bearer new")]

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_a_file_as_windows_writes_it(self, tmp_path, encoding):
        (tmp_path / "token").write_bytes(" hf_abc\r\n".encode(encoding))
        assert self.sent() == "Bearer hf_abc"

    @pytest.mark.parametrize(
        ("url", "trusted"),
        [
            ("https://abc.us-east-1.aws.endpoints.huggingface.cloud", True),
            ("http://abc.us-east-1.aws.endpoints.huggingface.cloud", False),
            ("https://huggingface.co.example.test", False),
            ("https://example.test/router.huggingface.co", False),
            ("https://nothuggingface.co", False),
        ],
    )
    def test_it_goes_only_to_hugging_face(self, monkeypatch, url, trusted):
        monkeypatch.setenv("HF_TOKEN", KEY)
        assert self.sent(base_url=url) == (f"Bearer {KEY}" if trusted else None)


def test_a_wait_that_is_never_retried_does_not_advise_more_retries():
    endpoint = FakeEndpoint().script(Failure(429, retry_after=601))
    with pytest.raises(hf.RateLimited, match="too long to retry"):
        endpoint.client("m").chat("Hi")
