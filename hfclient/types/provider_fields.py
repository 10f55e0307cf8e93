"""What thinking models add to a turn with tool calls, and refuse to go on without.

These are extra attributes of a `Message`, a `ToolCall` and their deltas, under the provider's own names.
"""

from collections.abc import Mapping
from typing import Any

from hfclient.types.json import Json

REASONING_ALIASES = ("reasoning_content", "reasoning_text", "thinking")
"""Other names for the text that we give as `reasoning`."""
REASONING_SOURCE = "reasoning_source"
"""Our own note that the reasoning came inside `content`, as "tags" or as "parts". No server is sent it."""
PROVIDER_FIELDS = frozenset(
    {
        *REASONING_ALIASES,
        REASONING_SOURCE,
        "reasoning_details",  # OpenRouter, MiniMax
        "thinking_blocks",  # Claude behind LiteLLM
        "extra_content",  # Gemini
        "thought_signature",
        "reasoning_opaque",  # GitHub Copilot
        "encrypted_content",  # Volcengine
    }
)
_BLOCK_TEXTS = ("text", "summary", "thinking")


class FieldAccumulator:
    """Joins the provider fields of a message's deltas, or of a call's."""

    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {}
        self._others: Json = {}

    def add(self, fields: Mapping[str, Any]) -> None:
        for name, value in fields.items():
            earlier = self._others.get(name)
            if name in REASONING_ALIASES and isinstance(value, str):
                self._texts.setdefault(name, []).append(value)
            elif isinstance(value, list):
                self._others[name] = _join_blocks(earlier if isinstance(earlier, list) else [], value)
            elif isinstance(value, dict) and isinstance(earlier, dict):
                self._others[name] = _merge(earlier, value)
            elif value or earlier is None:
                self._others[name] = value

    def build(self) -> Json:
        return self._others | {name: "".join(pieces) for name, pieces in self._texts.items()}


def _merge(earlier: Json, later: Json) -> Json:
    merged = earlier | later
    for key in earlier.keys() & later.keys():
        if isinstance(earlier[key], dict) and isinstance(later[key], dict):
            merged[key] = earlier[key] | later[key]
    return merged


def _join_blocks(blocks: list[Any], more: list[Any]) -> list[Any]:
    """A signature covers a block's whole text, so the pieces of a streamed block must become one again."""
    if blocks and more and _continues(blocks[-1], more[0]):
        block, piece, more = blocks.pop(), more[0], more[1:]
        texts = {key: block[key] + piece[key] for key in _BLOCK_TEXTS if _are_texts(key, block, piece)}
        blocks.append(block | {key: value for key, value in piece.items() if value} | texts)
    blocks.extend(more)
    return blocks


def _continues(block: object, piece: object) -> bool:
    if not (isinstance(block, dict) and isinstance(piece, dict)) or block.get("signature"):
        return False
    has_text = any(isinstance(block.get(key), str) for key in _BLOCK_TEXTS)
    has_other_id = block.get("id") and piece.get("id") and block["id"] != piece["id"]
    is_same = all(block.get(key) == piece.get(key) for key in ("type", "index"))
    return has_text and is_same and not has_other_id


def _are_texts(key: str, block: Json, piece: Json) -> bool:
    return isinstance(block.get(key), str) and isinstance(piece.get(key), str)
