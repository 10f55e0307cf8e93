"""Hosted providers' URLs, keys and logins. An in-process transport plays their hosts."""

import json
import sys
import time

import httpx
import pytest
from huggingface_hub import constants

import hfclient as hf
from tests.support.fake import completion

AZURE = "https://x.openai.azure.com/openai/deployments/d"
ROUTER = "https://router.huggingface.co"


class Provider:
    """Answers every POST, unless `refuse` gives a message for its body."""

    def __init__(self, connect, mode):
        self.posts, self.refuse = [], lambda body: None
        self._connect, self._kind = connect, httpx.Client if mode == "sync" else httpx.AsyncClient

    def client(self, base_url=None, **options):
        http = self._kind(transport=httpx.MockTransport(self._answer))
        return self._connect("org/m", base_url=base_url, http_client=http, **options)

    def _answer(self, request):
        if request.method == "GET":
            return httpx.Response(404)
        self.posts.append(request)
        if message := self.refuse(body := json.loads(request.content)):
            return httpx.Response(400, json={"error": {"message": message}})
        text = {"choices": [{"index": 0, "text": "ok", "finish_reason": "stop"}]}
        return httpx.Response(200, json=completion("ok") if "messages" in body else text)


@pytest.fixture
def provider(connect, mode):
    return Provider(connect, mode)


@pytest.mark.parametrize(
    ("base_url", "prefix"),
    [
        (AZURE, AZURE),
        (f"{AZURE}/chat/completions", AZURE),
        ("https://x.openai.azure.com/openai/v1/", "https://x.openai.azure.com/openai/v1"),
        ("https://x.services.ai.azure.com/models", "https://x.services.ai.azure.com/models"),
        ("https://x.test/v1/projects/p/endpoints/openapi", "https://x.test/v1/projects/p/endpoints/openapi"),
        ("https://x.test/serving-endpoints", "https://x.test/serving-endpoints"),
        ("https://models.github.ai/inference", "https://models.github.ai/inference"),
        ("https://api.groq.com/openai", "https://api.groq.com/openai/v1"),
        (f"{ROUTER}/featherless-ai/v1", f"{ROUTER}/featherless-ai/v1"),
        (f"{ROUTER}/featherless-ai", f"{ROUTER}/featherless-ai/v1"),
        (f"{ROUTER}/together/v1", f"{ROUTER}/together/v1"),
    ],
)
def test_routes_stand_under_a_providers_own_prefix(provider, base_url, prefix):
    client = provider.client(f"{base_url}?api-version=1", api_key="")
    assert client.chat("Hi").text == client.text_generation("Hi").text == "ok"
    assert [str(request.url) for request in provider.posts] == [
        f"{prefix}/chat/completions?api-version=1",
        f"{prefix}/completions?api-version=1",
    ]


def limits(provider):
    return [next(key for key in json.loads(one.content) if key.startswith("max_")) for one in provider.posts]


@pytest.mark.all_modes
def test_azure_gets_the_newer_name_for_a_chats_limit(provider):
    client = provider.client(AZURE)
    client.chat("Hi", max_completion_tokens=5)
    client.text_generation("Hi", max_tokens=5)
    assert limits(provider) == ["max_completion_tokens", "max_tokens"]


@pytest.mark.parametrize(
    ("base_url", "refused", "taken", "message"),
    [
        (AZURE, "max_completion_tokens", "max_tokens", "Unrecognized request argument supplied: {}"),
        ("https://proxy.test", "max_tokens", "max_completion_tokens", "'{}' is not supported. Use '{}'."),
    ],
)
def test_a_refused_name_for_the_limit_is_swapped_once(provider, base_url, refused, taken, message):
    provider.refuse = lambda body: refused in body and message.format(refused, taken)
    client = provider.client(base_url)
    assert client.chat("Hi", max_tokens=5).text == client.chat("Hi", max_tokens=5).text == "ok"
    assert limits(provider) == [refused, taken, taken]
    assert json.loads(provider.posts[-1].content)[taken] == 5


@pytest.mark.parametrize(
    ("base_url", "key", "sent"),
    [(AZURE, "a-key", "a-key"), (AZURE, "eyJ0.entra.token", None), ("https://x.test", "a-key", None)],
)
def test_azure_gets_a_key_in_its_own_header_too(provider, base_url, key, sent):
    provider.client(base_url, api_key=key).chat("Hi")
    headers = provider.posts[0].headers
    assert (headers["Authorization"], headers.get("api-key")) == (f"Bearer {key}", sent)


class TestLogins:
    """With the real huggingface_hub. Only its request for a new token, and Colab's vault, are replaced."""

    @pytest.fixture(autouse=True)
    def home(self, monkeypatch, tmp_path):
        names = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN")
        for name in (*names, "HF_OIDC_RESOURCE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(tmp_path / "stored_tokens"))
        monkeypatch.setattr("huggingface_hub.utils._auth._OAUTH_REFRESH_CACHE", None)
        self.refresh(monkeypatch, lambda token: {"access_token": "hf_fresh", "expires_in": 10**6})

    def refresh(self, monkeypatch, function):
        monkeypatch.setattr("huggingface_hub.utils._auth.refresh_access_token", function)

    def log_in(self, folder, seconds_left):
        (folder / "token").write_text("hf_stale")
        end = int(time.time()) + seconds_left
        login = f"[me]\nhf_token = hf_stale\nrefresh_token = r\nexpires_at = {end}\n"
        (folder / "stored_tokens").write_text(login)

    @pytest.mark.all_modes
    @pytest.mark.parametrize(
        ("seconds_left", "sent"), [(-5, "hf_fresh"), (600, "hf_fresh"), (10**6, "hf_stale")]
    )
    def test_a_login_is_refreshed_when_it_is_due(self, provider, tmp_path, seconds_left, sent):
        self.log_in(tmp_path, seconds_left)
        provider.client().chat("Hi")
        assert provider.posts[0].headers["Authorization"] == f"Bearer {sent}"

    @pytest.mark.parametrize("is_installed", [True, False])
    def test_a_login_that_cannot_be_refreshed(self, provider, tmp_path, monkeypatch, is_installed):
        self.refresh(monkeypatch, lambda token: {})
        if not is_installed:
            monkeypatch.setitem(sys.modules, "huggingface_hub", None)
        self.log_in(tmp_path, 600)
        assert provider.client().chat("Hi").text == "ok"
        self.log_in(tmp_path, -5)
        with pytest.raises(hf.UsageError, match=r"expired.*Log in again") as caught:
            provider.client().chat("Hi")
        assert (caught.value.code, len(provider.posts)) == ("invalid_token", 1)

    def test_colabs_secret_goes_only_to_hugging_face(self, provider, monkeypatch):
        monkeypatch.setattr("huggingface_hub.utils._auth._get_token_from_google_colab", lambda: "hf_colab")
        provider.client().chat("Hi")
        provider.client("https://x.test").chat("Hi")
        assert [request.headers.get("Authorization") for request in provider.posts] == [
            "Bearer hf_colab",
            None,
        ]
