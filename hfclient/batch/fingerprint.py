"""The fingerprint of a job: the model, settings and schema that a checkpoint's answers belong to.

Every digest here is part of the format: changing its input would refuse the files that users have.
So none depends on what hfclient sends, which may improve, but only on what the user wrote.
"""

import copy
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from hfclient.batch.job import BatchJob
from hfclient.client.plain_json import plain_json
from hfclient.errors import UsageError
from hfclient.structured.schema.from_type import plain_schema
from hfclient.structured.schema.traversal import Schema, walk
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.images import Image, identify
from hfclient.types.request import Request
from hfclient.types.wire import Message

Fingerprint = dict[str, Any]

_SAMPLES, _SAMPLE_BYTES = 64, 4096
_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


def digest(value: object) -> str:
    return hashlib.sha256(_canonical_json(value).encode()).hexdigest()[:32]


def fingerprint(job: BatchJob, model: str) -> Fingerprint:
    return {"model": model, "settings": _settings(job), "schema": _schema(job)}


def input_digest(turns: list[Any], request: Request) -> str:
    """A row's turns in the form that version 1 gave them. Those that it had no form for count as sent."""
    try:
        return digest(plain_json("messages", [_version_1_turn(turn) for turn in turns]))
    except (UsageError, TypeError, ValueError):
        return digest(request.messages)


def differences(stored: Fingerprint, ours: Fingerprint) -> list[str]:
    """How two fingerprints differ, as phrases for an error message."""
    found = []
    if stored.get("model") != ours["model"]:
        found.append(f"another model ({stored.get('model')!r:.200}, and now {ours['model']!r:.200})")
    then, now = _object(stored.get("settings")), ours["settings"]
    if names := [name for name in sorted({*then, *now}) if then.get(name) != now.get(name)]:
        found.append(f"other settings ({', '.join(f'{name!r:.50}' for name in names)})")
    then, now = _object(stored.get("schema")), _object(ours["schema"])
    # Another version of Pydantic may give the same type another schema, and so another digest.
    keys = ["kind", "outline"]
    if then.get("pydantic") == now.get("pydantic"):
        keys.append("digest")
    if any(then.get(key) != now.get(key) for key in keys):
        found.append("another schema (response_format)")
    return found


def local_model(name: str) -> str:
    """A folder is identified by its contents, since it may be moved, or trained further in place."""
    folder = Path(os.path.expanduser(name))
    if not folder.is_dir():
        return name
    files = {}
    for path in folder.iterdir():
        if path.is_file() and (path.name in _SETTINGS_FILES or path.suffix in (".safetensors", ".bin")):
            size, sampled = path.stat().st_size, hashlib.sha256()
            with path.open("rb") as file:
                for step in range(_SAMPLES):
                    file.seek(size * step // _SAMPLES)
                    sampled.update(file.read(_SAMPLE_BYTES))
            files[path.name] = [size, sampled.hexdigest()]
    return f"folder:{digest(files)}"


def _version_1_turn(turn: Any) -> dict[str, Any]:
    if isinstance(turn, Message):  # it had no provider fields
        fields = {"role": True, "content": True, "refusal": True}
        turn = turn.model_dump(include={**fields, "tool_calls": {"__all__": {"id", "type", "function"}}})
    elif isinstance(turn, pydantic.BaseModel):
        turn = turn.model_dump(mode="json", exclude={"reasoning"}, warnings=False)
    if not isinstance(turn, Mapping):
        raise TypeError("not a message of version 1")
    message = {
        key: value
        for key, value in turn.items()
        if value is not None and not (isinstance(value, list) and not value)
    }
    if message["role"] == "assistant" and "tool_calls" not in message:
        message.setdefault("content", "")
    if "content" not in message and "tool_calls" not in message:
        raise TypeError("not a message of version 1")
    if isinstance(content := message.get("content"), Image):
        message["content"] = [identify(content)]
    elif isinstance(content, list | tuple):
        message["content"] = [identify(part) if isinstance(part, Image) else part for part in content]
    return message


def _settings(job: BatchJob) -> dict[str, Any]:
    request, local = job.sample.request, job.handle.info.local_options
    given = {**request.params, "extra_body": request.extra_body or None}
    if "tools" in given:
        functions = job.sample.tools.released_functions()
        given["tools"] = [[f["name"], f.get("description"), _field_names(f["parameters"])] for f in functions]
    if local is not None:
        given |= {
            "revision": local.revision,
            "chat_template": local.chat_template,
            "quantize": local.quantize,
        }
        given["show_schema"] = None if local.show_schema else False
    if request.show_schema is not None:
        given["show_schema"] = request.show_schema
    given |= {
        "source": request.source if request.has_own_source else None,
        "locale": request.locale,
        "on_limit": "close" if request.closes else None,
        "confidence": request.confidence or None,
        "quoted_tools": job.sample.tools.has_quotes or None,
    }
    if (examples := job.sample.prompting.examples) is not None:
        given |= {"examples": examples.contents, "max_examples": job.sample.prompting.max_examples}
    # Only numbers are written out, because extra_body may hold a key.
    return {
        name: value if isinstance(value, int | float) else digest(value)
        for name, value in sorted(given.items())
        if value is not None
    }


def _schema(job: BatchJob) -> dict[str, str] | None:
    match constraint := job.sample.request.constraint:
        case None:
            return None
        case Regex():
            return {"kind": "regex", "digest": digest(constraint.pattern)}
        case Choice():
            return {"kind": "choice", "digest": digest(sorted(constraint.options))}
        case Grammar():
            return {"kind": "grammar", "digest": digest(constraint.source)}
        case JsonSchema():
            given: Any = job.response_format
            schema = copy.deepcopy(constraint.schema) if isinstance(given, Mapping) else plain_schema(given)
            _normalise(schema)
            return {
                "kind": "json",
                "outline": digest([_field_names(schema), _fixed_values(schema)]),
                "digest": digest(schema),
                "pydantic": pydantic.VERSION,
            }
    attributes = getattr(constraint, "__dict__", {}).items()
    plain = {name: value for name, value in attributes if not name.startswith("_") and _is_plain(value)}
    return {"kind": "guide", "digest": digest([type(constraint).__name__, plain])}


def _normalise(schema: Schema) -> None:
    """Remove what differs between processes: a default may be today's date, and an enum come from a set."""
    for _, node in reversed(list(walk(schema))):
        for keyword in ("default", "examples"):
            node.pop(keyword, None)
        for keyword in ("enum", "required", "anyOf", "oneOf", "type"):
            if isinstance(node.get(keyword), list):
                node[keyword] = sorted(node[keyword], key=_canonical_json)


def _field_names(schema: Schema) -> list[str]:
    objects = [node["properties"] for _, node in walk(schema) if node.get("properties")]
    return sorted({name for properties in objects for name in properties})


def _fixed_values(schema: Schema) -> list[str]:
    lists = [[node["const"]] if "const" in node else node.get("enum", ()) for _, node in walk(schema)]
    return sorted({_canonical_json(value) for values in lists for value in values})


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str | int | float) for item in items)


def _canonical_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
