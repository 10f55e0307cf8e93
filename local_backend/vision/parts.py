"""Take the pictures out of a conversation. Only bytes come out: nothing later is given a URL or a path."""

import re
from typing import Any

from hfclient.errors import Unsupported
from hfclient.limits import abridge
from hfclient.types.images import PICTURES
from hfclient.types.json import Json, objects_in
from local_backend.chat.template import IMAGE_MARK

_KINDS = ("image_url", "image", "input_image")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")


def picture_parts(messages: list[Json]) -> list[Json]:
    return [part for turn in messages for part in objects_in(turn.get("content")) if _is_picture(part)]


def with_marks(messages: list[Json]) -> list[Json]:
    """With `IMAGE_MARK` in place of each picture."""
    marked = []
    for turn in messages:
        if isinstance(parts := turn.get("content"), list):
            mark = {"type": "text", "text": IMAGE_MARK}
            turn = turn | {"content": [mark if _is_picture(part) else part for part in parts]}
        marked.append(turn)
    return marked


def data_urls(parts: list[Json]) -> list[str]:
    PICTURES.check(len(parts), "The conversation")
    return [_data_url(part, number) for number, part in enumerate(parts, 1)]


def _is_picture(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _KINDS


def _data_url(part: Json, number: int) -> str:
    url: Any = next((part[key] for key in ("image_url", "url", "path", "image") if part.get(key)), None)
    if isinstance(url, dict):
        url = url.get("url")
    if not (isinstance(url, str) and _DATA_URL.match(url)):
        raise Unsupported(
            f"Picture {number} is {abridge(url)}, and the local backend fetches no URL and opens no path.",
            code="image_not_inline",
            hint="Pass it as Image(path_or_bytes), or as a data: URL in base64.",
        )
    return url
