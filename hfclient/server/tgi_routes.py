"""TGI's routes. They report single tokens, so the model is always asked for a stream."""

import importlib.metadata
from collections.abc import AsyncGenerator

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from hfclient.backends.http.protocols.tgi import TGIDetails, TGIStreamEvent, TGIToken
from hfclient.client import streams
from hfclient.server.config import Config
from hfclient.server.errors import HTTPError
from hfclient.server.model import GenerationStream, ServedModel
from hfclient.server.protocol import MAX_STOP_SEQUENCES, GenerateParameters, GenerateRequest
from hfclient.server.responses import EventStreamResponse, encode_in_slices, json_response
from hfclient.types.json import Json
from hfclient.types.results import Token

# Not a bare number, which clients would compare with TGI's own releases.
_VERSION = f"hfclient {importlib.metadata.version('hfclient')}"
_END_TOKEN = TGIToken(id=0, text="", logprob=None, special=True)


async def info(model: ServedModel, config: Config, request: Request) -> Response:
    context_length = model.handle.info.context_length
    body = {
        "model_id": await model.find_name(),
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": config.max_requests,
        "max_best_of": 1,
        "max_stop_sequences": MAX_STOP_SEQUENCES,
        "max_input_tokens": context_length - 1 if context_length else 0,
        "max_total_tokens": context_length or 0,
        "max_client_batch_size": 1,
        "validation_workers": 1,
        "router": "hfclient",
        "version": _VERSION,
        "local": model.handle.info.is_local,
    }
    return json_response(body)


async def generate(model: ServedModel, request: GenerateRequest, *, stream: bool | None = None) -> ASGIApp:
    """`stream=None` is the root route, where the body chooses and an unstreamed answer comes in a list."""
    if request.stream if stream is None else stream:
        return EventStreamResponse(_events(model, request, with_details=request.parameters.details))
    events = [event async for event in _events(model, request, with_details=True)]
    body: Json = {"generated_text": events[-1].generated_text or ""}
    details = events[-1].details
    assert details is not None
    headers = {"X-Generated-Tokens": str(details.generated_tokens)}
    if details.input_length:
        headers["X-Prompt-Tokens"] = str(details.input_length)
    if request.parameters.details:
        events = [event for event in events if event.token is not _END_TOKEN]
        shared = details.model_dump(exclude_unset=True, exclude={"input_length"})
        body["details"] = {**shared, "prefill": [], "tokens": [event.token for event in events]}
        if request.parameters.top_n_tokens:
            body["details"]["top_tokens"] = [event.top_tokens or [] for event in events]
    text = await encode_in_slices(body)
    return json_response(f"[{text}]" if stream is None else text, headers=headers)


async def _events(
    model: ServedModel, request: GenerateRequest, *, with_details: bool
) -> AsyncGenerator[TGIStreamEvent]:
    """An event for each token. The last one also carries the whole text, and the details."""
    parameters = request.parameters
    # Only logprobs show the stop string, which the local engine keeps out of the text.
    needs_logprobs = bool(model.handle.info.is_local and parameters.details and parameters.stop)
    arguments = await model.offload(lambda: request.call(model.defaults, logprobs=needs_logprobs))
    count, last = 0, None
    async with model.generate(arguments) as stream:
        async for event in stream:
            for token in streams.tokens(event):
                if last is not None:  # text that was held back for a stop string which never came
                    last.token.text += token.text
                    last.token.special &= not token.text
                    continue
                count += 1
                step = TGIStreamEvent(index=count, token=_token(token), generated_text=None, details=None)
                logprobs = event.chunk.choices[0].logprobs
                if logprobs and logprobs.content and (top := logprobs.content[0].top_logprobs):
                    step.top_tokens = [_token(Token(None, entry.token, entry.logprob)) for entry in top]
                if count == parameters.max_new_tokens:
                    last = step
                else:
                    yield step
    usage = stream.result.usage
    details = TGIDetails(
        finish_reason=_finish_reason(stream, parameters),
        generated_tokens=usage.completion_tokens if usage else count,
        seed=parameters.seed if 0 <= (parameters.seed or 0) < 2**64 else arguments.request.params.get("seed"),
        input_length=usage.prompt_tokens if usage else 0,
    )
    last = last or TGIStreamEvent(index=count + 1, token=_END_TOKEN)
    last.generated_text = (request.inputs if parameters.return_full_text else "") + stream.result.text
    last.details = details if with_details else None
    yield last


def _token(token: Token) -> TGIToken:
    """The format requires an id, and most upstreams give none. Clients skip the text of a special token."""
    special = token.special and not token.text
    return TGIToken(id=token.id or 0, text=token.text, logprob=token.logprob, special=special)


def _finish_reason(stream: GenerationStream, parameters: GenerateParameters) -> str:
    """Raises where the response would have no way to say that the answer is incomplete."""
    choice = stream.result.choices[0]
    if choice.finish_reason == "content_filter":
        raise HTTPError(422, "output_invalid", "The upstream's content filter cut the answer short.")
    if stream.truncated and not parameters.details:
        message = (
            "The answer ran out of tokens before its grammar was complete. Raise max_new_tokens, "
            "or set details to get the unfinished text with the finish_reason 'length'."
        )
        raise HTTPError(422, "output_truncated", message)
    if choice.finish_reason == "length":
        return "length"
    is_stopped, _ = stream.stop_string(parameters.stop)
    return "stop_sequence" if is_stopped else "eos_token"
