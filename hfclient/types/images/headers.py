"""A picture's type and size, from the header of its file. The core install has no Pillow to ask."""

import struct
from typing import NamedTuple

from hfclient.errors import UsageError
from hfclient.limits import Limit

IMAGE_BYTES = Limit(20 * 1024 * 1024, "bytes", "Scale it down, or save it as a JPEG.")
# A small file may unpack to gigabytes. Pillow begins to warn a little above this.
IMAGE_PIXELS = Limit(80_000_000, "pixels", "Scale it down.")

_MAX_JPEG_SEGMENTS = 10_000
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class ImageHeader(NamedTuple):
    """What a file says of itself."""

    media_type: str
    width: int
    height: int
    is_whole: bool
    """Whether the file goes on to its format's end mark."""


def invalid_image(message: str, hint: str) -> UsageError:
    return UsageError(message, code="invalid_image", hint=hint)


def damaged(subject: str) -> UsageError:
    return invalid_image(f"{subject} is cut short or damaged.", "Copy or download it again.")


def check_limits(data: bytes, subject: str) -> ImageHeader | None:
    IMAGE_BYTES.check(len(data), subject)
    if header := read_header(data):
        IMAGE_PIXELS.check(header.width * header.height, subject)
    return header


def check_file(data: bytes, subject: str) -> None:
    """Refuse all but a whole picture within the limits, in a format that servers take."""
    if not data:
        raise invalid_image(f"{subject} is empty.", "Check how it was saved.")
    header = check_limits(data, subject)
    if header is None:
        raise invalid_image(
            f"{subject} is not a PNG, JPEG, GIF or WebP file: it begins with {data[:16]!r}.",
            "Save it as a PNG or a JPEG.",
        )
    if not (header.is_whole and header.width and header.height):
        raise damaged(subject)


def read_header(data: bytes) -> ImageHeader | None:
    """`None` for any format but the four that servers take. A header that is cut or damaged has no size."""
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        media_type, measure = "image/png", _png
    elif data.startswith(b"\xff\xd8\xff"):
        media_type, measure = "image/jpeg", _jpeg
    elif data.startswith((b"GIF87a", b"GIF89a")):
        media_type, measure = "image/gif", _gif
    elif data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        media_type, measure = "image/webp", _webp
    else:
        return None
    try:
        return ImageHeader(media_type, *measure(data))
    except struct.error:
        return ImageHeader(media_type, 0, 0, False)


def _png(data: bytes) -> tuple[int, int, bool]:
    name, width, height = struct.unpack_from(">4sII", data, 12)
    if name != b"IHDR":
        return 0, 0, False
    return width, height, data.rfind(b"IEND\xaeB`\x82") > 0


def _jpeg(data: bytes) -> tuple[int, int, bool]:
    """Segments are skipped whole, since EXIF's holds a thumbnail with a size and an end mark of its own."""
    at = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        if (at := data.find(b"\xff", at)) < 0:
            break
        marker, length = struct.unpack_from(">xBH", data, at)
        if marker in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", data, at + 5)
            return width, height, data.rfind(b"\xff\xd9") > at
        at += 1 if marker in (0x00, 0xFF) else 2 + length  # those two are padding
    return 0, 0, False


def _gif(data: bytes) -> tuple[int, int, bool]:
    width, height = struct.unpack_from("<HH", data, 6)
    return width, height, data.rstrip(b"\x00\r\n").endswith(b"\x00;")


def _webp(data: bytes) -> tuple[int, int, bool]:
    length, kind = struct.unpack_from("<I4x4s", data, 4)
    if kind == b"VP8X":
        width, height = (int.from_bytes(one, "little") + 1 for one in struct.unpack_from("3s3s", data, 24))
    elif kind == b"VP8L":
        [bits] = struct.unpack_from("<I", data, 21)
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    else:
        width, height = (one & 0x3FFF for one in struct.unpack_from("<HH", data, 26))
    return width, height, len(data) >= 8 + length
