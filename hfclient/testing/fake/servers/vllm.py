"""vLLM and SGLang, which share their error object."""

from typing import Any

from hfclient.testing.fake.generation import FakeOutput, parse_schema
from hfclient.testing.fake.servers.openai import FakeOpenAI
from hfclient.types.constraints import Choice, Compiled, Grammar, Regex
from hfclient.types.json import Json

_PARSERS: dict[str, Any] = {"json": parse_schema, "regex": Regex, "choice": Choice, "grammar": Grammar}
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError"}


class FakeVLLM(FakeOpenAI):
    """vLLM, whose constraint fields depend on its version."""

    name = owner = "vllm"
    default_version = "0.35.0"

    def get_routes(self) -> dict[str, object]:
        return {**super().get_routes(), "/version": {"version": self.version}, "/health": {}}

    def error_body(self, status: int, message: str) -> Json:
        return _error_body(status, message, flat=self.is_before(0, 10, 1))

    def constraint(self, body: Json, *, chat: bool) -> Compiled | None:
        given = {kind: body.get(f"guided_{kind}") for kind in _PARSERS} if self.is_before(0, 12) else {}
        if not self.is_before(0, 11):
            given = body.get("structured_outputs") or given
        found: list[Compiled] = [parse(given[kind]) for kind, parse in _PARSERS.items() if given.get(kind)]
        return found[0] if found else super().constraint(body, chat=True)

    def envelope(self, output: FakeOutput) -> Json:
        return {**super().envelope(output), "system_fingerprint": f"vllm-{self.version}"}

    def choice(self, index: int, reason: str | None, logprobs: Json | None = None, **fields: Any) -> Json:
        return super().choice(index, reason, logprobs, **fields, **({"stop_reason": None} if reason else {}))


class FakeSGLang(FakeOpenAI):
    """SGLang."""

    name = owner = "sglang"
    default_version = "1.0.1"
    checks_model = False
    reasoning_key = "reasoning_content"

    def get_routes(self) -> dict[str, object]:
        return {**super().get_routes(), "/server_info": {"version": self.version}, "/health": {}}

    def error_body(self, status: int, message: str) -> Json:
        return _error_body(status, message, flat=True)

    def constraint(self, body: Json, *, chat: bool) -> Compiled | None:
        if body.get("regex"):
            return Regex(body["regex"])
        return Grammar(body["ebnf"]) if body.get("ebnf") else super().constraint(body, chat=True)

    def choice(self, index: int, reason: str | None, logprobs: Json | None = None, **fields: Any) -> Json:
        for key in fields.keys() & {"delta", "message"}:
            fields[key] = {"reasoning_content": None, **fields[key]}
        return super().choice(index, reason, logprobs, **fields, matched_stop=None)


def _error_body(status: int, message: str, *, flat: bool) -> Json:
    if status == 401:
        return {"error": "Unauthorized"}
    kind = _ERROR_TYPES.get(status, "InternalServerError")
    fields = {"message": message, "type": kind, "param": None, "code": status}
    return {"object": "error", **fields} if flat else {"error": fields}
