"""/v1/messages: the answer as Anthropic's content blocks and events."""

import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Iterator
from functools import partial

from starlette.types import ASGIApp

from hfclient.backends.http.protocols.overflow import smaller_limit
from hfclient.client.counting import count_prompt
from hfclient.client.parameters import Arguments
from hfclient.errors import ContextOverflow, Unsupported
from hfclient.server.apis.anthropic_request import MessagesRequest
from hfclient.server.apis.blocks import AnswerBlock, BlockWriter, respond
from hfclient.server.errors import HTTPError
from hfclient.server.model import GenerationStream, ServedModel
from hfclient.server.protocol import chat_call
from hfclient.server.responses import json_response
from hfclient.types.json import Json
from hfclient.types.wire import Usage

_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal", "tool_calls": "tool_use"}
# Clients send thinking back as thinking only if it has a signature. We check none.
_SIGNATURE = "hfclient"


async def create_message(model: ServedModel, request: MessagesRequest) -> ASGIApp:
    # Only logprobs show the stop string, which the local engine keeps out of the text.
    is_local = all(route.backend.info.is_local for route in model.handle.routes)
    more = {"logprobs": True} if is_local and request.stop_sequences else {}
    arguments = await model.offload(lambda: chat_call(request.as_chat() | more, model.defaults))
    new_writer = partial(_MessageWriter, request.stop_sequences or [])
    return await respond(_generate_in_context(model, arguments), arguments, new_writer)


@contextlib.asynccontextmanager
async def _generate_in_context(model: ServedModel, arguments: Arguments) -> AsyncIterator[GenerationStream]:
    """This API requires `max_tokens`, so frameworks send thousands, and it need not fit the context.

    vLLM and TGI refuse such a limit, and are asked again with one that fits.
    """
    async with contextlib.AsyncExitStack() as stack:
        while True:
            try:
                stream = await stack.enter_async_context(model.generate(arguments))
                break
            except ContextOverflow as error:
                request = arguments.request
                if not (limit := smaller_limit(request.params.get("max_tokens", 0), error)):
                    raise
                request = dataclasses.replace(request, params={**request.params, "max_tokens": limit})
                arguments = arguments._replace(request=request)
            except Unsupported as error:
                arguments = _without_effort(arguments, error)
        yield stream


def _without_effort(arguments: Arguments, refusal: Unsupported) -> Arguments:
    """Clients turn thinking off as a matter of course, also where an upstream such as TGI has no switch."""
    params = dict(arguments.request.params)
    effort = params.pop("reasoning_effort", None)
    if effort is None or refusal.code != "needs_local":
        raise refusal
    if effort != "none":
        message = f"{refusal} On this route, thinking and output_config.effort set reasoning_effort."
        raise HTTPError(400, "unsupported", message)
    return arguments._replace(request=dataclasses.replace(arguments.request, params=params))


async def count_message_tokens(model: ServedModel, request: MessagesRequest) -> ASGIApp:
    arguments = await model.offload(lambda: chat_call(request.as_chat(), model.defaults))
    try:
        count = await count_prompt(model.observed_handle, lambda: arguments)
    except Unsupported as error:
        plainer = _without_effort(arguments, error)
        count = await count_prompt(model.observed_handle, lambda: plainer)
    return json_response({"input_tokens": count})


class _MessageWriter(BlockWriter):
    """Writes each block as a content block."""

    keeps_cut_calls = False  # a call's input must be an object, and any object would look complete

    def __init__(self, stops: list[str], stream: GenerationStream) -> None:
        super().__init__(stream)
        self._stops = stops

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def open(self, block: AnswerBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def add(self, block: AnswerBlock, text: str) -> Iterator[Json]:
        if block.kind == "call":
            yield _block_delta(block, type="input_json_delta", partial_json=text)
        elif block.kind == "reasoning":
            yield _block_delta(block, type="thinking_delta", thinking=text)
        else:
            yield _block_delta(block, type="text_delta", text=text)

    def close(self, block: AnswerBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _block_delta(block, type="signature_delta", signature=_SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, extras: Json) -> Iterator[Json]:
        usage = _message_usage(self.stream.result.usage)
        yield {"type": "message_delta", "delta": self._stop(), "usage": usage, **extras}
        yield {"type": "message_stop"}

    def body(self) -> Json:
        content = [_content(block, block.text) for block in self.blocks]
        usage = _message_usage(self.stream.result.usage)
        return self._message() | self._stop() | {"content": content, "usage": usage}

    def _message(self) -> Json:
        """As it begins. Backends count the prompt only at the end."""
        return {
            "id": f"msg_{self.key}",
            "type": "message",
            "role": "assistant",
            "model": self.stream.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _message_usage(None),
        }

    def _stop(self) -> Json:
        choice = self.stream.result.choices[0]
        reason = "refusal" if choice.message.refusal else _STOP_REASONS.get(choice.finish_reason)
        if reason is not None:
            return {"stop_reason": reason, "stop_sequence": None}
        is_stopped, stop = self.stream.stop_string(self._stops)
        return {"stop_reason": "stop_sequence" if is_stopped else "end_turn", "stop_sequence": stop}


def _content(block: AnswerBlock, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _tool_input(text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if block.kind == "state":
        return {"type": "redacted_thinking", "data": block.text}
    return {"type": "text", "text": text}


def _tool_input(arguments: str) -> object:
    return json.loads(arguments) if arguments else {}


def _block_delta(block: AnswerBlock, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _message_usage(usage: Usage | None) -> Json:
    """The format requires numbers. `input_tokens` is the whole prompt, cached or not."""
    if usage is None:
        return {"input_tokens": 0, "output_tokens": 0}
    return {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
