"""`Image`: a picture in a message."""

from __future__ import annotations

import base64
import hashlib
import os
import re
import sys
from importlib.util import find_spec
from typing import Any, Protocol

from hfclient.errors import UsageError
from hfclient.limits import CHARACTERS, Limit, abridge
from hfclient.types.images import headers
from hfclient.types.json import Json

PICTURES = Limit(200, "pictures", "Drop the oldest, or make several calls.")

_URL = re.compile(r"[a-z][a-z0-9+.-]+://|data:[a-z]+/", re.IGNORECASE)


class PillowImage(Protocol):
    """A `PIL.Image.Image`, for type checkers that run without Pillow."""

    def getbands(self) -> tuple[str, ...]: ...


class Image:
    """A picture, as a part of a message's content: a file's path, its bytes, or a PIL image.

    It is read and checked at once, so later changes to its source do not affect it.
    """

    def __init__(self, source: str | os.PathLike[str] | bytes | bytearray | memoryview | PillowImage) -> None:
        if is_pillow_image(source):
            from hfclient.types.images import pixels

            self._data, self._digest = pixels.from_pillow(source)
        else:
            data, subject = _read(source)
            self._digest = hashlib.sha256(data).hexdigest()
            if find_spec("PIL") is None:
                headers.check_file(data, subject)
                self._data = data
            else:
                from hfclient.types.images import pixels

                self._data = pixels.plain_file(data, subject)

    def __repr__(self) -> str:
        header = self._header
        return f"<Image: {header.media_type}, {header.width}x{header.height}, {len(self._data):,} bytes>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @property
    def _header(self) -> headers.ImageHeader:
        header = headers.read_header(self._data)
        assert header is not None
        return header


def as_part(part: object) -> object:
    """A string or an `Image` as OpenAI's protocol spells it. Anything else is a part already."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        url = f"data:{part._header.media_type};base64,{base64.b64encode(part._data).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}
    return part


def check_images(found: list[Image], subject: str) -> None:
    """Before they are encoded, which might take gigabytes."""
    PICTURES.check(len(found), subject)
    CHARACTERS.check(
        sum(len(image._data) for image in found) * 4 // 3, f"{subject}, with its pictures in base64,"
    )


def read_data_url(url: str, subject: str) -> bytes:
    """The bytes of a `data:` URL in base64."""
    encoded = url.partition(",")[2].rstrip("=")
    headers.IMAGE_BYTES.check(len(encoded) * 3 // 4, subject)
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4))
    except ValueError:
        raise headers.invalid_image(f"{subject} is not valid base64.", "Check how it was encoded.") from None


def identify(image: Image) -> Json:
    """What stands for it in a fingerprint: the content that the caller gave, however that is sent."""
    return {"image": image._digest}


def is_pillow_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def _read(source: Any) -> tuple[bytes, str]:
    """A file's bytes, and what errors call it."""
    if isinstance(source, bytes | bytearray | memoryview):
        headers.IMAGE_BYTES.check(memoryview(source).nbytes, "The picture")
        return bytes(source), "The picture"
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"Image takes a path, a file's bytes or a PIL image, not {type(source).__name__}.",
            code="invalid_image",
            hint="Read an open file first, and make a PIL image of an array.",
        )
    path = os.fsdecode(source)
    if _URL.match(path):
        raise UsageError(
            f"{abridge(path)} is a URL, and hfclient fetches none.",
            code="image_is_url",
            hint='Pass its bytes. A server may fetch {"type": "image_url", "image_url": {"url": ...}}.',
        )
    subject = f"The picture {path[:200]!r}"
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(headers.IMAGE_BYTES.maximum + 1), subject
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise headers.invalid_image(f"{subject} cannot be read: {reason}.", "Check its path.") from None
