"""Recognise GGUF models, which belong to llama.cpp, and say how to use them."""

import os
import re
import shlex
from pathlib import Path

from hfclient import errors

_REPOSITORY = r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repository>[\w-][\w.-]*/[\w.-]+)"
_WITH_QUANTIZATION = re.compile(
    rf"{_REPOSITORY}:(?P<tag>(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*))", re.IGNORECASE
)
_WITH_FILE = re.compile(rf"{_REPOSITORY}/(?:(?:blob|resolve)/main/)?(?P<file>.+\.gguf)", re.IGNORECASE)


def check_name(name: str) -> None:
    """Refuse a GGUF file, or llama.cpp's name for one on the Hub."""
    path = os.path.expanduser(name)
    if os.path.isfile(path) and _has_magic(path):
        raise _refusal(name, "-m", path)
    if match := _WITH_QUANTIZATION.fullmatch(name):
        raise _refusal(name, "-hf", f"{match['repository']}:{match['tag']}")
    if (match := _WITH_FILE.fullmatch(name)) and not os.path.exists(path):
        raise _refusal(name, "-hf", match["repository"], "--hf-file", match["file"])
    if name.lower().endswith(".gguf"):
        raise _refusal(name, "-m", path)


def check_files(name: str, folder: Path | None, files: list[str]) -> None:
    """Refuse a folder, or a repository on the Hub, that has GGUF files."""
    found = [file for file in files if file.lower().endswith(".gguf")]
    if found and folder is None:
        raise _refusal(name, "-hf", name)
    if found and folder is not None:
        # An mmproj file is only the vision tower, and a split model is named by its first part.
        raise _refusal(name, "-m", str(folder / min(found, key=lambda file: ("mmproj" in file, file))))


def _has_magic(path: str) -> bool:
    """Ollama keeps its GGUF files under their hashes."""
    if not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"


def _refusal(name: str, *arguments: str) -> errors.Unsupported:
    return errors.Unsupported(
        f"{name} is a GGUF model, which the local backend does not run.",
        code="gguf_model",
        hint=f"Serve it with `llama-server {shlex.join(arguments)} --jinja --port 8080`, "
        'and use Client(base_url="http://localhost:8080/v1").',
    )
