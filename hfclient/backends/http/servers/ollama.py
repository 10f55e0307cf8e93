"""Ollama: OpenAI's route for chat, and its own for prompts (the other wraps them in the chat template)."""

from collections.abc import Mapping

from hfclient.backends.http.protocols.base import Plan, Server
from hfclient.backends.http.protocols.openai import validate
from hfclient.backends.http.servers.llamacpp import ABILITIES
from hfclient.backends.http.servers.openai import OpenAI
from hfclient.errors import Unsupported
from hfclient.types.json import Json
from hfclient.types.request import Request
from hfclient.types.results import Token
from hfclient.types.wire import WireModel

_RENAMED = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}


class Ollama(OpenAI):
    name = "ollama"
    about_route = "/api/version"
    abilities = ABILITIES  # it builds grammars with llama.cpp's code
    completions_need_limit = False

    def may_be(self, listed: Json) -> bool:
        return True

    def confirms(self, listed: Json, about: Json) -> bool:
        return isinstance(about.get("version"), str) or listed.get("owned_by") == "library"

    def encode(self, request: Request, server: Server) -> Plan:
        if request.is_chat:
            return super().encode(request, server)
        options = {_RENAMED.get(name, name): value for name, value in request.params.items()}
        self.refuse(options, "n", "logit_bias")
        body: Json = {name: options.pop(name) for name in ("logprobs", "top_logprobs") if name in options}
        body |= {
            "model": server.model,
            "prompt": request.prompt,
            "stream": request.stream,
            "options": options,
        }
        body |= {"raw": True, "truncate": False}
        plan = Plan("/api/generate", body, _read_generation, server.model, native=True, json_lines=True)
        # A proxy may offer OpenAI's routes alone.
        plan.otherwise = lambda: OpenAI.encode(self, request, server)
        if request.constraint is not None:
            body["format"] = self.schema_for(plan, request.constraint)[1]
        body |= request.extra_body
        return plan

    def adapt(self, plan: Plan, request: Request, server: Server) -> None:
        self.refuse(plan.body, "n", "logit_bias", "chat_template_kwargs")
        self.refuse(
            plan.body, "top_k", "min_p", "repetition_penalty", way_out="set it in the model's Modelfile"
        )
        choice = plan.body.pop("tool_choice", "auto")
        if choice == "none":
            del plan.body["tools"]
        elif choice != "auto":
            raise Unsupported(
                "Ollama cannot be made to call a tool. Pass the tool's model as response_format."
            )


class _Generation(WireModel):
    response: str
    done: bool
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    logprobs: list[Json] | None = None


def _read_generation(
    payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
) -> tuple[Json, Token | None]:
    line = validate(_Generation, payload)
    # An unstreamed answer that is not done lost its runner.
    reason = (line.done_reason or "stop") if line.done else "error" if whole else None
    choice = {
        "delta": {"content": line.response},
        "finish_reason": reason,
        "logprobs": {"content": line.logprobs} if line.logprobs else None,
    }
    return {
        "choices": [choice],
        "usage": {"prompt_tokens": line.prompt_eval_count, "completion_tokens": line.eval_count},
    }, None
