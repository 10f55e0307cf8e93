"""Pictures as a viewer shows them: upright, on white, in 8-bit RGB. This module needs Pillow.

Servers differ in what they make of the rest. One that drops the alpha channel sees black text on a
transparent ground as all black, and answers all the same.
"""

import contextlib
import hashlib
import io
import struct
from collections.abc import Iterator
from typing import Any

import PIL.Image
import PIL.ImageOps

from hfclient.errors import UsageError
from hfclient.types.images import headers

# Not all that Pillow knows: for some formats it would start another program.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")
_JPEG_FORMATS = ("JPEG", "MPO")  # phones add a depth map or a preview as a second frame
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_ORIENTATION = 0x0112
_LOSSLESS_PIXELS = 2_000_000  # as a PNG, a larger photograph takes many megabytes


def decode(data: bytes, subject: str) -> PIL.Image.Image:
    with _reading(subject):
        return _as_shown(_open(data, subject), subject)


def plain_file(data: bytes, subject: str) -> bytes:
    """The file itself if every server reads it alike, and otherwise one that they do."""
    with _reading(subject):
        picture = _open(data, subject)
        if headers.read_header(data) and _is_plain(picture):
            return data
        return _encode(_as_shown(picture, subject), picture.format, subject)


def from_pillow(picture: Any) -> tuple[bytes, str]:
    """A file of it, and a digest of its pixels."""
    subject = "The picture"
    headers.IMAGE_PIXELS.check(picture.width * picture.height, subject)
    if not (picture.width and picture.height):
        raise headers.invalid_image(f"{subject} is empty.", "Check how it was cropped or resized.")
    with _reading(subject, hint="Check that its file is whole, and still open."):
        shown = _as_shown(picture, subject)
    return _encode(shown, picture.format, subject), digest(shown).hex()


def digest(shown: PIL.Image.Image) -> bytes:
    found = hashlib.sha256(repr(shown.size).encode())
    found.update(shown.tobytes())
    return found.digest()


@contextlib.contextmanager
def _reading(subject: str, hint: str | None = None) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise headers.IMAGE_PIXELS.error(subject) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        if hint is None:
            raise headers.damaged(subject) from error
        raise headers.invalid_image(f"{subject} cannot be read: {error!r:.200}.", hint) from error


def _open(data: bytes, subject: str) -> PIL.Image.Image:
    if headers.check_limits(data, subject):
        headers.check_file(data, subject)
    PIL.Image.init()
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=[one for one in _FORMATS if one in PIL.Image.OPEN])
    except PIL.UnidentifiedImageError:
        headers.check_file(data, subject)  # says what it is not
        raise
    headers.IMAGE_PIXELS.check(picture.width * picture.height, subject)
    if picture.format == "TIFF" and getattr(picture, "is_animated", False):
        raise headers.invalid_image(f"{subject} has several pages.", "Save each as a picture of its own.")
    picture.load()
    return picture


def _is_plain(picture: PIL.Image.Image) -> bool:
    is_animated = picture.format not in _JPEG_FORMATS and getattr(picture, "is_animated", False)
    if is_animated or _is_turned(picture) or picture.mode not in _PLAIN_MODES:
        return False
    return not picture.has_transparency_data or picture.convert("RGBA").getchannel("A").getextrema()[0] == 255


def _is_turned(picture: PIL.Image.Image) -> bool:
    try:
        return picture.getexif().get(_ORIENTATION) in range(2, 9)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore EXIF that they cannot read
        return False


def _as_shown(picture: PIL.Image.Image, subject: str) -> PIL.Image.Image:
    """Of an animation, the frame that it is at."""
    if picture.mode in ("I", "F"):
        raise headers.invalid_image(
            f"{subject} has 32-bit values, and does not say which of them is white.", "Scale it to 8 bits."
        )
    picture = PIL.ImageOps.exif_transpose(picture) if _is_turned(picture) else picture.copy()
    if picture.mode.startswith("I;16"):
        picture = _as_8_bits(picture)
    if picture.has_transparency_data:
        picture = _on_a_ground(picture.convert("RGBA"))
    shown = picture.convert("RGB")
    shown.info.clear()  # a colour profile or an orientation would no longer be true
    return shown


def _on_a_ground(picture: PIL.Image.Image) -> PIL.Image.Image:
    """White, unless the drawing itself is all white."""
    shown = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture)
    if shown.getcolors(1) and not picture.getchannel("A").getcolors(1):
        return PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "black"), picture)
    return shown


def _as_8_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """`convert` would clip the values, and leave it all white."""
    levels = [round(value / 257) for value in range(2**16)]
    if (transparent := picture.info.pop("transparency", None)) is not None:
        levels[transparent] = 255
    return picture.convert("I").point(levels, "L")


def _encode(shown: PIL.Image.Image, source_format: str | None, subject: str) -> bytes:
    file = io.BytesIO()
    is_photograph = (
        source_format in (*_JPEG_FORMATS, "AVIF") and shown.width * shown.height > _LOSSLESS_PIXELS
    )
    if not is_photograph:
        shown.save(file, "PNG", compress_level=3)
    if is_photograph or file.tell() > headers.IMAGE_BYTES.maximum:
        shown.save(file := io.BytesIO(), "JPEG", quality=95)
    headers.IMAGE_BYTES.check(file.tell(), f"{subject}, written out,")
    return file.getvalue()
