"""What the three servers that are built on FastAPI share."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, NoReturn

from hfclient.testing.fake.generation import ParsedRequest
from hfclient.testing.fake.raw import RawResponse, document
from hfclient.testing.fake.servers.openai import USUAL_CONTEXT, FakeOpenAI, logprob_entries
from hfclient.types.json import Json


class ValidRange(NamedTuple):
    """The values that a sampling setting may have."""

    text: str
    contains: Callable[[float], bool]


_PENALTY = ValidRange("[-2, 2]", lambda value: -2 <= value <= 2)
SETTING_RANGES = {
    "top_p": ValidRange("(0, 1]", lambda value: 0 < value <= 1),
    "min_p": ValidRange("[0, 1]", lambda value: 0 <= value <= 1),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
}


class FakeFastAPI(FakeOpenAI):
    """The base of vLLM, SGLang and `transformers serve`."""

    default_context_length = USUAL_CONTEXT
    ranges: ClassVar[dict[str, ValidRange]] = {}

    def get_routes(self) -> dict[str, object]:
        return {**super().get_routes(), "/health": {}}

    def model_card(self) -> Json:
        card = {"root": self.model, "parent": None, "max_model_len": self.context_length}
        return super().model_card() | card

    def no_route(self, *, wrong_method: bool) -> RawResponse:
        if wrong_method:
            return document({"detail": "Method Not Allowed"}, 405)
        return document({"detail": "Not Found"}, 404)

    def parse(self, body: Json, *, chat: bool) -> ParsedRequest:
        for name, valid in self.ranges.items():
            if (value := body.get(name)) is not None and not valid.contains(value):
                self.reject_setting(f"{name} must be in {valid.text}, got {float(value)}.", name, value)
        return super().parse(body, chat=chat)

    def reject_setting(self, message: str, name: str, value: float) -> NoReturn:
        self.reject(message)

    def logprobs(self, tokens: list[str], *, chat: bool) -> Json:
        if chat:
            return {"content": logprob_entries(tokens)}
        offsets = [len("".join(tokens[:at])) for at in range(len(tokens))]
        return {**super().logprobs(tokens, chat=False), "text_offset": offsets}
