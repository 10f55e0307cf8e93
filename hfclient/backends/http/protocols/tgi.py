"""Read the replies of TGI's /generate and /generate_stream."""

from collections.abc import Mapping

from hfclient.backends.http.protocols.openai import logprob_entry, validate
from hfclient.types.json import Json
from hfclient.types.results import Token
from hfclient.types.wire import WireModel


class _Token(WireModel):
    id: int
    text: str
    logprob: float | None = None
    special: bool = False


class _Details(WireModel):
    finish_reason: str
    generated_tokens: int | None = None
    input_length: int | None = None
    tokens: list[_Token] | None = None
    top_tokens: list[list[_Token]] | None = None


class _Body(WireModel):
    generated_text: str
    details: _Details | None = None


class _Event(WireModel):
    token: _Token
    top_tokens: list[_Token] | None = None
    generated_text: str | None = None
    details: _Details | None = None


def read_native(
    payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool, logprobs: bool
) -> tuple[Json, Token | None]:
    token = None
    if whole:
        body = validate(_Body, payload)
        text, details, last = body.generated_text, body.details, True
        tokens, tops = (details.tokens or [], details.top_tokens or []) if details else ([], [])
    else:
        event = validate(_Event, payload)
        text, details = "" if event.token.special else event.token.text, event.details
        last = event.generated_text is not None or details is not None  # there is no [DONE]
        tokens, tops = [event.token], [event.top_tokens or []]
        if not (last and event.token.special):  # the end token is not part of the answer
            token = Token(event.token.id, text, event.token.logprob, event.token.special)
    choice: Json = {"delta": {"content": text}}
    if last:
        choice["finish_reason"] = details.finish_reason if details else "stop"
    if logprobs:
        tops += [[]] * (len(tokens) - len(tops))
        content = [
            logprob_entry(one.text, one.logprob, [(other.text, other.logprob) for other in top])
            for one, top in zip(tokens, tops, strict=False)
            if not one.special
        ]
        choice["logprobs"] = {"content": content}
    chunk: Json = {"choices": [choice]}
    if details:
        counted = headers.get("x-prompt-tokens", "")
        prompt_tokens = int(counted) if counted.isdecimal() else details.input_length
        chunk["usage"] = {"prompt_tokens": prompt_tokens, "completion_tokens": details.generated_tokens}
    return chunk, token
