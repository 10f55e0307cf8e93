"""What requests to every route have in common.

A request reaches the model only through the fields that are declared here and in the routes' modules. An
upstream may fetch URLs, open files and run templates when asked to, so nothing else is passed on.
"""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import AliasChoices, BeforeValidator, Field

from hfclient.client.parameters import Arguments
from hfclient.server.faults import Fault, Json, invalid
from hfclient.types.constraints import Grammar, JsonSchema

_Item = TypeVar("_Item")
_Fields = TypeVar("_Fields", bound="Fields")

# A body of a million bad items must not cost a million errors.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Texts = Annotated[Items[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]

MAX_STOPS = 64
TGI_NEUTRAL: Mapping[str, object] = {
    "adapter_id": "",
    "best_of": 1,
    "decoder_input_details": False,
    "truncate": None,
    "typical_p": 1,
    "watermark": False,
}

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_FOREIGN_IMPORT = re.compile(r"%import(?![ \t]+common\b)")


class Fields(pydantic.BaseModel):
    """Null means unset. An unknown field is refused, since it may be a constraint or a misspelt setting."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)

    unheeded: ClassVar[tuple[str, ...]] = ()
    """Fields that have no bearing on the answer."""
    neutral: ClassVar[Mapping[str, object]] = {}
    """Features that we lack, each with the value that asks for nothing."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name, value in given.items():
            if name in cls.neutral:
                if value != cls.neutral[name]:
                    raise Fault(400, "unsupported", f"This server cannot honour {name}. Drop it.", param=name)
            elif name not in cls.model_fields and name not in cls.unheeded:
                nearest = difflib.get_close_matches(name[:64], list(cls.model_fields), n=1, cutoff=0.8)
                hint = f"Did you mean {nearest[0]!r}?" if nearest else "Drop it."
                raise invalid(f"This server takes no field {name[:64]!r} here. {hint}", name[:64])
        return given


def parse(kind: type[_Fields], body: bytes) -> _Fields:
    try:
        data = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise Fault(400, "invalid_json", f"The body is not JSON: {error}.") from None
    if not isinstance(data, dict):
        raise invalid("The body must be a JSON object.")
    try:
        return kind.model_validate(data)
    except pydantic.ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(map(str, problem["loc"]))[:200]
    text = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    raise invalid(f"{place}: {text.removeprefix('Value error, ')}.", place)


class Sampling(Fields):
    """The settings that go by one name on every route. Their ranges are the client's to check."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[Texts, Field(max_length=MAX_STOPS)] = Field(default_factory=list)

    def sampling(self, do_sample: bool | None) -> Json:
        params = {name: getattr(self, name) for name in Sampling.model_fields}
        params["stop"] = [text for text in self.stop if text]
        if self.top_k == -1:  # vLLM's way to say off
            params["top_k"] = 0
        if self.seed is not None:  # OpenAI's are signed, TGI's have 64 bits, and llama.cpp's -1 means none
            params["seed"] = None if self.seed == -1 else self.seed % 2**63
        if do_sample is not None and self.temperature is None:  # in TGI, these settings overrule the switch
            params["temperature"] = 1 if do_sample or params["top_k"] or self.top_p not in (None, 1) else 0
        if self.top_p == 0:  # only the likeliest token
            params |= {"top_p": None, "temperature": 0}
        return params


class _Lenient(pydantic.BaseModel):
    """Clients send replies back with whatever their own types added. That is left behind."""

    model_config = pydantic.ConfigDict(strict=True)


class _Image(_Lenient):
    url: str
    detail: Literal["auto", "low", "high"] | None = None

    @pydantic.field_validator("url")
    @classmethod
    def _inline(cls, url: str) -> str:
        if not re.fullmatch(r"data:image/[a-z]+;base64,[A-Za-z0-9+/=]*", url):
            raise ValueError("This server fetches no URL or file. Send the image as data:image/png;base64,…")
        return url


class _TextPart(_Lenient):
    type: Literal["text"]
    text: str


class _RefusalPart(_Lenient):
    type: Literal["refusal"]
    refusal: str

    @pydantic.model_serializer
    def _as_text(self) -> Json:
        return {"type": "text", "text": self.refusal}


class _ImagePart(_Lenient):
    type: Literal["image_url"]
    image_url: _Image


class _Called(_Lenient):
    name: str
    arguments: str | Json = "{}"


class _Call(_Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called


class Turn(_Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Annotated[_TextPart | _ImagePart | _RefusalPart, Field(discriminator="type")]] | None = (
        None
    )
    name: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None

    @pydantic.field_validator("content", mode="wrap")
    @classmethod
    def _or_text(cls, value: Any, parts: pydantic.ValidatorFunctionWrapHandler) -> Any:
        """As a union, an error in a part would be reported as "not a string"."""
        return value if isinstance(value, str) else parts(value)

    def plain(self) -> Json:
        turn = self.model_dump(exclude_none=True, exclude={"content"})
        if isinstance(self.content, list):
            return turn | {"content": [part.model_dump(exclude_none=True) for part in self.content]}
        return turn | {"content": self.content}


class _Function(_Lenient):
    name: str
    description: str | None = None
    parameters: Json | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))  # TGI's
    strict: bool | None = None


class Tool(_Lenient):
    type: Literal["function"] = "function"
    function: _Function


def check_self_contained(arguments: Arguments) -> None:
    """Refuse anything that an upstream's grammar engine might take as an address to load.

    Engines differ on where a schema's references may stand and how `$id` bends them, so all of it is read.
    """
    constraint = arguments.request.constraint
    if isinstance(constraint, Grammar) and _FOREIGN_IMPORT.search(constraint.source):
        raise invalid("A grammar may import only from `common`. Copy the other rules into it.")
    if isinstance(constraint, Grammar) and "%json" in constraint.source:
        raise invalid("A grammar may not hold %json. Send the schema as response_format.")
    pending: list[Any] = [arguments.request.params.get("tools")]
    pending.append(constraint.schema if isinstance(constraint, JsonSchema) else None)
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            pending += node.values()
            for keyword in _REFERENCES:
                if isinstance(target := node.get(keyword), str) and not target.startswith("#"):
                    raise invalid(
                        f"The schema's {keyword} {target[:200]!r} must begin with '#'. "
                        "Copy what it refers to into $defs."
                    )
