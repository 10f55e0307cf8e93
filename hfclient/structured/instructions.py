"""Tell the model, in its prompt, what its answer is held to."""

import json
import re

from hfclient.structured.quotes.schema import as_passages
from hfclient.structured.schema.traversal import Schema, walk
from hfclient.types.json import Json

SYSTEM_ROLES = ("system", "developer")


def with_schema(turns: list[Json], schema: Schema, *, enforces_quotes: bool = False) -> list[Json]:
    """Unless the caller has put it there already."""
    spellings = {"".join(json.dumps(schema, ensure_ascii=escaped).split()) for escaped in (False, True)}
    texts = ("".join(text_of(turn).split()) for turn in turns)
    if any(spelling in text for text in texts for spelling in spellings):
        return turns
    return with_instruction(turns, schema_instruction(schema, enforces_quotes=enforces_quotes))


def schema_instruction(schema: Schema, *, enforces_quotes: bool = False) -> str:
    shown = json.dumps(
        without_redundant_titles(as_passages(schema, with_notes=not enforces_quotes)), ensure_ascii=False
    )
    return f"Answer with JSON that follows this schema:\n{shown}"


def choice_instruction(options: tuple[str, ...]) -> str:
    return "Answer with exactly one of these options:\n" + "\n".join(options)


def with_instruction(turns: list[Json], instruction: str) -> list[Json]:
    first = turns[0]
    if first["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": instruction}, *turns]
    if isinstance(first["content"], str):
        return [{**first, "content": f"{first['content']}\n\n{instruction}"}, *turns[1:]]
    return [{**first, "content": [*first["content"], {"type": "text", "text": instruction}]}, *turns[1:]]


def text_of(turn: Json) -> str:
    """A message's text, or its text parts on separate lines."""
    content = turn.get("content")
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    return "\n".join(text for text in texts if isinstance(text, str))


def without_redundant_titles(schema: Schema) -> Schema:
    """Pydantic titles every field with its own name, which small models then give as its value."""
    shown: Schema = json.loads(json.dumps(schema))
    for place, node in walk(shown):
        title, name = (
            re.sub(r"[\W_]", "", str(text)).lower() for text in (node.get("title"), place.split("/")[-1])
        )
        if title == name or place == "#":
            node.pop("title", None)
    return shown
