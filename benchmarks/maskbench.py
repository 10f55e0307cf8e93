"""Read MaskBench's JSON Lines, plain or gzipped: {"name", "schema", "tests": [{"valid", "data"}]}."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def cases(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    with (gzip.open if packed else open)(path, "rt", encoding="utf-8-sig") as lines:
        yield from (json.loads(line) for line in lines if line.strip())
