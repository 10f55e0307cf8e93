"""Finding the user's token, and keeping it out of error messages."""

import base64
import json
import math
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import httpx

from hfclient.backends.base import CallContext, Runtime
from hfclient.backends.http.urls import Endpoint
from hfclient.errors import UsageError

SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|sig|password", re.IGNORECASE)
_ESCAPE = re.compile(r"[\\%&]")
_MIN_SECRET_LENGTH = 6  # placeholders such as "x" or "EMPTY" would garble every message
_REFRESH_MARGIN = 24 * 3600  # how long before its expiry huggingface_hub refreshes a login


async def request_headers(endpoint: Endpoint, context: CallContext) -> httpx.Headers:
    settings, url = context.settings, endpoint.url
    headers = httpx.Headers({"User-Agent": "hfclient"})
    key = settings.api_key
    has_own_header = any(name.lower() == "authorization" for name in settings.headers or ())
    if key is None and not has_own_header and url.scheme == "https" and endpoint.is_hugging_face:
        key = await _implicit_token(context.runtime)
    if not has_own_header and (key := (key or "").strip()):
        headers["Authorization"] = f"Bearer {key}"
        # Azure's older routes read a key only here. An Entra token, which is a JWT, is no key.
        if endpoint.is_azure_openai and not key.startswith("eyJ"):
            headers["api-key"] = key
    for name, value in (settings.headers or {}).items():
        headers[name] = value
    return headers


def redactor(request: httpx.Request) -> Callable[[str], str]:
    """A function that blanks this request's secrets, since servers sometimes echo them."""
    pairs = [*request.headers.items(), *request.url.params.items(), ("password", request.url.password)]
    secrets = [value.rpartition(" ")[2] for name, value in pairs if SECRET_NAME.search(name)]
    if request.url.password:  # httpx sends it as a Basic header
        secrets.append(base64.b64encode(f"{request.url.username}:{request.url.password}".encode()).decode())
    secrets = [secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH]

    def redact(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***")
            if _ESCAPE.search(text):
                text = re.sub("".join(map(_spellings, secret)), "***", text)
        return text

    return redact


def _spellings(character: str) -> str:
    """A pattern for it as it is, or escaped for a URL, for HTML or for JSON, which may be inside JSON."""
    code, plain = ord(character), re.escape(character)
    if not character.isalnum():
        plain = rf"\\{{0,8}}{plain}"
    return rf"(?:{plain}|(?i:%{code:02x}|&#x{code:x};|&#{code};|\\{{1,8}}u{code:04x}))"


async def _implicit_token(runtime: Runtime) -> str | None:
    """Looked up for every request, because a browser login's token expires and is rewritten.

    The usual cases are read here, which needs no huggingface_hub. The rest are left to it: an OIDC exchange,
    a login that is due for a refresh, and Colab's secret.
    """
    env = os.environ
    if env.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE"):
        return None
    if env.get("HF_OIDC_RESOURCE") and (token := await runtime.compute(_hub_token)):
        return token
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        if token := _clean(env.get(name, ""), name):
            return token
    home = env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    path = Path(
        os.path.expandvars(os.path.expanduser(env.get("HF_TOKEN_PATH") or os.path.join(home, "token")))
    )
    if not (stored := _clean(_read(path), str(path))):
        return await runtime.compute(_hub_token)
    seconds_left = _expiry(stored, path.with_name("stored_tokens")) - time.time()
    if seconds_left > _REFRESH_MARGIN:
        return stored
    token = await runtime.compute(_hub_token) or stored
    if token == stored and seconds_left <= 0:
        raise UsageError(
            "The stored Hugging Face login has expired, and could not be refreshed.",
            code="invalid_token",
            hint="Log in again with `hf auth login`, or pass api_key=.",
        )
    return token


def _hub_token() -> str | None:
    """What huggingface_hub finds, if it is installed. It may use the network."""
    try:
        from huggingface_hub import get_token
    except ImportError:
        return None
    try:
        return _clean(get_token() or "", "huggingface_hub's login") or None
    except UsageError:
        raise
    except Exception as error:
        kind = type(error).__name__
    # Neither quoted nor chained, since it may hold a token.
    raise UsageError(
        f"huggingface_hub.get_token() failed with {kind}.",
        code="invalid_token",
        hint="Call it yourself to see why. Log in again, or pass api_key=.",
    )


def _expiry(token: str, path: Path) -> float:
    """When a browser login ends, as a Unix time. Other tokens do not."""
    if "expires_at" not in (text := _read(path)):
        return math.inf
    import configparser

    logins = configparser.ConfigParser(interpolation=None)
    try:
        logins.read_string(text)
        login = next(login for login in logins.values() if login.get("hf_token") == token)
        return int(login["expires_at"])
    except (configparser.Error, StopIteration, KeyError, ValueError):
        return math.inf


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError:
        return ""
    # Not `read_text`: PowerShell writes UTF-16, and Notepad a byte order mark.
    return data.decode(json.detect_encoding(data), "replace")


def _clean(text: str, source: str) -> str:
    token = text.strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise UsageError(
            f"{source} should hold one token and nothing else.",
            code="invalid_token",
            hint="Log in again, or pass api_key=.",
        )
    return token
