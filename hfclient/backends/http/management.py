"""The Inference Endpoints management API: read one endpoint's state, and resume it.

Its replies hold the endpoint's secrets. Only the fields of `EndpointStatus` leave this module, and no error
quotes a body, or is chained to one that does.
"""

import dataclasses
import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

import httpx
import pydantic_core

from hfclient import errors
from hfclient.backends.base import CallContext
from hfclient.backends.http.credentials import SECRET_NAME
from hfclient.backends.http.exchange import send
from hfclient.backends.http.failures import CHECK_URL
from hfclient.backends.http.transport.transports import Transport
from hfclient.backends.http.urls import Endpoint
from hfclient.limits import abridge

API_URL = "https://api.endpoints.huggingface.cloud"
TIMEOUT = 10.0

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}/[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}")
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]{0,200}):[^/\s]{1,500}@")
_IS_COUNT = re.compile("tokens|tokenizer", re.IGNORECASE)  # as in MAX_TOTAL_TOKENS, which a message needs
_MIN_SECRET_LENGTH = 4  # a setting such as "1" would garble every message
_NEEDS_PERMISSION = "Use a token that may {} Inference Endpoints in that namespace"


def _check_name(name: object) -> None:
    if isinstance(name, str) and "://" in name:
        raise errors.UsageError(
            "endpoint is a name and not a URL.", code="invalid_endpoint", hint="Pass a URL as base_url=."
        )
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise errors.UsageError(
            f'endpoint must be "namespace/name", not {abridge(name)}.',
            code="invalid_endpoint",
            hint="The namespace is the user or organisation that owns it.",
        )


@dataclass(frozen=True, slots=True)
class EndpointStatus:
    """What may be shown of an endpoint. A count is `None` if the API gave none."""

    state: str
    message: str
    url: str | None
    ready_replicas: int | None
    target_replicas: int | None

    def __str__(self) -> str:
        if self.ready_replicas is None or self.target_replicas is None:
            return self.state
        return f"{self.state}, with {self.ready_replicas} of {self.target_replicas} replicas ready"


class ManagementAPI:
    """The routes of one endpoint."""

    def __init__(self, name: str, transport: Transport) -> None:
        _check_name(name)
        self.name = name
        self._transport = transport
        self._server = Endpoint(httpx.URL(API_URL), f"/v2/endpoint/{name.partition('/')[0]}", None)
        self._path = name.partition("/")[2]
        self._secrets: list[str] = []

    async def read(self, context: CallContext) -> EndpointStatus:
        status = self._parse(await self._send(self._path, context, "GET"))
        if status is None:
            raise errors.ProtocolError(
                f"The management API's reply for {self.name} has no state.",
                hint="Check that no proxy or login page stands in the way.",
            )
        return status

    async def resume(self, context: CallContext) -> None:
        await self._send(f"{self._path}/resume", context, "POST")

    async def _send(self, path: str, context: CallContext, method: str) -> str:
        context = dataclasses.replace(
            context, settings=dataclasses.replace(context.settings, timeout=TIMEOUT)
        )
        try:
            exchange = await send(self._transport, self._server, context, path, method=method)
            try:
                return exchange.redact((await exchange.read_all()).decode(errors="replace"))
            finally:
                await exchange.close()
        except errors.APIError as error:
            if error.status == 400 and method == "POST" and "already running" in error.message:
                return ""
            failure: errors.HFClientError = self._restate(error, "read" if method == "GET" else "resume")
        except errors.RequestTimeout:
            failure = _unreachable(f"The management API did not answer for {self.name} in {TIMEOUT:g} s.")
        except errors.ConnectionFailed as error:
            if error.hint != CHECK_URL:
                raise
            failure = _unreachable(errors.summary(error))
        raise failure

    def _restate(self, error: errors.APIError, action: str) -> errors.APIError:
        kind: type[errors.APIError] = errors.ServerError
        code = hint = None
        if isinstance(error, errors.AuthError):
            kind, code = errors.AuthError, "cannot_manage"
            hint = f"{_NEEDS_PERMISSION.format('read')}, or pass the endpoint's URL as base_url=."
            if action == "resume":
                code = "cannot_resume"
                hint = f"{_NEEDS_PERMISSION.format('manage')}, or resume it in its settings."
        elif isinstance(error, errors.NotFound):
            kind, code, hint = errors.NotFound, "no_such_endpoint", "Check its namespace and its name."
        elif isinstance(error, errors.RateLimited | errors.PaymentRequired):
            kind = type(error)
        elif error.status < 500 and action == "resume":
            kind, code, hint = errors.EndpointPaused, "cannot_resume", "Resume it in its settings."
        said = error.body.get("error") if isinstance(error.body, dict) else None
        # An error that quotes an object might quote the endpoint.
        reason = self._redact(said)[:500].rstrip(".") if isinstance(said, str) and "{" not in said else ""
        subject = "This key may not" if kind is errors.AuthError else "The management API did not"
        text = f"{subject} {action} the endpoint {self.name} ({error.status}){reason and ': '}{reason}."
        facts: dict[str, Any] = errors.facts_of(error)
        facts |= {"message": reason or text, "body": None}
        return kind(text, code=code, hint=hint, **facts)

    def _parse(self, data: str) -> EndpointStatus | None:
        try:
            endpoint = pydantic_core.from_json(data)
        except ValueError:
            return None
        status = _object(endpoint, "status")
        self._secrets = _secrets(_object(endpoint, "model"))
        state, message, url = (status.get(key) for key in ("state", "message", "url"))
        if not (isinstance(state, str) and re.fullmatch(r"\w{1,40}", state)):
            return None
        ready, target = (status.get(key) for key in ("readyReplica", "targetReplica"))
        return EndpointStatus(
            state,
            self._redact(message) if isinstance(message, str) else "",
            url if isinstance(url, str) and url else None,
            ready if type(ready) is int else None,
            target if type(target) is int else None,
        )

    def _redact(self, text: str) -> str:
        """A failed start's message is the container's log, which may print its secrets."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return _URL_PASSWORD.sub(r"\1:***@", text)


def _unreachable(text: str) -> errors.ConnectionFailed:
    hint = "Pass the endpoint's URL as base_url= too, so that calls do not depend on the management API."
    return errors.ConnectionFailed(text, code="management_unreachable", hint=hint)


def _object(holder: Any, key: str) -> dict[str, Any]:
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, dict) else {}


def _secrets(model: dict[str, Any]) -> list[str]:
    """Longest first: its secrets, a registry's password, and the variables and flags that are named so."""
    values = list(_object(model, "secrets").values())
    values += [_object(engine, "credentials").get("password") for engine in _object(model, "image").values()]
    words = [word for key in ("command", "args") for word in _words(model.get(key))]
    flags = [(flag, value) for flag, value in itertools.pairwise(words) if flag.startswith("-")]
    named = [*_object(model, "env").items(), *flags]
    values += [value for name, value in named if SECRET_NAME.search(name) and not _IS_COUNT.search(name)]
    texts = [value for value in values if isinstance(value, str)]
    # A log may show one escaped, or a line at a time.
    forms = {form for text in texts for form in (text, json.dumps(text)[1:-1], *text.splitlines())}
    return sorted((form for form in forms if len(form) >= _MIN_SECRET_LENGTH), key=len, reverse=True)


def _words(command: Any) -> list[str]:
    return re.split(r"[\s=]+", " ".join(map(str, command))) if isinstance(command, list) else []
