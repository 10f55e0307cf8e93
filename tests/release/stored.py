"""What users store: results and errors to pickle, and batches that leave a checkpoint.

Recorded files depend on everything here, so add cases and change none.
"""

import dataclasses
import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Literal

import pydantic

from hfclient import Choice, Client, Grammar, LocalOptions, Quoted, Regex
from tests.support.retrieval import EMBEDDER


class Ticket(pydantic.BaseModel):
    city: str
    mood: Literal["calm", "angry"] = "calm"


class Place(pydantic.BaseModel):
    city: Quoted[str]


def weather(city: str):
    """The weather in a city."""


ROWS = ["Tromsø 東京", [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]]
SCHEMA = {"type": "object", "properties": {"n": {"enum": [2, 1]}}, "required": ["n"]}
BATCHES = {
    "plain": {},
    "settings": {"max_new_tokens": 50, "temperature": 1, "stop": "x", "seed": 1, "logit_bias": {5: 1}},
    "extras": {"extra_body": {"user": "u"}, "chat_template_kwargs": {"a": 1}, "n": 2, "top_logprobs": 1},
    "model": {"response_format": Ticket},
    "list": {"response_format": list[int]},
    "schema": {"response_format": SCHEMA},
    "regex": {"response_format": Regex(r"\d{4}")},
    "choice": {"response_format": Choice(["yes", "no"])},
    "grammar": {"grammar": Grammar('root ::= "a" | "b"')},
    "tools": {"tools": [weather], "tool_choice": "required"},
    "unnamed": {},
    "folder": {},
}
ERROR_ATTRIBUTES = """
    args partial_text __notes__ status message body request_id retry_after prompt_tokens context_length
    result errors errno strerror
"""


def run_batch(name, endpoint, checkpoint):
    client = endpoint.client(None if name == "unnamed" else "org/m")
    if name == "folder":  # it is no model, so the fallback answers while it loads
        folder = checkpoint.parent / "model"
        folder.mkdir()
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").write_bytes(bytes(range(256)) * 4096)
        options = LocalOptions(revision="v1", chat_template="{{ messages }}", show_schema=False)
        client = Client(folder, backend="local", local=options, wait_for_model=False, fallbacks=[client])
    with client:
        return list(client.batch(ROWS, checkpoint=checkpoint, progress=False, **BATCHES[name]))


def run_command(endpoint, folder):
    """`hfclient batch`, with its checkpoint in `folder`. Returns the output."""
    (folder / "in.csv").write_bytes('id;review\r\n1;"Très bien; merci"\r\n2; Loud \r\n'.encode("cp1252"))
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    options = ["--template", "Rate: {review}", "--system", "Be brief.", "--schema", "schema.json"]
    files = ["in.csv", "-o", "out.jsonl", "--checkpoint", "command.jsonl"]
    command = [sys.executable, "-m", "hfclient", "batch", "-m", "org/m", "--base-url", endpoint.url]
    subprocess.run([*command, *files, *options], cwd=folder, check=True)
    return (folder / "out.jsonl").read_text(encoding="utf-8")


def run_embed_command(folder):
    """`hfclient embed`, with its checkpoint in `folder`. Returns the vectors.

    The model is local, since a server's checkpoint is bound to its URL.
    """
    (folder / "texts.txt").write_text("Tromsø 東京\nA kettle\n", encoding="utf-8")
    files = ["texts.txt", "-o", "vectors.jsonl", "--checkpoint", "embed.sqlite"]
    command = [sys.executable, "-m", "hfclient", "embed", "--local", "-m", EMBEDDER, *files]
    subprocess.run(command, cwd=folder, check=True)
    lines = (folder / "vectors.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["embedding"] for line in lines]


def view(value):
    """All that a user can read from a result or an error, as plain data."""
    if isinstance(value, BaseException):
        names = [name for name in ERROR_ATTRIBUTES.split() if hasattr(value, name)]
    elif isinstance(value, pydantic.BaseModel):
        names = [*type(value).model_fields, *(name[1:] for name in value.__private_attributes__)]
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, list | tuple):
        return {"length": len(value), **{str(index): view(item) for index, item in enumerate(value)}}
    elif isinstance(value, Mapping):
        return {key: view(item) for key, item in value.items()}
    else:
        return value
    facts = {"class": type(value).__name__, **{name: view(getattr(value, name)) for name in names}}
    return facts | {"str": str(value)} if isinstance(value, BaseException) else facts
