"""Finding the user's token, and keeping it out of error messages."""

import base64
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

import httpx

from hfclient.errors import UsageError
from hfclient.types.settings import Settings

# Not hf.space: anyone can run a server there.
_OWN_DOMAINS = (".huggingface.co", ".endpoints.huggingface.cloud", ".hf.co")
_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|sig|password", re.IGNORECASE)
_MIN_SECRET_LENGTH = 6  # placeholders such as "x" or "EMPTY" would garble every message


def request_headers(url: httpx.URL, settings: Settings) -> httpx.Headers:
    headers = httpx.Headers({"User-Agent": "hfclient"})
    key = settings.api_key
    if key is None and url.scheme == "https" and f".{url.host}".endswith(_OWN_DOMAINS):
        key = _stored_token()
    if key and key.strip():
        headers["Authorization"] = f"Bearer {key.strip()}"
    for name, value in (settings.headers or {}).items():
        headers[name] = value
    return headers


def redactor(request: httpx.Request) -> Callable[[str], str]:
    """A function that blanks this request's secrets, since servers sometimes echo them."""
    pairs = [*request.headers.items(), *request.url.params.items(), ("password", request.url.password)]
    secrets = [value.rpartition(" ")[2] for name, value in pairs if _SECRET_NAME.search(name)]
    if request.url.password:  # httpx sends it as a Basic header
        secrets.append(base64.b64encode(f"{request.url.username}:{request.url.password}".encode()).decode())
    secrets += [secret.replace("/", "\\/") for secret in secrets]  # as some servers write it in JSON

    def redact(text: str) -> str:
        for secret in secrets:
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, "***")
        return text

    return redact


def _stored_token() -> str | None:
    """Read for every request, because a browser login's token expires and is rewritten."""
    env = os.environ
    if env.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE"):
        return None
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        if token := _clean(env.get(name, ""), name):
            return token
    home = env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    path = Path(
        os.path.expandvars(os.path.expanduser(env.get("HF_TOKEN_PATH") or os.path.join(home, "token")))
    )
    try:
        data = path.read_bytes()
    except OSError:
        return None
    # Not `read_text`: PowerShell writes UTF-16, and Notepad a byte order mark.
    return _clean(data.decode(json.detect_encoding(data), "replace"), str(path)) or None


def _clean(text: str, source: str) -> str:
    token = text.strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise UsageError(
            f"{source} should hold one token and nothing else.",
            code="invalid_token",
            hint="Log in again, or pass api_key=.",
        )
    return token
