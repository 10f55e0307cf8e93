"""The body of /v1/responses, and the chat request that it stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from hfclient.server.apis.turns import PartModel, Parts, Transcript, only_types, picture
from hfclient.server.errors import HTTPError, invalid_request
from hfclient.server.messages import FailFastList
from hfclient.server.protocol import RequestModel, StreamOptions
from hfclient.types.json import Json
from hfclient.types.request import PREFIX_KEYS

_STATELESS = "It stores nothing, so send the whole conversation as input."
_LOGPROBS = "Use /v1/chat/completions, which has logprobs."
_FLATTEN = "That is a chat's form. Flatten it: put the name, and a tool's other fields, beside the type."
_CHAT_FIELDS = {
    **dict.fromkeys(("tool_calls", "function_call"), "Send each call as an item of type function_call."),
    **dict.fromkeys(PREFIX_KEYS, "Use /v1/chat/completions, which can continue a message."),
}


class _InputText(PartModel):
    """Text, in a message or in earlier reasoning."""

    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class _InputRefusal(PartModel):
    """An earlier refusal, which is passed on as text."""

    type: Literal["refusal"]
    refusal: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.refusal}


class _InputImage(PartModel):
    """A picture."""

    type: Literal["input_image"]
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None

    def as_chat(self) -> Json:
        if self.image_url is None:
            message = "This server has no files, and so no file_id. Send the picture's data URL as image_url."
            raise HTTPError(400, "unsupported", message, "input")
        return picture(self.image_url, "high" if self.detail == "original" else self.detail)


_InputParts = Parts[
    Annotated[
        _InputText | _InputRefusal | _InputImage,
        Field(discriminator="type"),
        only_types("content", "input_text", "output_text", "text", "refusal", "input_image"),
    ]
]


class _MessageItem(PartModel):
    """A message of anyone's."""

    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: _InputParts

    @model_validator(mode="before")
    @classmethod
    def _refuse_chat_fields(cls, data: Any) -> Any:
        """To drop one of these would change the conversation."""
        for name, hint in _CHAT_FIELDS.items():
            if isinstance(data, dict) and data.get(name):
                raise HTTPError(400, "unsupported", f"A message has no {name} here. {hint}", "input")
        return data

    def add_to(self, transcript: Transcript) -> None:
        parts = [part.as_chat() for part in self.content]
        if self.role == "user":
            transcript.add_user(parts)
        elif self.role == "assistant":
            transcript.add_answer(parts)
        else:
            transcript.add_system(parts)


class _FunctionCallItem(PartModel):
    """An earlier tool call."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, self.name, self.arguments)


class _FunctionOutputItem(PartModel):
    """A tool's result."""

    type: Literal["function_call_output"]
    call_id: str
    output: _InputParts

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, [part.as_chat() for part in self.output])


class _ReasoningItem(PartModel):
    """Earlier reasoning."""

    type: Literal["reasoning"]
    content: FailFastList[_InputText] | None = None
    summary: FailFastList[_InputText] | None = None
    encrypted_content: str | None = None

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_reasoning("".join(part.text for part in self.content or self.summary or ()))
        transcript.add_state(self.encrypted_content)


def _refuse_reference(item: Any) -> Any:
    """Such an item may be nothing but an id."""
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise HTTPError(400, "unsupported", f"This server cannot follow an item_reference. {_STATELESS}")
    return item


def _string_as_item(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


_InputItem = Annotated[
    _MessageItem | _FunctionCallItem | _FunctionOutputItem | _ReasoningItem,
    Field(discriminator="type"),
    only_types("input", "message", "function_call", "function_call_output", "reasoning", default="message"),
    BeforeValidator(_refuse_reference),
]


class _FunctionTool(RequestModel):
    """A tool that the client runs."""

    unsupported_fields: ClassVar[Mapping[str, object]] = {
        "defer_loading": False,
        "allowed_callers": ["direct"],
        "function": None,
    }
    alternatives: ClassVar[Mapping[str, str]] = {"function": _FLATTEN}
    ignored_fields = ("output_schema",)  # it describes results, which the client makes

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _NamedFunction(RequestModel):
    """A `tool_choice` that names the tool."""

    unsupported_fields: ClassVar[Mapping[str, object]] = {"function": None}
    alternatives: ClassVar[Mapping[str, str]] = {"function": _FLATTEN}

    type: Literal["function"]
    name: str


class _TextOptions(RequestModel):
    """OpenAI's `text`."""

    unsupported_fields: ClassVar[Mapping[str, object]] = {"verbosity": "medium"}

    format: Annotated[Json, only_types("text.format", "text", "json_object", "json_schema")] | None = None


class _ReasoningOptions(RequestModel):
    """OpenAI's `reasoning`."""

    unsupported_fields: ClassVar[Mapping[str, object]] = {"mode": "standard"}
    ignored_fields = ("context",)  # which of the earlier thoughts a model sees is up to its template

    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesRequest(RequestModel):
    """The body of /v1/responses."""

    has_pictures = True
    ignored_fields = (
        *("model", "user", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
    unsupported_fields: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "max_tool_calls", "moderation")),
        "background": False,
        "context_management": [],
        "truncation": "disabled",
        "top_logprobs": 0,
    }
    alternatives: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("previous_response_id", "conversation"), _STATELESS),
        "top_logprobs": _LOGPROBS,
    }

    input: Annotated[FailFastList[_InputItem], BeforeValidator(_string_as_item)] | None = None
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: FailFastList[Annotated[_FunctionTool, only_types("tool", "function")]] | None = None
    tool_choice: Annotated[str | _NamedFunction, only_types("tool_choice", "function")] | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: FailFastList[str] | None = None
    """The others ask for the details of hosted tools, or for what is sent anyway."""
    metadata: Json | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def as_chat(self) -> Json:
        if "message.output_text.logprobs" in (self.include or ()):
            message = f"This server cannot include message.output_text.logprobs here. {_LOGPROBS}"
            raise HTTPError(400, "unsupported", message, "include")
        choice = self.tool_choice
        return {
            **self.model_dump(include={"temperature", "top_p", "parallel_tool_calls", "stream"}),
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": self.tools and [tool.model_dump(exclude_none=True) for tool in self.tools],
            "tool_choice": choice.model_dump() if isinstance(choice, _NamedFunction) else choice,
            "response_format": self._response_format(),
            "reasoning_effort": self.reasoning.effort,
        }

    def _messages(self) -> list[Json]:
        transcript = Transcript()
        transcript.add_system([{"type": "text", "text": self.instructions or ""}])
        for item in self.input or ():
            item.add_to(transcript)
        if not (messages := transcript.messages()):
            raise invalid_request("input: Send a string, or a list with at least one message.", "input")
        return messages

    def _response_format(self) -> Json | None:
        form = self.text.format
        if form is None or form["type"] == "json_object":
            return form
        inner = {name: value for name, value in form.items() if name != "type" and value is not None}
        if form["type"] == "json_schema":
            return {"type": "json_schema", "json_schema": inner}
        if inner:
            message = f"A text.format of type text takes no {next(iter(inner))[:64]!r}."
            raise invalid_request(f"{message} Drop it, or make the type json_schema.", "text.format")
        return {"type": "text"}
