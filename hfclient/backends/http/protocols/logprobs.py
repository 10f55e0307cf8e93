"""Bring the layouts that servers use for log-probabilities into that of OpenAI's chat."""

from hfclient.backends.http.protocols.base import logprob_entry, validate
from hfclient.types.json import Json, objects_in
from hfclient.types.wire import WireModel

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class _LegacyLogprobs(WireModel):
    """Log-probabilities as /v1/completions lays them out."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None] | None = None


def use_chat_layout(choice: Json) -> None:
    """Converts the layout of /v1/completions, which Together uses for chats too."""
    given = choice.get("logprobs")
    if not isinstance(given, dict):
        return
    if given.get("content") or not given.get("tokens"):
        choice["logprobs"] = {"content": None, "refusal": None} | given
        return
    legacy = validate(_LegacyLogprobs, given | {"top_logprobs": given.get("top_logprobs") or None})
    alternatives = legacy.top_logprobs or [None] * len(legacy.tokens)
    content = [
        logprob_entry(token, logprob, list((top or {}).items()))
        for token, logprob, top in zip(legacy.tokens, legacy.token_logprobs, alternatives, strict=False)
    ]
    choice["logprobs"] = {"content": content, "refusal": None}


def repair_logprobs(choice: Json, *, whole: bool) -> None:
    given, text = choice.get("logprobs"), choice["delta"].get("content")
    if isinstance(given, list):
        choice["logprobs"] = {"content": given} if given else None
    elif isinstance(given, int | float) and not isinstance(given, bool):
        # Together streams the one token's value. For a whole answer, a number belongs to no token.
        choice["logprobs"] = {"content": [logprob_entry(text, given, [])]} if text and not whole else None
    use_chat_layout(choice)
    if not isinstance(logprobs := choice.get("logprobs"), dict):
        return
    for entry in objects_in(logprobs["content"]):
        entry["top_logprobs"] = entry.get("top_logprobs") or []
        for token in (entry, *objects_in(entry["top_logprobs"])):
            token.setdefault("bytes", None)
            if token.get("logprob", 0) in (None, float("-inf")):
                token["logprob"] = _LOWEST_LOGPROB
