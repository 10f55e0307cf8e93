"""/v1/responses: the answer as OpenAI's output items and events."""

import time
from collections.abc import Iterator
from functools import partial

from starlette.types import ASGIApp

from hfclient.server.apis.blocks import AnswerBlock, BlockWriter, respond
from hfclient.server.apis.responses_request import ResponsesRequest
from hfclient.server.model import GenerationStream, ServedModel
from hfclient.server.protocol import chat_call
from hfclient.types.json import Json
from hfclient.types.wire import Usage

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p"}


async def create_response(model: ServedModel, request: ResponsesRequest) -> ASGIApp:
    arguments = await model.offload(lambda: chat_call(request.as_chat(), model.defaults))
    return await respond(model.generate(arguments), arguments, partial(_ResponseWriter, request))


class _ResponseWriter(BlockWriter):
    """Writes each block as an output item. A text's item has one part."""

    def __init__(self, request: ResponsesRequest, stream: GenerationStream) -> None:
        super().__init__(stream)
        self._request = request
        self._created = int(time.time())
        self._count = 0
        # There is no summariser. A client that asks for a summary reads nothing else, so it gets the whole.
        self._summarises = bool(request.reasoning.summary or request.reasoning.generate_summary)

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def open(self, block: AnswerBlock) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, is_new=True))
        if block.kind not in ("call", "state"):
            yield self._part_event(block, "added", "")

    def add(self, block: AnswerBlock, text: str) -> Iterator[Json]:
        yield self._text_event(block, "delta", delta=text)

    def close(self, block: AnswerBlock) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done", name=block.name, arguments=block.text)
        elif block.kind != "state":
            yield self._text_event(block, "done", **{_text_field(block): block.text})
            yield self._part_event(block, "done", block.text)
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def end(self, extras: Json) -> Iterator[Json]:
        response = self.body() | extras
        yield self._event(response["status"], response=response)

    def body(self) -> Json:
        result = self.stream.result
        reason = _INCOMPLETE.get(result.choices[0].finish_reason)
        return self._response("incomplete" if reason else "completed") | {
            "incomplete_details": reason and {"reason": reason},
            "output": [self._item(block) for block in self.blocks],
            "usage": result.usage and _response_usage(result.usage),
        }

    def _response(self, status: str) -> Json:
        request = self._request
        given = request.model_dump(include={*_ECHOED, "tools", "tool_choice"})
        return {
            **given,
            "id": f"resp_{self.key}",
            "object": "response",
            "created_at": self._created,
            "model": self.stream.model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "tools": given["tools"] or [],
            "tool_choice": given["tool_choice"] or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "text": {"format": request.text.format or {"type": "text"}},
            "reasoning": {"effort": request.reasoning.effort, "summary": request.reasoning.summary},
        }

    def _item(self, block: AnswerBlock, *, is_new: bool = False) -> Json:
        status = "in_progress" if is_new else "incomplete" if block.is_cut else "completed"
        item: Json = {"id": _item_id(block)}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", "status": status, **call}
        if block.kind == "state":
            return item | {"type": "reasoning", "summary": [], "encrypted_content": block.text}
        parts = [] if is_new else [self._part(block, block.text)]
        if block.kind != "reasoning":
            return item | {"type": "message", "role": "assistant", "status": status, "content": parts}
        if self._summarises:
            return item | {"type": "reasoning", "summary": parts}
        return item | {"type": "reasoning", "summary": [], "content": parts}

    def _part(self, block: AnswerBlock, text: str) -> Json:
        if block.kind == "content":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        if block.kind == "refusal":
            return {"type": "refusal", "refusal": text}
        return {"type": "summary_text" if self._summarises else "reasoning_text", "text": text}

    def _is_summary(self, block: AnswerBlock) -> bool:
        return block.kind == "reasoning" and self._summarises

    def _part_event(self, block: AnswerBlock, step: str, text: str) -> Json:
        name = "reasoning_summary_part" if self._is_summary(block) else "content_part"
        return self._event(f"{name}.{step}", **self._place(block), part=self._part(block, text))

    def _text_event(self, block: AnswerBlock, step: str, **fields: object) -> Json:
        if block.kind == "call":
            name = "function_call_arguments"
        elif self._is_summary(block):
            name = "reasoning_summary_text"
        else:
            name = self._part(block, "")["type"]
        if block.kind == "content":
            fields["logprobs"] = []
        return self._event(f"{name}.{step}", **self._place(block), **fields)

    def _place(self, block: AnswerBlock) -> Json:
        place: Json = {"item_id": _item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["summary_index" if self._is_summary(block) else "content_index"] = 0
        return place

    def _event(self, name: str, /, **fields: object) -> Json:
        self._count += 1
        return {"type": f"response.{name}", "sequence_number": self._count - 1, **fields}


def _text_field(block: AnswerBlock) -> str:
    return "refusal" if block.kind == "refusal" else "text"


def _item_id(block: AnswerBlock) -> str:
    """Clients tell OpenAI's kinds of item by these prefixes."""
    prefix = {"call": "fc", "reasoning": "rs", "state": "rs"}.get(block.kind, "msg")
    return f"{prefix}_{block.key}"


def _response_usage(usage: Usage) -> Json:
    prompt, answer = usage.prompt_tokens_details, usage.completion_tokens_details
    cached, reasoning = prompt and prompt.cached_tokens, answer and answer.reasoning_tokens
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": cached or 0, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning or 0},
        "total_tokens": usage.total_tokens,
    }
