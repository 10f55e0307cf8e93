"""The requests of OpenAI's two generation routes."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import AliasChoices, Field

from hfclient.client.parameters import only_one
from hfclient.server.faults import Json, invalid
from hfclient.server.fields import TGI_NEUTRAL, Fields, Items, Sampling, Texts, Tool, Turn
from hfclient.types.constraints import Choice, Grammar, Regex

MAX_PROMPTS = 32

# There is one model, and clients fill this in with anything: "tgi", "dummy", another provider's name.
_UNHEEDED = ("model", "user")
_Effort = Annotated[str, Field(pattern="^[a-z]{1,16}$")]


class _StreamOptions(Fields):
    unheeded = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool = False


class _StructuredOutputs(Fields):
    """vLLM's field, for the constraints that OpenAI's format lacks."""

    unheeded = ("json",)  # as a field's name, since Pydantic has a method of that name

    json_schema: Json | str | None = Field(default=None, validation_alias=AliasChoices("json", "json_schema"))
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class _TemplateSwitches(Fields):
    """Other keywords could replace the template, or reach the tokenizer that runs it."""

    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: _Effort | None = None


class OpenAIRequest(Sampling):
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
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        others = {name: getattr(self, name) for name in ("n", "min_p", "presence_penalty", "logit_bias")}
        return {**self.sampling(self.do_sample), **others, "max_tokens": limit}

    def constraint(self) -> object:
        given = self.structured_outputs
        return only_one(
            response_format=None if self.response_format == {"type": "text"} else self.response_format,
            tgi_grammar=self.grammar,
            json=None if given.json_schema is None else {"type": "json", "value": given.json_schema},
            regex=None if given.regex is None else Regex(given.regex),
            choice=None if given.choice is None else Choice(given.choice),
            grammar=None if given.grammar is None else Grammar(given.grammar),
        )


class ChatRequest(OpenAIRequest):
    unheeded = (
        *_UNHEEDED,
        *("metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
    neutral: ClassVar[Mapping[str, object]] = {"modalities": ["text"], "verbosity": "medium"}

    messages: Annotated[Items[Turn], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: _Effort | None = None
    chat_template_kwargs: _TemplateSwitches = _TemplateSwitches()

    def params(self) -> Json:
        if isinstance(self.tool_choice, dict) and self.tool_choice.get("type") == "allowed_tools":
            raise invalid("This server lacks allowed_tools. Send only those tools.", "tool_choice")
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return super().params() | {
            "logprobs": self.logprobs or None,
            "top_logprobs": self.top_logprobs or None,
            "tools": [tool.model_dump() for tool in self.tools],
            "tool_choice": self.tool_choice,
            "chat_template_kwargs": effort | self.chat_template_kwargs.model_dump(exclude_none=True),
        }


class CompletionRequest(OpenAIRequest):
    unheeded = (*_UNHEEDED, "details")
    neutral: ClassVar[Mapping[str, object]] = {**TGI_NEUTRAL, "suffix": ""}

    prompt: Annotated[Texts, Field(min_length=1, max_length=MAX_PROMPTS)]
    logprobs: int | None = None
    echo: bool = False
    return_full_text: bool = False

    def params(self) -> Json:
        wanted = {"logprobs": self.logprobs is not None or None, "top_logprobs": self.logprobs or None}
        return super().params() | wanted
