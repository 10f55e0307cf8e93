"""Find out which server is there and what it serves, waking it if need be."""

import copy
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import pydantic_core

from hfclient import errors
from hfclient.backends.base import CallContext
from hfclient.backends.http import servers as dialects
from hfclient.backends.http.exchange import Exchange
from hfclient.backends.http.protocols.base import Dialect, Server
from hfclient.types.json import Json, objects_in

Send = Callable[[CallContext, str, object], Awaitable[Exchange]]


class Discovery:
    def __init__(self, send: Send, model: str | None, named: Dialect | None) -> None:
        self._send = send
        self._model = model
        self._named = named
        self._lock = threading.Lock()
        self._probing: Future[errors.ModelLoading | None] | None = None
        self._asleep: errors.ModelLoading | None = None
        self._refused = False
        self._blind = False
        self.found: Server | None = None

    async def server(self, budget: CallContext) -> Server:
        """What was found before, or what one probe finds now, however many callers ask."""
        while (found := self.found) is None:
            with self._lock:
                theirs = self._probing
                self._probing = probing = theirs or Future()
            if theirs is None:
                try:
                    return await self.probe(budget)
                finally:
                    self._probing = None
                    probing.set_result(self._asleep)
            # A probe of a sleeping endpoint may be held for long, and this caller has limits of its own.
            if (cold := self._asleep) is None:
                if not await budget.runtime.wait(probing, budget.patience()):
                    raise budget.expired()
                cold = probing.result()
            if cold is not None:
                raise copy.copy(cold)
        return found

    def doubt(self, *, model_is_gone: bool = False) -> None:
        """Forget a probe that learnt nothing, perhaps too early, or a model's name that no longer serves."""
        if self._blind or (model_is_gone and self._model is None):
            self.found = None

    async def probe(self, budget: CallContext, *, prove_key: bool = False) -> Server:
        server = None
        if self._asleep is None:
            try:
                server = await self._identify(budget, awake=False)
            except errors.ModelLoading as error:
                self._asleep = copy.copy(error)
        if server is None or (prove_key and self._refused):
            await self.knock(budget)
        return server or await self._identify(budget, awake=True)

    async def knock(self, budget: CallContext, *, heed_refusal: bool = False) -> None:
        """Ask for one token: only a real request is known to wake an endpoint that has scaled to zero."""
        body: Json = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        if self._model is not None:
            body["model"] = self._model
        try:
            await (await self._send(budget, "chat/completions", body)).close()
        except (errors.BadRequest, errors.NotFound):  # awake enough to refuse
            if heed_refusal:
                raise
        except errors.ModelLoading:
            raise
        except errors.HFClientError:
            self._asleep = None
            raise
        self._asleep = None

    async def _identify(self, budget: CallContext, *, awake: bool) -> Server:
        self._refused = False
        listed = objects_in((await self._get(budget, "models", awake)).get("data"))
        listed = [entry for entry in listed if isinstance(entry.get("id"), str)]
        first = listed[0] if listed else {}
        dialect, about = self._named, {}
        for candidate in [dialect] if dialect else dialects.DETECTABLE:
            if dialect or candidate.may_be(first):
                about = await self._get(budget, candidate.about_route, awake)
                if dialect or candidate.confirms(first, about):
                    dialect = candidate
                    break
        dialect = dialect or dialects.OPENAI
        names = [entry["id"] for entry in listed]
        if self._model is None and len(names) > 1 and dialect.needs_model:
            raise errors.UsageError(
                f"This server has several models. Name one as model=: {', '.join(names[:10])}."
            )
        model = self._model or next(iter(names), None) or _string(about.get("model_id"))
        server = Server(dialect, model, _string(about.get(dialect.version_key)))
        self._blind, self.found = not (listed or about), server
        return server

    async def _get(self, budget: CallContext, path: str | None, awake: bool) -> Json:
        """A route's JSON object; empty if the server has no such route."""
        if path is None:
            return {}
        try:
            reply = await self._send(budget, path, None)
        except errors.AuthError:  # a key may generate without being allowed to look round
            self._refused = True
            return {}
        except errors.ModelLoading:
            if awake:  # so it is only this route that a proxy cannot serve
                return {}
            raise
        except errors.APIError as error:
            if type(error) in (errors.NotFound, errors.BadRequest, errors.APIError) or error.status == 501:
                return {}
            raise
        try:
            value = pydantic_core.from_json(data := await reply.read_all())
        except ValueError as error:
            if data.startswith(b"{") and "EOF" in str(error):
                raise errors.StreamInterrupted(f"The server's answer to {path} was cut short.") from None
            return {}
        finally:
            await reply.close()
        return value if isinstance(value, dict) else {}


def _string(value: Any) -> str | None:
    return value if isinstance(value, str) else None
