"""Text Generation Inference: its OpenAI routes, and its native /generate and /generate_stream."""

import contextlib
import functools
import json
import math
import zlib
from collections.abc import Iterator

from hfclient.testing.fake.generation import FakeOutput, ForcedTool, ParsedRequest, parse_schema, tokenize
from hfclient.testing.fake.raw import DONE, BodyPart, RawResponse, document, events, plain_text
from hfclient.testing.fake.servers.openai import LOGPROB, FakeOpenAI, FakeRoute, RequestRejected, StreamedBody
from hfclient.types.constraints import Compiled, JsonSchema, Regex
from hfclient.types.json import Json

_ERROR_TYPES = {422: "validation", 424: "generation", 429: "overloaded"}
_FINISH_REASONS = {"stop_string": "stop_sequence", "length": "length"}
_EOS_TOKEN: Json = {"id": 2, "text": "</s>", "logprob": LOGPROB, "special": True}


class FakeTGI(FakeOpenAI):
    """TGI, with the quirks of its `version`."""

    name = "tgi"
    default_version = "3.3.6"
    checks_model = False

    def get_routes(self) -> dict[str, object]:
        info = {"router": "text-generation-router", "version": self.version, "model_id": self.model}
        return {**({} if self.is_before(2, 3) else super().get_routes()), "/info": info, "/health": {}}

    def model_card(self) -> Json:
        return {"id": self.model, "object": "model", "created": 0, "owned_by": self.model}

    def post_routes(self) -> dict[str, FakeRoute]:
        def native(stream: bool) -> FakeRoute:
            return FakeRoute(functools.partial(self._parse_native, stream), _respond_native, _stream_native)

        return {**super().post_routes(), "/generate": native(False), "/generate_stream": native(True)}

    def error_body(self, status: int, message: str) -> Json:
        return {"error": message, "error_type": _ERROR_TYPES.get(status, "incomplete_generation")}

    def malformed(self, message: str) -> RawResponse:
        return plain_text(f"Failed to deserialize the JSON body into the target type: {message}", 422)

    # Requests

    def parse(self, body: Json, *, chat: bool) -> ParsedRequest:
        return self._validate(super().parse({**body, "n": None}, chat=chat), body, native=False)

    def _parse_native(self, stream: bool, body: Json) -> ParsedRequest:
        parameters = body.get("parameters") or {}
        request = ParsedRequest.from_fields(
            **{name: parameters.get(name) for name in ("stop", "temperature")},
            seed=None if parameters.get("do_sample") is False else parameters.get("seed"),
            prompt=body["inputs"],
            stream=stream,
            include_usage=parameters.get("details"),
            max_tokens=parameters.get("max_new_tokens"),
            constraint=_parse_grammar(parameters.get("grammar")),
        )
        return self._validate(request, parameters, native=True)

    def constraint(self, body: Json, *, chat: bool) -> Compiled | None:
        return _parse_grammar(body.get("response_format")) if chat and not self.is_before(2, 1) else None

    def forced_tool(self, body: Json) -> ForcedTool | None:
        functions = [tool["function"] for tool in body.get("tools") or ()]
        tools = [{"function": {"parameters": one.get("arguments"), **one}} for one in functions]
        return super().forced_tool({**body, "tools": tools})

    def _validate(self, request: ParsedRequest, parameters: Json, *, native: bool) -> ParsedRequest:
        constraint = request.constraint
        lacks_properties = isinstance(constraint, JsonSchema) and "properties" not in constraint.schema
        needs_temperature = native or self.is_before(2, 0, 2)
        limit, used, wanted = self.context_length or math.inf, request.prompt_tokens, request.max_tokens or 1
        too_long = f"`inputs` tokens + `max_new_tokens` must be <= {limit}. Given: {used} `inputs` tokens"
        rules = {
            f"{too_long} and {wanted} `max_new_tokens`": used + wanted > limit,
            "`top_p` must be > 0.0 and < 1.0": parameters.get("top_p") == 1,
            "`temperature` must be strictly positive": needs_temperature and request.temperature == 0,
            "`stop` supports up to 4 stop sequences": len(request.stop) > 4,
            "Grammar must have a 'properties' field": lacks_properties and not self.is_before(2, 3),
        }
        if broken := [rule for rule, is_broken in rules.items() if is_broken]:
            error = self.error_body(422, f"Input validation error: {broken[0]}")
            if not request.stream:
                raise RequestRejected(document(error, 422))
            if not (native or self.is_before(2, 4, 1)):
                error = {"error": {"message": error["error"], "http_status_code": 422}}
            raise RequestRejected(events(error) if native else events(error, *self._done()))
        if request.max_tokens is None and self.is_before(3):
            request.max_tokens = 100
        request.stop_keeps = "string"
        return request

    # Replies

    def envelope(self, output: FakeOutput) -> Json:
        envelope = {**super().envelope(output), "id": "", "system_fingerprint": f"{self.version}-native"}
        return {**envelope, "object": "text_completion"} if self.is_before(2, 1) else envelope

    def finish_reason(self, output: FakeOutput) -> str:
        return _finish_reason(output, eos="eos_token" if self.is_before(2, 3) else "stop")

    def logprobs(self, tokens: list[str], *, chat: bool) -> Json:
        entries = [{"token": token, "logprob": LOGPROB, "top_logprobs": []} for token in tokens]
        return {"content": entries} if chat else super().logprobs(tokens, chat=False)

    def tool_call(self, name: str, arguments: str) -> Json:
        function: Json = {"description": None, "name": name, "arguments": arguments}
        if self.is_before(3, 2):
            with contextlib.suppress(ValueError):
                function["arguments"] = json.loads(arguments)
        return {"id": 0 if self.is_before(2, 0, 4) else "0", "type": "function", "function": function}

    def message(self, output: FakeOutput) -> Json:
        """It makes one call at most, and does not separate reasoning from the answer."""
        if output.tool_calls:
            return {"role": "assistant", "tool_calls": super().message(output)["tool_calls"][:1]}
        return {"role": "assistant", "content": "".join(_inline_reasoning(output))}

    def deltas(self, output: FakeOutput) -> Iterator[Json]:
        if not output.tool_calls:
            yield from ({"content": token} for token in _with_eos(_inline_reasoning(output), output))
            return
        name, tokens = output.tool_calls[0]
        call: Json = {"index": 0, "id": "0", "type": "function"}
        if not self.is_before(3, 2):
            for at, token in enumerate(tokens):
                function = {"name": None if at else name, "arguments": token}
                yield {"tool_calls": [{**call, "function": function}]}
            return
        # Older versions stream the text of their own grammar, and not just the arguments.
        inner = "".join(tokens).strip().removeprefix("{")
        tokens = tokenize(f'{{"function": {{"_name": {json.dumps(name)}{"" if inner == "}" else ", "}{inner}')
        if output.stop_cause != "length":
            tokens += ["}", "</s>"]
        for token in tokens:
            yield {"tool_calls": {**call, "id": "", "function": {"name": None, "arguments": token}}}

    def stream(self, output: FakeOutput) -> StreamedBody:
        request, envelope, counts = output.request, self.envelope(output), self.usage_fields(output)
        if not request.chat:
            *texts, last = _with_eos(output.content, output)
            tokens = [{**envelope, "choices": [self.choice(0, "", text=text)]} for text in texts]
            finish = {**envelope, "choices": [self.choice(0, _finish_reason(output), text=last)], **counts}
            return StreamedBody([], tokens, [finish, *self._done()])
        chunks: list[Json] = []
        for delta in self.deltas(output):
            token = delta.get("content")
            logprobs = self.logprobs([token], chat=True) if request.logprobs and token else None
            choice = self.choice(0, None, logprobs, delta={"role": "assistant", **delta})
            chunks.append({**envelope, "choices": [choice], "usage": None})
        if self.is_before(3, 2) or not output.tool_calls:
            chunks[-1]["choices"][0]["finish_reason"] = self.finish_reason(output)
        tail: list[Json] = [chunks.pop()]
        if request.include_usage and not self.is_before(3, 2):
            tail.append({**envelope, "choices": [], **counts})
        elif request.include_usage and not self.is_before(2, 3):
            tail[0] |= counts
        return StreamedBody([], chunks, [*tail, *self._done()])

    def _done(self) -> list[BodyPart]:
        return [] if self.is_before(2, 2) else [DONE]


def _parse_grammar(grammar: Json | None) -> Compiled | None:
    if grammar is None:
        return None
    value = grammar["value"]  # OpenAI's form lacks this key, and so is rejected
    if grammar["type"] == "regex":
        return Regex(value)
    return parse_schema(value["schema"] if grammar["type"] == "json_schema" else value)


def _finish_reason(output: FakeOutput, eos: str = "eos_token") -> str:
    return output.scripted_finish_reason or _FINISH_REASONS.get(output.stop_cause, eos)


def _inline_reasoning(output: FakeOutput) -> list[str]:
    return ["<think>", *output.reasoning, "</think>", *output.content] if output.reasoning else output.content


def _with_eos(tokens: list[str], output: FakeOutput) -> list[str]:
    """On OpenAI's routes the EOS token is a chunk with no text. A stream has at least one chunk."""
    return [*tokens, ""] if output.stop_cause == "eos" or not tokens else tokens


def _respond_native(output: FakeOutput) -> RawResponse:
    body: Json = {"generated_text": output.text}
    if output.request.include_usage:
        body["details"] = {**_native_details(output), "prefill": [], "tokens": _native_tokens(output)}
    prompt, generated = str(output.prompt_tokens), str(output.completion_tokens)
    return document(body, x_prompt_tokens=prompt, x_generated_tokens=generated)


def _stream_native(output: FakeOutput) -> StreamedBody:
    *chunks, last = (
        {"index": index, "token": token, "generated_text": None, "details": None}
        for index, token in enumerate(_native_tokens(output), 1)
    )
    if output.request.include_usage:
        last["details"] = {**_native_details(output), "input_length": output.prompt_tokens}
    return StreamedBody([], chunks, [{**last, "generated_text": output.text}])


def _native_details(output: FakeOutput) -> Json:
    reason, seed = _finish_reason(output), output.request.seed
    return {"finish_reason": reason, "generated_tokens": output.completion_tokens, "seed": seed}


def _native_tokens(output: FakeOutput) -> list[Json]:
    tokens: list[Json] = []
    for text in output.content:
        token_id = 3 + zlib.crc32(text.encode(errors="replace")) % 32000
        tokens.append({"id": token_id, "text": text, "logprob": LOGPROB, "special": False})
    return tokens if tokens and output.stop_cause in _FINISH_REASONS else [*tokens, _EOS_TOKEN]
