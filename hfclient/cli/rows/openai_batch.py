"""A row of OpenAI's batch file. Each field of its body is honoured, or refused by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hfclient.cli.errors import CommandError
from hfclient.cli.text import load_json
from hfclient.client.parameters import only_one
from hfclient.types.request import Params

REQUEST_FIELDS = ("custom_id", "method", "url", "body")
_SOURCES = {"/chat/completions": "messages", "/completions": "prompt"}
_CLIENT_ONLY = {"validation_retries", "extra_body", "grammar", "examples", "max_examples", "show_schema"}
_LIMITS = ("max_tokens", "max_completion_tokens", "max_new_tokens")
# These leave the shape of the answer as it is. Some are keywords too, but checkpoints know them in this form.
_SENT_AS_THEY_ARE = {
    *("reasoning_effort", "verbosity", "parallel_tool_calls", "prediction", "service_tier", "suffix"),
    *("user", "metadata", "store", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
}
_KEYWORDS = {*Params.__annotations__, "response_format"} - _CLIENT_ONLY - _SENT_AS_THEY_ARE
_DEFAULTS = {"stream": False, "echo": False, "best_of": 1, "modalities": ["text"], "top_logprobs": 0}


class RequestBody(NamedTuple):
    """`source` is a list of messages, or a prompt to continue."""

    source: str | list[Any]
    settings: dict[str, Any]
    model: str | None


def read_body(fields: Mapping[str, Any], where: str) -> RequestBody:
    """`fields` has each of `REQUEST_FIELDS`. The url only says which task it is, and is never requested."""
    body = fields["body"]
    if isinstance(body, str) and body.lstrip().startswith("{"):  # JSON in a table's cell
        body = load_json(body, f"{where}, in the body")
    if not isinstance(body, dict):
        hint = 'If it is the prompt, pass --template "{body}".'
        raise CommandError(f'{where}: in OpenAI\'s batch file, "body" must be an object. {hint}')
    if str(fields["method"] or "POST").upper() != "POST":
        raise CommandError(f'{where}: the "method" must be POST, not {fields["method"]!r:.50}.')
    body = {key: value for key, value in body.items() if value is not None and value != _DEFAULTS.get(key)}
    url = fields["url"] or ("/completions" if "prompt" in body else "/chat/completions")
    if (key := _SOURCES.get("/" + str(url).strip("/").removeprefix("v1/"))) is None:
        raise CommandError(
            f'{where}: the "url" must be /v1/chat/completions or /v1/completions, not {url!r:.100}.'
        )
    source, model = body.pop(key, None), body.pop("model", None)
    if key == "prompt" and isinstance(source, list) and len(source) == 1:
        source = source[0]
    if not isinstance(source, str if key == "prompt" else list):
        kind = "one string" if key == "prompt" else "a list"
        raise CommandError(f'{where}: for {url}, the body needs "{key}", as {kind}.')
    if unknown := [name for name in body if name not in _KEYWORDS and name not in _SENT_AS_THEY_ARE]:
        raise CommandError(f'{where}: "{unknown[0][:50]}" in the body cannot be honoured. Remove it.')
    settings = {name: value for name, value in body.items() if name in _KEYWORDS and name not in _LIMITS}
    if (limit := only_one(**{name: body.get(name) for name in _LIMITS})) is not None:
        settings["max_tokens"] = limit
    if key == "prompt" and type(count := settings.get("logprobs")) is int:
        settings |= {"logprobs": True, "top_logprobs": count} if count else {"logprobs": True}
    if extra := {name: value for name, value in body.items() if name in _SENT_AS_THEY_ARE}:
        settings["extra_body"] = extra
    return RequestBody(source, settings, str(model) if model else None)
