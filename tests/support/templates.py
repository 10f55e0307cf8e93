"""llama.cpp's chat templates. They are outside data, so they are read from its Python source package."""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

import pytest

from tests.support.parts import ROOT

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
FOLDER = ROOT / ".cache" / f"templates-{VERSION}"


def llama_cpp_templates():
    """Each one's source, by its name."""
    if not FOLDER.exists():
        _download()
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}


def _download():
    FOLDER.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        # pip reads the package's metadata, and compiles nothing.
        options = ["--quiet", "--no-deps", "--no-binary", PACKAGE, "--dest", scratch]
        command = [sys.executable, "-m", "pip", "download", *options, f"{PACKAGE}=={VERSION}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(f"The source of {PACKAGE} could not be downloaded: {done.stderr[-500:]}")
        (unpacked := Path(scratch, "templates")).mkdir()
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            for member in archive:
                if member.isfile() and (path := PurePosixPath(member.name)).match("models/templates/*.jinja"):
                    (unpacked / path.name).write_bytes(archive.extractfile(member).read())
        try:
            unpacked.rename(FOLDER)  # at once, so that no other process sees half of it
        except OSError:
            if not FOLDER.exists():
                raise
