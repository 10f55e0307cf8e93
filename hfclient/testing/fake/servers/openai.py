"""OpenAI's API, exactly as its schema has it. The other fake servers override where they differ."""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import pydantic

from hfclient.errors import UsageError
from hfclient.testing.fake import retrieval
from hfclient.testing.fake.generation import (
    FakeOutput,
    ForcedTool,
    ParsedRequest,
    generate,
    parse_schema,
    tokenize,
)
from hfclient.testing.fake.raw import DONE, BodyPart, NetworkFault, RawResponse, document, encode, events
from hfclient.testing.fake.script import Failure, RecordedRequest, Reply, ScriptItem
from hfclient.types.constraints import Compiled
from hfclient.types.json import Json

LOGPROB = -0.25
USUAL_CONTEXT = 131_072
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_T = TypeVar("_T")
_ids = itertools.count(1)


class StreamedBody(NamedTuple):
    """The chunks of a stream. A script can cut it after any of those in `tokens`."""

    head: Sequence[Json]
    tokens: Sequence[Json]
    tail: Sequence[Json | BodyPart]
    framing: Callable[..., RawResponse] = events


class FakeRoute(NamedTuple):
    """How a POST route parses its request, and encodes a whole reply or a stream."""

    parse: Callable[[Json], ParsedRequest]
    respond: Callable[[FakeOutput], RawResponse]
    stream: Callable[[FakeOutput], StreamedBody]


class RequestRejected(Exception):
    """Raised while parsing a request that the real server would not accept."""

    def __init__(self, response: RawResponse) -> None:
        self.response = response


class FakeOpenAI:
    """An OpenAI-compatible server with no quirks."""

    name: ClassVar[str] = "openai"
    owner: ClassVar[str] = "system"
    default_version: ClassVar[str] = ""
    default_context_length: ClassVar[int | None] = None
    checks_model: ClassVar[bool] = True
    headers: ClassVar[dict[str, str]] = {}
    reasoning_key: ClassVar[str] = "reasoning"
    default_completion_tokens: ClassVar[int | None] = 16
    role_delta: ClassVar[Json | None] = {"role": "assistant", "content": ""}
    """The delta that comes before the first token."""

    def __init__(self, model: str | None, version: str | None, context_length: int | None) -> None:
        self.model = model or "fake-model"
        self.context_length = context_length or self.default_context_length
        self.version = version or self.default_version
        self._accepts_any_model = model is None or not self.checks_model

    def is_before(self, *version: int) -> bool:
        return tuple(map(int, re.findall(r"[0-9]+", self.version)[:3])) < version

    def restart(self) -> None:
        """Forget what earlier requests have set."""

    # Routing

    def get_routes(self) -> dict[str, object]:
        return {"/v1/models": {"object": "list", "data": [self.model_card()]}}

    def model_card(self) -> Json:
        return {"id": self.model, "object": "model", "created": 1, "owned_by": self.owner}

    def post_routes(self) -> dict[str, FakeRoute]:
        return {
            "/v1/chat/completions": FakeRoute(partial(self.parse, chat=True), self.respond, self.stream),
            "/v1/completions": FakeRoute(partial(self.parse, chat=False), self.respond, self.stream),
        }

    def retrieval_routes(self) -> dict[str, Callable[[Json], RawResponse]]:
        return {"/v1/embeddings": self.embeddings, "/v1/rerank": self.rerank}

    def handle(
        self, request: RecordedRequest, script: Callable[[RecordedRequest], ScriptItem]
    ) -> RawResponse:
        """`script` is called only for a request that the server accepts."""
        path = request.path.partition("?")[0]
        if request.method == "GET" and (page := self.get_routes().get(path)) is not None:
            return self._with_headers(document(page))
        if request.method == "POST" and (answer := self.retrieval_routes().get(path)) is not None:
            return self._retrieve(answer, request, script)
        if request.method != "POST" or (route := self.post_routes().get(path)) is None:
            return self.no_route(wrong_method=path in self.get_routes() or path in self.post_routes())
        try:
            parsed = self._parse(route, request.body)
        except RequestRejected as rejected:
            return rejected.response
        item = script(request)
        if isinstance(item, Reply):
            return self._with_headers(self._generate(route, parsed, item))
        return self.fail(item) if isinstance(item, Failure) else item

    def _retrieve(
        self,
        answer: Callable[[Json], RawResponse],
        request: RecordedRequest,
        script: Callable[[RecordedRequest], ScriptItem],
    ) -> RawResponse:
        """A `Reply` has nothing to say of numbers, so only a script's other items change the response."""
        try:
            response = self._read(answer, request.body)
            self._check_model(request.body.get("model"))
        except RequestRejected as rejected:
            return rejected.response
        item = script(request)
        if isinstance(item, Reply):
            return self._with_headers(response)
        return self.fail(item) if isinstance(item, Failure) else item

    def _read(self, parse: Callable[[Json], _T], body: object) -> _T:
        if not isinstance(body, dict):
            raise RequestRejected(self.not_an_object())
        try:
            return parse(body)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise RequestRejected(self.malformed(f"{problem['loc'][0]}: {problem['msg']}")) from None
        except KeyError as error:
            raise RequestRejected(self.malformed(f"missing field {error}")) from None
        except (UsageError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise RequestRejected(self.malformed(f"The request is malformed: {error}")) from None

    def _check_model(self, model: object) -> None:
        if not (self._accepts_any_model or model is None or self.serves(str(model))):
            raise RequestRejected(self.unknown_model(str(model)))

    def _parse(self, route: FakeRoute, body: object) -> ParsedRequest:
        request = self._read(route.parse, body)
        self._check_model(request.model)
        if (limit := self.context_length) is not None:
            self.check_context(request, limit)
            room = max(1, limit - request.prompt_tokens)
            request.max_tokens = min(request.max_tokens or room, room)
        return request

    def _generate(self, route: FakeRoute, request: ParsedRequest, reply: Reply) -> RawResponse:
        try:
            output = self.generate(request, reply)
        except UsageError as error:
            return self.fail(Failure(400, str(error)))
        fault, after = NetworkFault.DISCONNECT, reply.cut_after
        if after is None:
            fault, after = NetworkFault.STALL, reply.stall_after
        if not request.stream:  # such a reply is sent only when complete, so a fault hides all of it
            return route.respond(output) if after is None else RawResponse([fault], None)
        head, tokens, tail, framing = route.stream(output)
        return framing(*head, *tokens, *tail) if after is None else framing(*head, *tokens[:after], fault)

    def _with_headers(self, response: RawResponse) -> RawResponse:
        response.headers |= self.headers
        return response

    # Embeddings and reranking

    def truncates(self, body: Json) -> bool:
        return False

    def fit_texts(self, texts: str | list[str], body: Json) -> tuple[list[str], int]:
        """The texts as the model sees them, and their tokens."""
        fitted = []
        for text in [texts] if isinstance(texts, str) else texts:
            tokens, limit = tokenize(text), self.context_length
            if limit is not None and len(tokens) > limit and not self.truncates(body):
                self.reject_long_text(len(tokens), limit)
            fitted.append(tokens[:limit])
        return ["".join(tokens) for tokens in fitted], sum(map(len, fitted))

    def reject_long_text(self, tokens: int, limit: int) -> NoReturn:
        self.reject(
            f"This model's maximum context length is {limit} tokens. Your request has {tokens} input tokens."
        )

    def embeddings(self, body: Json) -> RawResponse:
        texts, tokens = self.fit_texts(body["input"], body)
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": retrieval.embed(text, body.get("dimensions")),
            }
            for index, text in enumerate(texts)
        ]
        return self._retrieved({"object": "list", "data": data}, body, tokens)

    def rerank(self, body: Json) -> RawResponse:
        documents, tokens = self.fit_texts(body["documents"], body)
        scores = [self.relevance(body["query"], document) for document in documents]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.get("top_n")]
        results = [{"index": index, "relevance_score": scores[index]} for index in best]
        return self._retrieved({"results": results}, body, tokens)

    def relevance(self, query: str, document: str) -> float:
        return retrieval.relevance(query, document)

    def _retrieved(self, fields: Json, body: Json, tokens: int) -> RawResponse:
        counts = {"prompt_tokens": tokens, "total_tokens": tokens}
        return document({**fields, "model": body.get("model") or self.model, "usage": counts})

    # Errors

    def error_body(self, status: int, message: str) -> Json:
        return {"error": {"message": message, "type": self.error_type(status), "param": None, "code": None}}

    def error_type(self, status: int) -> str:
        return _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")

    def fail(self, failure: Failure) -> RawResponse:
        response = document(self.error_body(failure.status, failure.message), failure.status)
        if failure.retry_after is not None:
            response.headers["Retry-After"] = f"{failure.retry_after:.3f}".rstrip("0").rstrip(".")
        return self._with_headers(response)

    def error(self, status: int, message: str) -> RawResponse:
        return self.fail(Failure(status, message))

    def reject(self, message: str, *, status: int = 400) -> NoReturn:
        raise RequestRejected(self.error(status, message))

    def no_route(self, *, wrong_method: bool) -> RawResponse:
        return self.error(404, "Not Found")

    def malformed(self, message: str) -> RawResponse:
        return self.error(400, message)

    def not_an_object(self) -> RawResponse:
        return self.malformed("The body must be a JSON object.")

    def unknown_model(self, name: str) -> RawResponse:
        return self.fail(Failure(404, f"model '{name}' not found"))

    def loading(self, method: str) -> RawResponse | None:
        """The response during a cold start. For most servers it comes from a dedicated endpoint's proxy."""
        return document({"error": "503 Service Unavailable", "code": "SERVICE_UNAVAILABLE"}, 503)

    # Requests

    def serves(self, model: str) -> bool:
        return model == self.model

    def parse(self, body: Json, *, chat: bool) -> ParsedRequest:
        fields = {name: body.get(name) for name in ("model", "stream", "stop", "seed", "temperature", "n")}
        fields["include_usage"] = (body.get("stream_options") or {}).get("include_usage")
        if chat:
            fields["prompt"] = _render_messages(body["messages"])
            fields["max_tokens"] = body.get("max_completion_tokens", body.get("max_tokens"))
            fields |= {"logprobs": body.get("logprobs"), "forced_tool": self.forced_tool(body)}
        else:
            fields["max_tokens"] = body.get("max_tokens", self.default_completion_tokens)
            fields |= {"prompt": body["prompt"], "logprobs": body.get("logprobs") is not None}
        return ParsedRequest.from_fields(**fields, chat=chat, constraint=self.constraint(body, chat=chat))

    def check_context(self, request: ParsedRequest, limit: int) -> None:
        used, wanted = request.prompt_tokens, request.max_tokens or 0
        if used + wanted > limit:
            message = (
                f"This model's maximum context length is {limit} tokens. However, you requested "
                f"{used + wanted} tokens ({used} in the messages, {wanted} in the completion)."
            )
            raise RequestRejected(coded_error("context_length_exceeded", "messages", message))

    def forced_tool(self, body: Json) -> ForcedTool | None:
        tools, choice = [tool["function"] for tool in body.get("tools") or ()], body.get("tool_choice")
        if isinstance(choice, dict):
            named = {tool["name"]: tool for tool in tools}[choice["function"]["name"]]
            return ForcedTool(**named, is_named=True)
        return ForcedTool(**tools[0]) if choice == "required" else None

    def constraint(self, body: Json, *, chat: bool) -> Compiled | None:
        """Like the real servers, each fake one ignores the fields that it does not know."""
        form = body.get("response_format") or {}
        if chat and form.get("type") == "json_schema":
            return parse_schema(form["json_schema"]["schema"])
        return parse_schema({"type": "object"}) if chat and form.get("type") == "json_object" else None

    # The parts of a reply

    def envelope(self, output: FakeOutput) -> Json:
        kind = "chat.completion.chunk" if output.request.stream else "chat.completion"
        prefix, kind = ("chatcmpl", kind) if output.request.chat else ("cmpl", "text_completion")
        model = (output.request.model if self.checks_model else None) or self.model
        return {"id": f"{prefix}-{next(_ids)}", "object": kind, "created": int(time.time()), "model": model}

    def usage_fields(self, output: FakeOutput) -> Json:
        return {"usage": usage(output.prompt_tokens, output.completion_tokens * output.request.n)}

    def finish_reason(self, output: FakeOutput) -> str:
        reason = "stop" if output.stop_cause in ("eos", "stop_string") else output.stop_cause
        return output.scripted_finish_reason or reason

    def choice(self, index: int, reason: str | None, logprobs: Json | None = None, **fields: Any) -> Json:
        return {"index": index, **fields, "logprobs": logprobs, "finish_reason": reason}

    def logprobs(self, tokens: list[str], *, chat: bool) -> Json:
        if chat:
            return {"content": logprob_entries(tokens), "refusal": None}
        tops = [{token: LOGPROB} for token in tokens]
        return {"tokens": tokens, "token_logprobs": [LOGPROB] * len(tokens), "top_logprobs": tops}

    def tool_call(self, name: str, arguments: str) -> Json:
        function = {"name": name, "arguments": arguments}
        return {"id": f"call_{next(_ids)}", "type": "function", "function": function}

    def message(self, output: FakeOutput) -> Json:
        content = output.text or (None if output.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if output.reasoning:
            message[self.reasoning_key] = "".join(output.reasoning)
        if calls := output.tool_calls:
            message["tool_calls"] = [self.tool_call(name, "".join(tokens)) for name, tokens in calls]
        return message

    def deltas(self, output: FakeOutput) -> Iterator[Json]:
        chat = output.request.chat  # a plain completion has only text
        yield from ({self.reasoning_key: token} for token in output.reasoning if chat)
        yield from ({"content": token} for token in output.content)
        for index, (name, tokens) in enumerate(output.tool_calls if chat else ()):
            yield from ({"tool_calls": [delta]} for delta in self.tool_call_deltas(index, name, tokens))

    def tool_call_deltas(self, index: int, name: str, tokens: list[str]) -> Iterator[Json]:
        yield {"index": index, **self.tool_call(name, "".join(tokens[:1]))}
        yield from ({"index": index, "function": {"arguments": token}} for token in tokens[1:])

    # Replies

    def generate(self, request: ParsedRequest, reply: Reply) -> FakeOutput:
        return generate(request, reply)

    def respond(self, output: FakeOutput) -> RawResponse:
        return document(self.body(output))

    def body(self, output: FakeOutput) -> Json:
        request, choices = output.request, []
        logprobs = self.logprobs(output.content, chat=request.chat) if request.logprobs else None
        for index in range(request.n):
            fields = {"message": self.message(output)} if request.chat else {"text": output.text}
            choices.append(self.choice(index, self.finish_reason(output), logprobs, **fields))
        return {**self.envelope(output), "choices": choices, **self.usage_fields(output)}

    def stream(self, output: FakeOutput) -> StreamedBody:
        request, envelope, indexes = output.request, self.envelope(output), range(output.request.n)

        def chunk(index: int, delta: Json, reason: str | None = None) -> Json:
            token = delta.get("content") or ""
            logprobs = self.logprobs([token], chat=request.chat) if request.logprobs and token else None
            fields = {"delta": delta} if request.chat else {"text": token}
            return {**envelope, "choices": [self.choice(index, reason, logprobs, **fields)]}

        head = [chunk(index, self.role_delta) for index in indexes if request.chat and self.role_delta]
        tokens = [chunk(index, delta) for index in indexes for delta in self.deltas(output)]
        tail = [chunk(index, {}, self.finish_reason(output)) for index in indexes]
        if request.include_usage:
            tail.append({**envelope, "choices": [], **self.usage_fields(output)})
        return StreamedBody(head, tokens, [*tail, DONE])


def coded_error(code: str, param: str, message: str) -> RawResponse:
    error = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
    return document({"error": error}, 400)


def finish_on_last_token(stream: StreamedBody) -> StreamedBody:
    """Give each choice's finish reason in the chunk of its last token."""
    tokens, tail = list(stream.tokens), list(stream.tail)
    for position, chunk in enumerate(tail):
        if isinstance(chunk, dict) and chunk["choices"]:
            finish = chunk["choices"][0]
            if own := [at for at, one in enumerate(tokens) if one["choices"][0]["index"] == finish["index"]]:
                tail[position] = last = tokens.pop(own[-1])
                last["choices"][0]["finish_reason"] = finish["finish_reason"]
    return stream._replace(tokens=tokens, tail=tail)


def usage(prompt: int, generated: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


def logprob_entries(tokens: list[str]) -> list[Json]:
    entries = [{"token": token, "logprob": LOGPROB, "bytes": list(token.encode())} for token in tokens]
    return [{**entry, "top_logprobs": [entry]} for entry in entries]


def _render_messages(messages: object) -> str:
    if not (messages and isinstance(messages, list) and all(isinstance(one, dict) for one in messages)):
        raise UsageError("messages must be a non-empty list of objects")
    turns = [(message["role"], message.get("content") or "") for message in messages]
    return "\n".join(f"{role} {_render_content(content)}" for role, content in turns)


def _render_content(content: object) -> str:
    if isinstance(content, str):
        return content
    return re.sub(r"data:image/[a-z]+;base64,[A-Za-z0-9+/=]*", "image", encode(content).decode())  # not text
