"""Read forced tool calls out of a reply's text, where SGLang leaves them if it has no tool parser."""

import json
import uuid
from collections.abc import Mapping

from hfclient.backends.http.protocols.openai import read_chat
from hfclient.types.json import Json, objects_in
from hfclient.types.results import Token


class TextCallReader:
    """Holds back a text that begins with `[`, and at its end turns `[{"name", "parameters"}]` into calls."""

    def __init__(self) -> None:
        self._held: dict[int, str] = {}
        self._passed: set[int] = set()

    def __call__(
        self, payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
    ) -> tuple[Json, Token | None]:
        chunk, token = read_chat(payload, headers, whole=whole, repair=repair)
        for choice in objects_in(chunk.get("choices")):
            index, delta = choice.get("index"), choice.get("delta")
            if isinstance(index, int) and isinstance(delta, dict) and index not in self._passed:
                self._read(index, choice, delta, last=whole or bool(choice.get("finish_reason")))
        return chunk, token

    def _read(self, index: int, choice: Json, delta: Json, *, last: bool) -> None:
        content = delta.get("content") or ""
        if not isinstance(content, str):
            return
        text = self._held.pop(index, "") + content
        if delta.get("tool_calls") or text.lstrip()[:1] not in ("", "["):
            self._passed.add(index)
        elif not last:
            self._held[index], text = text, ""
        elif choice.get("finish_reason") == "stop" and (calls := _calls(text)):
            delta["tool_calls"], choice["finish_reason"], text = calls, "tool_calls", ""
        if text or content:
            delta["content"] = text or None


def _calls(text: str) -> list[Json]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return []
    if not all(isinstance(one, dict) and one.keys() == {"name", "parameters"} for one in found):
        return []
    return [
        {
            "index": index,
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": one["name"], "arguments": json.dumps(one["parameters"], ensure_ascii=False)},
        }
        for index, one in enumerate(found)
    ]
