"""Reading text and JSON as people save them, with no number rounded or key lost."""

import io
import json
import math
from collections.abc import Iterator
from typing import IO, Any

from hfclient.batch.cells import ExactFloat
from hfclient.cli.errors import CommandError
from hfclient.cli.terminal import note

MAX_LINE_LENGTH = 16 << 20
START_LENGTH = 4096
_MAX_DEPTH = 300
_MAX_CHAOS = 0.8  # read as Windows-1252, other scripts mostly score above this, and Western text far below
_OTHER_FILE_TYPES = {
    b"PK\x03\x04": "a workbook or a zip archive. Save or unpack it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file (.xls), or one with a password. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    **{b"BZh%d1AY&" % level: "compressed with bzip2. Unpack it" for level in range(1, 10)},
    b"ARROW1\0": "an Arrow file. Convert it to Parquet",
    b"PAR1\x15": "a Parquet file. Convert it to JSON Lines",
    b"%PDF-": "a PDF. Extract its text",
    b"{\\rtf": "rich text. Save it as plain text",
}


class LineReader:
    """The lines of a seekable text file. Each iteration starts from the top, and ends any earlier one."""

    def __init__(self, file: IO[bytes], name: str, encoding: str | None, hint: str) -> None:
        """`hint` is the next step for a file in another encoding."""
        import charset_normalizer

        self.name, self._hint = name, hint
        magic = file.read(8)
        for prefix, description in _OTHER_FILE_TYPES.items():
            if magic.startswith(prefix):
                raise CommandError(f"{name} is not text: it is {description}.")
        if not encoding:
            file.seek(0)
            data, candidates = file.read(), [json.detect_encoding(magic).removesuffix("-sig"), "cp1252"]
            matches = charset_normalizer.from_bytes(
                data, threshold=math.inf, cp_isolation=candidates, preemptive_behaviour=False
            )
            # Not `best()`, which can rank Windows-1252 above valid UTF-8.
            match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
            if match is None or (match.encoding == "cp1252" and match.chaos > _MAX_CHAOS):
                raise CommandError(f"{name} is not UTF-8, UTF-16 or Windows-1252. {hint}")
            if (encoding := match.encoding) == "cp1252":
                # One stray byte must not garble every accent before it.
                if not (start := data.decode(errors="replace").partition("\ufffd")[0]).isascii():
                    raise self.error(start.count("\n") + 1, f"UTF-8 text has a stray byte here. {hint}")
                note(f"{name} is not UTF-8, so it is read as Windows-1252. Is that wrong? {hint}")
        try:
            self._text = io.TextIOWrapper(file, encoding)
        except LookupError:
            raise CommandError(f"{encoding} is not a text encoding, such as cp1250 or shift_jis.") from None

    def __iter__(self) -> Iterator[str]:
        self._text.seek(0)
        number = 1
        try:
            while line := self._text.readline(MAX_LINE_LENGTH + 1):
                if len(line) > MAX_LINE_LENGTH:
                    raise self.error(number, f"the line is over {MAX_LINE_LENGTH >> 20} MiB. Shorten it.")
                if "\0" in line:
                    raise self.error(number, f"there is a NUL byte, which text does not have. {self._hint}")
                # Concatenated files have byte order marks inside, and Windows' `copy` appends a Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")
                number += 1
        except UnicodeError as error:
            raise self._not_text(number, error) from None

    def rewind(self) -> None:
        self._text.seek(0)

    def read(self, size: int, number: int) -> str:
        """The next characters, however long their lines are. `number` is the line that they begin in."""
        try:
            return self._text.read(size)
        except UnicodeError as error:
            raise self._not_text(number, error) from None

    def start(self) -> str:
        """The beginning of the file, from its first character that is not blank."""
        self.rewind()
        return self.read(START_LENGTH, 1).lstrip("\ufeff \t\n")

    def nonblank(self) -> Iterator[tuple[int, str]]:
        return ((number, line) for number, line in enumerate(self, 1) if line.strip())

    def error(self, number: int, message: str) -> CommandError:
        return CommandError(f"{self.name}, line {number}: {message}")

    def _not_text(self, number: int, error: UnicodeError) -> CommandError:
        if isinstance(error, UnicodeDecodeError):  # the decoder reads ahead
            number += error.object[: error.start].count(b"\n")
        return self.error(number, f"this is not {self._text.encoding} text. {self._hint}")


def decode(data: bytes, name: str) -> str:
    return "".join(LineReader(io.BytesIO(data), name, None, "Save it as UTF-8."))


def load_json(text: str, name: str, line: int = 1) -> Any:
    """`line` is where `text` begins in the file. NaN, which pandas writes for a gap, becomes `None`."""
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") > _MAX_DEPTH:
            _check_depth(value, _MAX_DEPTH)
        return value
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise CommandError(f"{name}, line {line + error.lineno - 1}: not valid JSON ({cause}).") from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        where = name if "\n" in text.strip() else f"{name}, line {line}"
        raise CommandError(f"{where}: {cause}.") from None


def _check_depth(value: Any, remaining: int) -> None:
    """A value that can just be parsed may be too deep to write, after its tokens have been paid for."""
    if not remaining:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, remaining - 1)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} occurs twice in one object. Remove or rename one")
    return fields


_CONSTANTS = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=ExactFloat, parse_constant=_CONSTANTS.get)
