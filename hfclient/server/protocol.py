"""The request bodies of OpenAI's and TGI's routes.

A request reaches the model only through the fields that are declared here. An upstream may fetch URLs, open
files and run templates when asked to, so nothing else is passed on.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import pydantic
from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from hfclient.client.defaults import with_defaults
from hfclient.client.parameters import Arguments, check_call, only_one, with_prompt, with_turns
from hfclient.client.plain_json import plain_json
from hfclient.limits import Limit
from hfclient.server.advice import advise
from hfclient.server.body import invalid_field, parse_body
from hfclient.server.errors import HTTPError, invalid_request
from hfclient.server.messages import FailFastList, read_messages
from hfclient.structured.effort import LEVELS
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import PREFIX_KEYS, Params, Request

MAX_PROMPTS = 32
MAX_STOP_SEQUENCES = 64
ECHO_COPIES = Limit(4_000_000, "characters", "Drop echo, or lower n.")

_Strings = Annotated[
    FailFastList[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
_ReasoningEffort = Annotated[str, Field(pattern="^[a-z]{1,16}$")]

_TGI_UNSUPPORTED: Mapping[str, object] = {
    "adapter_id": "",
    "best_of": 1,
    "decoder_input_details": False,
    "truncate": None,
    "typical_p": 1,
    "watermark": False,
}
_DEPENDENT_DEFAULTS = {"tools": "tool_choice", "logprobs": "top_logprobs"}
_FUNCTION_FIELDS = {"name", "description", "parameters", "strict"}
_EXTERNAL_IMPORT = re.compile(r"%import(?![ \t]+common\b)")


class RequestModel(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    """An object in which null means unset. Unknown fields are refused: one may be a misspelt constraint."""

    ignored_fields: ClassVar[tuple[str, ...]] = ()
    """Accepted, and without effect on the answer."""
    unsupported_fields: ClassVar[Mapping[str, object]] = {}
    """Features that we lack, each with the one value that is accepted because it turns the feature off."""
    alternatives: ClassVar[Mapping[str, str]] = {}
    """The advice for those of them that cannot just be dropped."""
    has_pictures: ClassVar[bool] = False

    @classmethod
    def from_body(cls, body: bytes) -> Self:
        return cls.from_data(parse_body(body))

    @classmethod
    def from_data(cls, data: Json) -> Self:
        try:
            return cls.model_validate(data)
        except pydantic.ValidationError as error:
            raise invalid_field(error) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_field_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = {name: value for name, value in data.items() if value is not None}
        for name, value in fields.items():
            if name in cls.unsupported_fields:
                if value != cls.unsupported_fields[name]:
                    hint = cls.alternatives.get(name, "Drop it.")
                    raise HTTPError(400, "unsupported", f"This server cannot honour {name}. {hint}", name)
            elif name not in cls.model_fields and name not in cls.ignored_fields:
                hint = advise(name[:64], cls._field_paths())
                raise invalid_request(f"This server takes no field {name[:64]!r} here. {hint}", name[:64])
        return fields

    @classmethod
    def _field_paths(cls) -> list[str]:
        paths = list(cls.model_fields)
        for name, field in cls.model_fields.items():
            if isinstance(field.default, RequestModel):
                paths += [f"{name}.{inner}" for inner in field.default._field_paths()]
        return paths


class SamplingFields(RequestModel):
    """The settings that have the same name on every route. The client checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[_Strings, Field(max_length=MAX_STOP_SEQUENCES)] = []
    source: str | None = None
    locale: str | None = None

    def open_defaults(self, defaults: Mapping[str, Any]) -> Json:
        """Without those that the request switches off, as with an empty list or a format of plain text."""
        given = self.model_fields_set & {"stop", "tools", "logprobs", "response_format"}
        given |= {_DEPENDENT_DEFAULTS[name] for name in given & _DEPENDENT_DEFAULTS.keys()}
        return {name: value for name, value in defaults.items() if name not in given}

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


class StreamOptions(RequestModel):
    """OpenAI's `stream_options`."""

    ignored_fields = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool = False


class _StructuredOutputs(RequestModel):
    """vLLM's field, for the constraints that OpenAI's format lacks."""

    ignored_fields = ("json",)  # it is read through an alias, since Pydantic has a method of that name

    json_schema: Json | str | None = Field(default=None, validation_alias=AliasChoices("json", "json_schema"))
    regex: str | None = None
    choice: FailFastList[str] | None = None
    grammar: str | None = None


class _ChatTemplateKwargs(RequestModel):
    """The template keywords that are safe. Others could replace the template, or reach the tokenizer."""

    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: _ReasoningEffort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class OpenAIRequest(SamplingFields):
    """The fields that OpenAI's two generation routes share."""

    # There is one model, and clients fill its name in with anything: "tgi", "dummy", another provider's.
    ignored_fields: ClassVar[tuple[str, ...]] = ("model", "user")

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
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
    on_limit: Literal["raise", "close"] | None = None
    confidence: bool | None = None
    show_schema: bool | None = None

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
        names = ("n", "min_p", "presence_penalty", "logit_bias", "on_limit", "confidence", "show_schema")
        others = {name: getattr(self, name) for name in names}
        return {**self.sampling_params(self.do_sample), **others, "max_tokens": limit, "grammar": constraint}


class ChatCompletionRequest(OpenAIRequest):
    """The body of /v1/chat/completions."""

    has_pictures = True
    ignored_fields = (
        *OpenAIRequest.ignored_fields,
        *("metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
    unsupported_fields: ClassVar[Mapping[str, object]] = {"modalities": ["text"], "verbosity": "medium"}

    messages: Annotated[list[Json], PlainValidator(read_messages)]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: FailFastList[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: _ReasoningEffort | None = None
    chat_template_kwargs: _ChatTemplateKwargs = _ChatTemplateKwargs()
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def calls(self, defaults: Mapping[str, Any]) -> list[Arguments]:
        shared = _check_params(
            "chat_stream" if self.stream else "chat", self.params(), self.open_defaults(defaults)
        )
        return [_for_input(shared, with_turns(shared.request, self.messages, continues=self._continues))]

    def params(self) -> Json:
        params = super().params()
        if isinstance(self.tool_choice, dict) and self.tool_choice.get("type") == "allowed_tools":
            raise invalid_request("This server lacks allowed_tools. Send only those tools.", "tool_choice")
        return params | {
            "logprobs": self.logprobs or None,
            "top_logprobs": self.top_logprobs or None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self._template_switches(),
            "reasoning_effort": self.reasoning_effort,
        }

    @property
    def _is_flagged_to_continue(self) -> bool:
        return self.continue_final_message or bool(self.chat_template_kwargs.continue_final_message)

    @property
    def _continues(self) -> bool:
        return self._is_flagged_to_continue or any(map(self.messages[-1].get, PREFIX_KEYS))

    def _template_switches(self) -> Json:
        switches = self.chat_template_kwargs.model_dump(exclude_none=True, exclude={"continue_final_message"})
        opens_turn = switches.pop("add_generation_prompt", True) and self.add_generation_prompt
        if self._continues and self.messages[-1]["role"] != "assistant":
            raise invalid_request("Only a last message of the assistant can be continued.", "messages")
        if not (opens_turn or self._continues):
            message = "This server takes add_generation_prompt: false only with continue_final_message: true."
            raise HTTPError(400, "unsupported", message, "add_generation_prompt")
        if self._is_flagged_to_continue:
            switches["continue_final_message"] = True
        return switches


class CompletionRequest(OpenAIRequest):
    """The body of /v1/completions."""

    ignored_fields = (*OpenAIRequest.ignored_fields, "details")
    unsupported_fields: ClassVar[Mapping[str, object]] = {**_TGI_UNSUPPORTED, "suffix": ""}

    prompt: Annotated[_Strings, Field(min_length=1, max_length=MAX_PROMPTS)]
    logprobs: int | None = None
    echo: bool = False
    return_full_text: bool = False

    def calls(self, defaults: Mapping[str, Any]) -> list[Arguments]:
        """One for each prompt. All are checked before the first is sent."""
        method = "text_generation_stream" if self.stream else "text_generation"
        shared = _check_params(method, self.params(), self.open_defaults(defaults))
        if self.echo or self.return_full_text:
            copies = (shared.request.n - 1) * sum(map(len, self.prompt))
            ECHO_COPIES.check(copies, "The prompt's echo in the further choices")
        return [_for_prompt(shared, prompt) for prompt in self.prompt]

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

    def call(self, defaults: Mapping[str, Any], *, logprobs: bool) -> Arguments:
        params = self.parameters.params() | {"logprobs": logprobs or None}
        shared = _check_params("text_generation_stream", params, self.parameters.open_defaults(defaults))
        return _for_prompt(shared, self.inputs)


def chat_call(fields: Json, defaults: Mapping[str, Any]) -> Arguments:
    """For another API's request, which has been translated to the fields of /v1/chat/completions."""
    return ChatCompletionRequest.from_data(fields).calls(defaults)[0]


def _for_prompt(shared: Arguments, prompt: str) -> Arguments:
    return _for_input(shared, with_prompt(shared.request, plain_json("prompt", prompt)))


def _for_input(shared: Arguments, request: Request) -> Arguments:
    return shared._replace(request=shared.prompting.apply(request))


def _check_params(method: str, params: Json, defaults: Mapping[str, Any]) -> Arguments:
    """Run the client's checks with an empty prompt, and refuse what an upstream's grammar engine might load.

    Engines differ on where a reference may stand and how `$id` rebases it, so the whole schema is searched.
    """
    # A provider may have levels of its own, such as Groq's "default", which a client would take for a typo.
    effort = params.get("reasoning_effort")
    own_level = {} if effort in (None, *LEVELS) else {"reasoning_effort": effort}
    keywords, response_format = params | dict.fromkeys(own_level), None
    if defaults:
        given = {
            name: value for name, value in keywords.items() if name == "grammar" or value not in ([], {})
        }
        response_format, merged = with_defaults(defaults, method, None, cast(Params, given))
        keywords = dict(merged)
    arguments = check_call(method, "", response_format, cast(Params, keywords))
    checked = {**arguments.request.params, **own_level}
    if "tools" in checked:
        checked["tools"] = [_declared_tool(tool["function"]) for tool in checked["tools"]]
    arguments = arguments._replace(request=dataclasses.replace(arguments.request, params=checked))
    constraint, tools = arguments.request.constraint, checked.get("tools")
    if isinstance(constraint, Grammar) and _EXTERNAL_IMPORT.search(constraint.source):
        raise invalid_request("A grammar may import only from `common`. Copy the other rules into it.")
    if isinstance(constraint, Grammar) and "%json" in constraint.source:
        raise invalid_request("A grammar may not hold %json. Send the schema as response_format.")
    schemas = [tools, constraint.schema if isinstance(constraint, JsonSchema) else None]
    json.loads(json.dumps(schemas), object_hook=_check_references)  # visits every nested object
    return arguments


def _declared_tool(function: Json) -> Json:
    """The client has read the tool in whichever form it came, and would send a provider's own keys too."""
    if not isinstance(function.get("strict", False), bool):
        raise invalid_request(f"strict must be true or false, in the tool {function['name']}.", "tools")
    declared = {key: value for key, value in function.items() if key in _FUNCTION_FIELDS}
    return {"type": "function", "function": declared}


def _check_references(node: Json) -> None:
    for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
        if isinstance(target := node.get(keyword), str) and not target.startswith("#"):
            message = f"The schema's {keyword} {target[:200]!r} must begin with '#'."
            raise invalid_request(f"{message} Copy what it refers to into $defs.")
