"""OpenAI's routes.

Responses get an id, a time and a model name of our own, since upstreams leave them empty or change them
between chunks. Finish reasons are sent last, once the answer has been validated.
"""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from hfclient.client.accumulator import total_usage
from hfclient.client.parameters import Arguments
from hfclient.server.errors import HTTPError, is_anthropic
from hfclient.server.model import CUT_ARGUMENTS, ServedModel, allows_parallel_calls, is_cut
from hfclient.server.protocol import ChatCompletionRequest, CompletionRequest
from hfclient.server.responses import EventStreamResponse, encode_in_slices, encode_json, json_response
from hfclient.types.evidence import Findings
from hfclient.types.json import Json
from hfclient.types.provider_fields import REASONING_ALIASES
from hfclient.types.wire import ChatChoice, ChunkChoice, Logprobs, ToolCallDelta, Usage

_Request = ChatCompletionRequest | CompletionRequest


async def list_models(model: ServedModel, request: Request) -> Response:
    entry = await _model_entry(model, request)
    body = {"object": "list", "data": [entry]}
    if is_anthropic(request.scope):
        return json_response({**body, "has_more": False, "first_id": entry["id"], "last_id": entry["id"]})
    return json_response(body)


async def get_model(model: ServedModel, request: Request) -> Response:
    entry = await _model_entry(model, request)
    if request.path_params["id"] != entry["id"].rstrip("/"):  # a folder's name may end in one
        raise HTTPError(404, "model_not_found", f"This server's one model is {entry['id']}.", "model")
    return json_response(entry)


async def _model_entry(model: ServedModel, request: Request) -> Json:
    name = await model.find_name()
    # TGI names the model as its own owner, and clients tell from this that TGI's routes are here too.
    entry = {"id": name, "object": "model", "created": model.created, "owned_by": name}
    if is_anthropic(request.scope):
        created = datetime.fromtimestamp(model.created, UTC).isoformat()
        entry |= {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
    return {**entry, "served_by": "hfclient"}


async def complete(model: ServedModel, request: _Request) -> ASGIApp:
    """Several prompts run one after another, since they share one of the `max_requests` slots."""
    calls = await model.offload(lambda: request.calls(model.defaults))
    if request.stream:
        return EventStreamResponse(_chunks(model, request, calls))
    choices: list[str] = []
    usage: Usage | None = None
    for arguments in calls:
        async with model.generate(arguments) as stream:
            result = await stream.final()
        usage = total_usage(usage, result.usage)
        for choice in result.choices:
            whole = _encoder(request, arguments, len(choices)).whole(choice)
            choices.append(await encode_in_slices(whole | findings(arguments, choice)))
            await asyncio.sleep(0)  # 128 long texts take a while too
    body = _envelope(stream.model_name, request)
    if usage is not None:
        body["usage"] = usage.to_dict()
    text = f'{encode_json(body).removesuffix("}")},"choices":[{",".join(choices)}]}}'
    return json_response(text, headers={"X-Request-Id": body["id"]})


async def _chunks(model: ServedModel, request: _Request, calls: list[Arguments]) -> AsyncGenerator[object]:
    envelope: Json = {}
    endings: list[Json] = []
    n, usage = request.n or 1, None
    for number, arguments in enumerate(calls):
        async with model.generate(arguments) as stream:
            envelope = envelope or _envelope(stream.model_name, request)
            encoders = [_encoder(request, arguments, number * n + index) for index in range(n)]
            async for event in stream:
                for delta in event.chunk.choices:
                    if encoded := encoders[delta.index].delta(delta):
                        yield {**envelope, "choices": [encoded]}
        usage = total_usage(usage, stream.result.usage)
        for choice in stream.result.choices:
            endings += encoders[choice.index].finish(choice)
            endings[-1] |= findings(arguments, choice)
    for ending in endings:
        yield {**envelope, "choices": [ending]}
    if usage is not None and request.stream_options.include_usage:
        yield {**envelope, "choices": [], "usage": usage.to_dict()}
    yield "[DONE]"


def findings(arguments: Arguments, choice: ChatChoice) -> Json:
    """Only for a request that uses one of these features. Other replies are OpenAI's to the letter."""
    request = arguments.request
    if not (request.has_quotes or request.closes or request.confidence):
        return {}
    return Findings(choice.evidence, tuple(choice.closed)).to_dict()


def _envelope(model_name: str, request: _Request) -> Json:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(request, ChatCompletionRequest):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
    response_id = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": response_id, "object": kind, "created": int(time.time()), "model": model_name}


def _encoder(
    request: _Request, arguments: Arguments, index: int
) -> "_ChatChoiceEncoder | _TextChoiceEncoder":
    if isinstance(request, ChatCompletionRequest):
        return _ChatChoiceEncoder(index, allows_parallel_calls(arguments))
    return _TextChoiceEncoder(index, arguments.request.prompt, echo=request.echo or request.return_full_text)


class _ChatChoiceEncoder:
    """Encodes one chat choice. Clients concatenate the strings of deltas, so a role or name is sent once."""

    def __init__(self, index: int, parallel_tool_calls: bool) -> None:
        self._index = index
        self._parallel_tool_calls = parallel_tool_calls
        self._role_sent = False
        self._sent_reasoning: set[str] = set()  # under the provider's own names
        self._sent_fields: dict[int, set[str]] = {}  # by the tool call's index

    def whole(self, choice: ChatChoice) -> Json:
        logprobs = choice.logprobs and dict(choice.logprobs)  # left as models, for `encode_in_slices`
        return choice.model_copy(update={"logprobs": None}).to_dict() | {"logprobs": logprobs}

    def delta(self, choice: ChunkChoice) -> Json | None:
        texts = {name: getattr(choice.delta, name) for name in ("content", "reasoning", "refusal")}
        calls = [call for part in choice.delta.tool_calls or () if (call := self._tool_call(part))]
        delta = {name: value for name, value in {**texts, "tool_calls": calls}.items() if value}
        for name, value in (choice.delta.model_extra or {}).items():
            if name in REASONING_ALIASES and isinstance(value, str) and value:
                delta[name] = value
                self._sent_reasoning.add(name)
        logprobs = choice.logprobs.to_dict() if choice.logprobs and choice.logprobs.content else None
        return self._choice(delta, logprobs) if delta or logprobs else None

    def finish(self, choice: ChatChoice) -> Iterator[Json]:
        if not self._role_sent:
            yield self._choice({"content": ""})
        # A provider's other fields go out whole: clients differ in how they join lists, and signatures break.
        fields = choice.message.model_extra or {}
        if unsent := {name: value for name, value in fields.items() if name not in self._sent_reasoning}:
            yield self._choice(unsent)
        for index, sent in self._sent_fields.items():
            if "arguments" not in sent:
                function = {"arguments": CUT_ARGUMENTS if is_cut(choice) else "{}"}
                yield self._choice({"tool_calls": [{"index": index, "function": function}]})
        yield self._choice({}) | {"finish_reason": choice.finish_reason}

    def _choice(self, delta: Json, logprobs: Json | None = None) -> Json:
        role = {} if self._role_sent else {"role": "assistant"}
        self._role_sent = True
        return {"index": self._index, "delta": role | delta, "logprobs": logprobs, "finish_reason": None}

    def _tool_call(self, part: ToolCallDelta) -> Json | None:
        if part.index > 0 and not self._parallel_tool_calls:
            return None
        call: Json = {"index": part.index}
        if part.index not in self._sent_fields:
            call |= {"id": part.id or f"call_{part.index}", "type": "function"}
        sent = self._sent_fields.setdefault(part.index, set())
        function = {"arguments": (part.function and part.function.arguments) or ""}
        if part.function and part.function.name and "name" not in sent:
            function["name"] = part.function.name
        sent.update(name for name, text in function.items() if text)
        for name, value in (part.model_extra or {}).items():
            if value and (marker := f"{name}={value!r}") not in sent:  # some upstreams repeat a signature
                call[name] = value
                sent.add(marker)
        return call | {"function": function}


class _TextChoiceEncoder:
    """Encodes one choice of /v1/completions."""

    def __init__(self, index: int, prompt: str, echo: bool) -> None:
        self._index = index
        self._prefix = prompt if echo else ""
        self._offset = len(prompt)

    def whole(self, choice: ChatChoice) -> Json:
        return self._choice(choice.message.content, choice.logprobs, choice.finish_reason)

    def delta(self, choice: ChunkChoice) -> Json | None:
        text = choice.delta.content
        return self._choice(text, choice.logprobs) if text or choice.logprobs else None

    def finish(self, choice: ChatChoice) -> Iterator[Json]:
        yield self._choice("", None, choice.finish_reason)

    def _choice(self, text: str | None, logprobs: Logprobs | None, reason: str | None = None) -> Json:
        text, self._prefix = self._prefix + (text or ""), ""
        reason = reason if reason in (None, "length", "content_filter") else "stop"
        choice: Json = {"index": self._index, "text": text, "logprobs": None, "finish_reason": reason}
        if logprobs and (entries := logprobs.content):
            lengths = [len(entry.token) for entry in entries]
            *offsets, self._offset = itertools.accumulate(lengths, initial=self._offset)
            choice["logprobs"] = {
                "tokens": [entry.token for entry in entries],
                "token_logprobs": [entry.logprob for entry in entries],
                "top_logprobs": [{top.token: top.logprob for top in entry.top_logprobs} for entry in entries],
                "text_offset": offsets,
            }
        return choice
