"""The body of /v1/messages, and the chat request that it stands for."""

import json
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from hfclient.client.parameters import only_one
from hfclient.server.apis.turns import PartModel, Parts, Transcript, only_types, picture
from hfclient.server.errors import HTTPError, invalid_request
from hfclient.server.messages import FailFastList
from hfclient.server.protocol import MAX_STOP_SEQUENCES, RequestModel
from hfclient.types.json import Json

# No backend counts its thinking, so a budget can only choose a level: each, from this many tokens up.
_BUDGETS = {"high": 16_384, "medium": 4_096, "low": 0}


class _TextBlock(PartModel):
    """Text."""

    type: Literal["text"]
    text: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class _InlineSource(PartModel):
    """A picture's bytes."""

    media_type: str
    data: str


class _ImageBlock(PartModel):
    """A picture. The server fetches no URL or file."""

    type: Literal["image"]
    source: Annotated[_InlineSource, only_types("image source", "base64")]

    def as_chat(self) -> Json:
        return picture(f"data:{self.source.media_type};base64,{self.source.data}")


class _ToolUseBlock(PartModel):
    """An earlier tool call."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


_ResultBlock = Annotated[
    _TextBlock | _ImageBlock, Field(discriminator="type"), only_types("tool result", "text", "image")
]


class _ToolResultBlock(PartModel):
    """A tool's result."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts[_ResultBlock] | None = None
    is_error: bool | None = None

    def parts(self) -> list[Json]:
        """A chat has no flag for a failure, so the text says it."""
        parts = [part.as_chat() for part in self.content or ()]
        return [{"type": "text", "text": "The tool failed."}, *parts] if self.is_error else parts


class _ThinkingBlock(PartModel):
    """Earlier reasoning."""

    type: Literal["thinking"]
    thinking: str


class _RedactedBlock(PartModel):
    """Earlier reasoning that only its provider can read."""

    type: Literal["redacted_thinking"]
    data: str


_ContentBlock = Annotated[
    _TextBlock | _ImageBlock | _ToolUseBlock | _ToolResultBlock | _ThinkingBlock | _RedactedBlock,
    Field(discriminator="type"),
    only_types("content", "text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"),
]


class _AnthropicMessage(PartModel):
    """One turn. A user's holds the results of tools too."""

    role: Literal["user", "assistant", "system"]
    content: Parts[_ContentBlock]

    def add_to(self, transcript: Transcript) -> None:
        if self.role == "assistant":
            self._add_answer(transcript)
            return
        parts = []
        for block in self.content:
            if isinstance(block, _TextBlock | _ImageBlock):
                parts.append(block.as_chat())
            elif isinstance(block, _ToolResultBlock):
                transcript.add_result(block.tool_use_id, block.parts())
            else:
                raise invalid_request(f"Only an assistant's message may hold {block.type}.", "messages")
        if self.role == "system":
            transcript.add_system(parts)
        elif parts or not self.content:
            transcript.add_user(parts)

    def _add_answer(self, transcript: Transcript) -> None:
        parts = []
        for block in self.content:
            if isinstance(block, _ToolUseBlock):
                transcript.add_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            elif isinstance(block, _ThinkingBlock):
                transcript.add_reasoning(block.thinking)
            elif isinstance(block, _RedactedBlock):
                transcript.add_state(block.data)
            elif isinstance(block, _ToolResultBlock):
                raise invalid_request("Only a user's message may hold tool_result.", "messages")
            else:
                parts.append(block.as_chat())
        if parts:
            transcript.add_answer(parts)


class _CustomTool(RequestModel):
    """A tool that the client runs."""

    ignored_fields = ("type", "cache_control", "eager_input_streaming")
    unsupported_fields: ClassVar[Mapping[str, object]] = {
        "defer_loading": False,
        "allowed_callers": ["direct"],
        "input_examples": [],
    }
    alternatives: ClassVar[Mapping[str, str]] = {"input_examples": "Put them in the tool's description."}

    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _AnthropicToolChoice(RequestModel):
    """Anthropic's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_chat(self) -> Json:
        if (self.type == "tool") != (self.name is not None):
            message = 'tool_choice needs a name if its type is "tool", and takes none otherwise.'
            raise invalid_request(message, "tool_choice")
        choice: object = "required" if self.type == "any" else self.type
        if self.type == "tool":
            choice = {"type": "function", "function": {"name": self.name}}
        disables = self.disable_parallel_tool_use
        return {"tool_choice": choice, "parallel_tool_calls": None if disables is None else not disables}


class _ThinkingOptions(RequestModel):
    """Anthropic's `thinking`."""

    unsupported_fields: ClassVar[Mapping[str, object]] = {"display": "summarized"}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class _OutputFormat(RequestModel):
    """A schema for the answer."""

    ignored_fields = ("schema",)  # it is read through an alias, since Pydantic has a method of that name

    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _OutputConfig(RequestModel):
    """Anthropic's `output_config`."""

    effort: str | None = None
    format: _OutputFormat | None = None


def _refuse_thread(value: object) -> None:
    """On this code, the anthropic package's tool runner goes on without one."""
    message = "This server stores nothing, so it has no thread. Drop it, and send the whole conversation."
    raise HTTPError(400, "unsupported", message, details={"error_code": "thread_unsupported_request"})


class MessagesRequest(RequestModel):
    """The body of /v1/messages, and of /v1/messages/count_tokens."""

    has_pictures = True
    ignored_fields = ("model", "metadata", "service_tier", "cache_control", "speed")
    unsupported_fields: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("container", "context_management", "inference_geo")),
        "mcp_servers": [],
    }

    thread: Annotated[None, BeforeValidator(_refuse_thread)] = None
    messages: Annotated[FailFastList[_AnthropicMessage], Field(min_length=1)]
    system: Parts[Annotated[_TextBlock, only_types("system content", "text")]] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Annotated[FailFastList[str], Field(max_length=MAX_STOP_SEQUENCES)] | None = None
    tools: FailFastList[Annotated[_CustomTool, only_types("tool", "custom", default="custom")]] | None = None
    tool_choice: _AnthropicToolChoice | None = None
    thinking: (
        Annotated[_ThinkingOptions, only_types("thinking", "enabled", "adaptive", "disabled")] | None
    ) = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None
    """The beta's name for `output_config.format`."""
    stream: bool = False

    def as_chat(self) -> Json:
        transcript = Transcript()
        transcript.add_system([block.as_chat() for block in self.system or ()])
        for message in self.messages:
            message.add_to(transcript)
        messages = transcript.messages()
        # In this API, a last message of the assistant's is the beginning of the answer.
        continues = bool(messages) and messages[-1]["role"] == "assistant"
        if continues and "tool_calls" in messages[-1]:
            raise invalid_request("The last message calls a tool. Send its tool_result after it.", "messages")
        if continues and not messages[-1].get("content"):
            continues, messages = False, messages[:-1]
        form = only_one(format=self.output_config.format, output_format=self.output_format)
        return {
            **self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k", "stream"}),
            **(self.tool_choice.as_chat() if self.tool_choice else {}),
            "messages": messages,
            "continue_final_message": continues,
            "stop": self.stop_sequences,
            "tools": self.tools and [tool.model_dump(exclude_none=True) for tool in self.tools],
            "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.json_schema}},
            "reasoning_effort": self._effort(),
        }

    def _effort(self) -> str | None:
        thinking, effort = self.thinking, self.output_config.effort
        if thinking is not None and thinking.type == "disabled":
            return "none"
        if thinking is None or thinking.type == "adaptive" or effort is not None:
            return effort
        return next(level for level, least in _BUDGETS.items() if (thinking.budget_tokens or 0) >= least)
