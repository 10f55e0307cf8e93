"""The request bodies of OpenAI's and TGI's routes.

A request reaches the model only through the fields that are declared here. An upstream may fetch URLs, open
files and run templates when asked to, so nothing else is passed on.
"""

import difflib
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast

import pydantic
import pydantic_core
from pydantic import AliasChoices, BeforeValidator, Field

from hfclient.client.parameters import Arguments, check_call, only_one
from hfclient.server.errors import HTTPError, invalid_request
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Params

MAX_PROMPTS = 32
MAX_STOP_SEQUENCES = 64

_Item = TypeVar("_Item")
# Validation stops at the first bad item, so that a million of them do not cost a million errors.
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Strings = Annotated[_List[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_ReasoningEffort = Annotated[str, Field(pattern="^[a-z]{1,16}$")]

_TGI_UNSUPPORTED: Mapping[str, object] = {
    "adapter_id": "",
    "best_of": 1,
    "decoder_input_details": False,
    "truncate": None,
    "typical_p": 1,
    "watermark": False,
}
_EXTERNAL_IMPORT = re.compile(r"%import(?![ \t]+common\b)")


class RequestModel(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    """An object in which null means unset. Unknown fields are refused: one may be a misspelt constraint."""

    ignored_fields: ClassVar[tuple[str, ...]] = ()
    """Accepted, and without effect on the answer."""
    unsupported_fields: ClassVar[Mapping[str, object]] = {}
    """Features that we lack, each with the one value that is accepted because it turns the feature off."""

    @classmethod
    def from_body(cls, body: bytes) -> Self:
        try:
            data = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise HTTPError(400, "invalid_json", f"The body is not JSON: {error}.") from None
        if not isinstance(data, dict):
            raise invalid_request("The body must be a JSON object.")
        try:
            return cls.model_validate(data)
        except pydantic.ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        location = ".".join(map(str, first["loc"]))[:200]
        message = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise invalid_request(f"{location}: {message}.", location)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_field_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = {name: value for name, value in data.items() if value is not None}
        for name, value in fields.items():
            if name in cls.unsupported_fields:
                if value != cls.unsupported_fields[name]:
                    raise HTTPError(400, "unsupported", f"This server cannot honour {name}. Drop it.", name)
            elif name not in cls.model_fields and name not in cls.ignored_fields:
                nearest = difflib.get_close_matches(name[:64], list(cls.model_fields), n=1, cutoff=0.8)
                hint = f"Did you mean {nearest[0]!r}?" if nearest else "Drop it."
                raise invalid_request(f"This server takes no field {name[:64]!r} here. {hint}", name[:64])
        return fields


class SamplingFields(RequestModel):
    """The settings that have the same name on every route. The client checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[_Strings, Field(max_length=MAX_STOP_SEQUENCES)] = []

    def sampling_params(self, do_sample: bool | None) -> Json:
        params = {name: getattr(self, name) for name in SamplingFields.model_fields}
        params["stop"] = [text for text in self.stop if text]
        if self.top_k == -1:  # vLLM's way to say off
            params["top_k"] = 0
        if self.seed is not None:  # OpenAI's are signed, TGI's have 64 bits, and llama.cpp's -1 means none
            params["seed"] = None if self.seed == -1 else self.seed % 2**63
        if do_sample is not None and self.temperature is None:  # in TGI, top_k and top_p turn sampling on
            params["temperature"] = 1 if do_sample or params["top_k"] or self.top_p not in (None, 1) else 0
        if self.top_p == 0:  # greedy decoding
            params |= {"top_p": None, "temperature": 0}
        return params


# Messages and tools drop unknown fields, since clients send replies back with what their own types added.


class _ImageURL(pydantic.BaseModel, strict=True):
    """An image, which must be inline."""

    url: str
    detail: Literal["auto", "low", "high"] | None = None

    @pydantic.field_validator("url")
    @classmethod
    def _check_inline(cls, url: str) -> str:
        if not re.fullmatch(r"data:image/[a-z]+;base64,[A-Za-z0-9+/=]*", url):
            message = "This server fetches no URL or file. Send the image as data:image/png;base64,…"
            raise pydantic_core.PydanticCustomError("not_inline", message)
        return url


class _TextPartParam(pydantic.BaseModel, strict=True):
    """A text part of a message's content."""

    type: Literal["text"]
    text: str


class _RefusalPartParam(pydantic.BaseModel, strict=True):
    """An earlier refusal, which is passed on as text."""

    type: Literal["refusal"]
    refusal: str

    @pydantic.model_serializer
    def _as_text(self) -> Json:
        return {"type": "text", "text": self.refusal}


class _ImagePartParam(pydantic.BaseModel, strict=True):
    """An image part of a message's content."""

    type: Literal["image_url"]
    image_url: _ImageURL


class _FunctionCallParam(pydantic.BaseModel, strict=True):
    """The function and arguments of an earlier tool call."""

    name: str
    arguments: str | Json = "{}"


class _ToolCallParam(pydantic.BaseModel, strict=True):
    """An earlier tool call."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: _FunctionCallParam


_ContentPart = Annotated[_TextPartParam | _ImagePartParam | _RefusalPartParam, Field(discriminator="type")]


class _MessageParam(pydantic.BaseModel, strict=True):
    """One message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: pydantic.SerializeAsAny[_List[_ContentPart] | None] = None
    name: str | None = None
    tool_calls: _List[_ToolCallParam] | None = None
    tool_call_id: str | None = None

    @pydantic.field_validator("content", mode="wrap")
    @classmethod
    def _allow_string(cls, value: Any, validate_parts: pydantic.ValidatorFunctionWrapHandler) -> Any:
        """With a union type, an error in a part would be reported as "not a string"."""
        return value if isinstance(value, str) else validate_parts(value)


class _FunctionParam(pydantic.BaseModel, strict=True):
    """The definition of a tool's function."""

    name: str
    description: str | None = None
    parameters: Json | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))  # TGI's
    strict: bool | None = None


class _ToolParam(pydantic.BaseModel, strict=True):
    """A tool that the model may call."""

    type: Literal["function"] = "function"
    function: _FunctionParam


class _StreamOptions(RequestModel):
    """OpenAI's `stream_options`."""

    ignored_fields = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool = False


class _StructuredOutputs(RequestModel):
    """vLLM's field, for the constraints that OpenAI's format lacks."""

    ignored_fields = ("json",)  # it is read through an alias, since Pydantic has a method of that name

    json_schema: Json | str | None = Field(default=None, validation_alias=AliasChoices("json", "json_schema"))
    regex: str | None = None
    choice: _List[str] | None = None
    grammar: str | None = None


class _ChatTemplateKwargs(RequestModel):
    """The template keywords that are safe. Others could replace the template, or reach the tokenizer."""

    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: _ReasoningEffort | None = None


class OpenAIRequest(SamplingFields):
    """The fields that OpenAI's two generation routes share."""

    # There is one model, and clients fill its name in with anything: "tgi", "dummy", another provider's.
    ignored_fields: ClassVar[tuple[str, ...]] = ("model", "user")

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    logit_bias: Json | None = None
    response_format: Json | None = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    # The npm package @huggingface/inference sends TGI's parameters to the completions route, flattened.
    grammar: Json | None = None
    do_sample: bool | None = None

    def params(self) -> Json:
        outputs = self.structured_outputs
        constraint = only_one(
            response_format=None if self.response_format == {"type": "text"} else self.response_format,
            tgi_grammar=self.grammar,
            json=None if outputs.json_schema is None else {"type": "json", "value": outputs.json_schema},
            regex=None if outputs.regex is None else Regex(outputs.regex),
            choice=None if outputs.choice is None else Choice(outputs.choice),
            grammar=None if outputs.grammar is None else Grammar(outputs.grammar),
        )
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        others = {name: getattr(self, name) for name in ("n", "min_p", "presence_penalty", "logit_bias")}
        return {**self.sampling_params(self.do_sample), **others, "max_tokens": limit, "grammar": constraint}


class ChatCompletionRequest(OpenAIRequest):
    """The body of /v1/chat/completions."""

    ignored_fields = (
        *OpenAIRequest.ignored_fields,
        *("metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
    unsupported_fields: ClassVar[Mapping[str, object]] = {"modalities": ["text"], "verbosity": "medium"}
    client_method: ClassVar[str] = "chat"

    messages: Annotated[_List[_MessageParam], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: _List[_ToolParam] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: _ReasoningEffort | None = None
    chat_template_kwargs: _ChatTemplateKwargs = _ChatTemplateKwargs()

    def sources(self) -> list[list[Json]]:
        return [[message.model_dump(exclude_none=True) for message in self.messages]]

    def params(self) -> Json:
        params = super().params()
        if isinstance(self.tool_choice, dict) and self.tool_choice.get("type") == "allowed_tools":
            raise invalid_request("This server lacks allowed_tools. Send only those tools.", "tool_choice")
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return params | {
            "logprobs": self.logprobs or None,
            "top_logprobs": self.top_logprobs or None,
            "tools": [tool.model_dump() for tool in self.tools],
            "tool_choice": self.tool_choice,
            "chat_template_kwargs": effort | self.chat_template_kwargs.model_dump(exclude_none=True),
        }


class CompletionRequest(OpenAIRequest):
    """The body of /v1/completions."""

    ignored_fields = (*OpenAIRequest.ignored_fields, "details")
    unsupported_fields: ClassVar[Mapping[str, object]] = {**_TGI_UNSUPPORTED, "suffix": ""}
    client_method: ClassVar[str] = "text_generation"

    prompt: Annotated[_Strings, Field(min_length=1, max_length=MAX_PROMPTS)]
    logprobs: int | None = None
    echo: bool = False
    return_full_text: bool = False

    def sources(self) -> list[str]:
        return self.prompt

    def params(self) -> Json:
        if self.logprobs is None:
            return super().params()
        if self.echo or self.return_full_text:
            raise HTTPError(400, "unsupported", "There are no logprobs for a prompt. Drop echo.", "echo")
        return super().params() | {"logprobs": True, "top_logprobs": self.logprobs or None}


class GenerateParameters(SamplingFields):
    """TGI's `parameters`."""

    unsupported_fields = _TGI_UNSUPPORTED

    max_new_tokens: int | None = None
    do_sample: bool = False
    grammar: Json | None = None
    details: bool = False
    return_full_text: bool = False
    top_n_tokens: int = 0

    def params(self) -> Json:
        limits = {"max_tokens": self.max_new_tokens, "top_logprobs": self.top_n_tokens or None}
        return {**self.sampling_params(self.do_sample), **limits, "grammar": self.grammar}


class GenerateRequest(RequestModel):
    """The body of TGI's routes."""

    ignored_fields = ("model", "options")

    inputs: str
    parameters: GenerateParameters = GenerateParameters()
    stream: bool = False


def check_arguments(method: str, source: object, params: Json) -> Arguments:
    """Run the client's checks, and refuse anything that an upstream's grammar engine might load.

    Engines differ on where a reference may stand and how `$id` rebases it, so the whole schema is searched.
    """
    arguments = check_call(method, source, None, cast(Params, params))
    constraint, tools = arguments.request.constraint, arguments.request.params.get("tools")
    if isinstance(constraint, Grammar) and _EXTERNAL_IMPORT.search(constraint.source):
        raise invalid_request("A grammar may import only from `common`. Copy the other rules into it.")
    if isinstance(constraint, Grammar) and "%json" in constraint.source:
        raise invalid_request("A grammar may not hold %json. Send the schema as response_format.")
    schemas = [tools, constraint.schema if isinstance(constraint, JsonSchema) else None]
    json.loads(json.dumps(schemas), object_hook=_check_references)  # visits every nested object
    return arguments


def _check_references(node: Json) -> None:
    for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
        if isinstance(target := node.get(keyword), str) and not target.startswith("#"):
            message = f"The schema's {keyword} {target[:200]!r} must begin with '#'."
            raise invalid_request(f"{message} Copy what it refers to into $defs.")
