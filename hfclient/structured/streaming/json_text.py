"""Find the JSON in an answer that has something round it."""

import json
import re

_FENCE = re.compile(r"```[A-Za-z0-9]*[ \t]*\r?\n|```(?:json)?")


def extract_json(text: str) -> str:
    """Remove a leading `<think>` block and a Markdown fence, finished or not. The inside is untouched."""
    text = text.lstrip()
    # Where the chat template opens the block, the model writes only its end.
    if text.startswith("<think>") or ("</think>" in text and not text.startswith(("{", "[", '"', "```"))):
        text = text.partition("</think>")[2].lstrip()
    if fence := _FENCE.match(text):
        text = text[fence.end() :].lstrip()
        if "\n```" in text:  # no JSON string holds a line break, so this ends the fence
            return text.partition("\n```")[0].rstrip()
        if text.rstrip().endswith("```") and not inside_string(text):
            return text.rstrip().removesuffix("```").rstrip()
    return text if inside_string(text) else text.rstrip()


def inside_string(text: str) -> bool:
    """Whether this beginning of a JSON document ends within a string."""
    return text.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1


def is_complete_json(text: str) -> bool:
    """Whether `text` is one JSON value that could not go on. A number may have had more digits."""
    if text.rstrip()[-1:].isdigit():
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
