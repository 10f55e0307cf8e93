"""instructor on llama-server, with the same weights in 16 bits."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from speed.contenders import THREADS

ROOT = Path(__file__).parents[2]
# instructor needs an older jiter than openai brings, so it gets an environment of its own.
VENV = ROOT / ".cache/instructor"
INSTRUCTOR = "instructor==1.18.0"
SLOTS = 4


def default_program() -> Path:
    """The build of scripts/build-llama-server, or else conda-forge's, whose seconds would flatter us."""
    native = ROOT / ".cache/llama-native/build/bin/llama-server"
    return native if native.exists() else ROOT / ".cache/llama.cpp/bin/llama-server"


def install() -> None:
    if not (VENV / "bin/instructor").exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        subprocess.run([VENV / "bin/pip", "install", "--quiet", INSTRUCTOR], check=True)


def weights(model: str) -> Path:
    path = ROOT / ".cache" / f"{Path(model).name}-f16.gguf"
    if not path.exists():
        subprocess.run([sys.executable, ROOT / "scripts/make_gguf.py", model, path, "f16"], check=True)
    return path


@contextlib.contextmanager
def serve(program: Path, model: str) -> Iterator[str]:
    """Yields the URL of a llama-server on loopback."""

    def is_up() -> bool:
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success
        return False

    install()
    options = {"-m": weights(model), "--host": "127.0.0.1", "-t": THREADS, "-np": SLOTS, "-c": 4096 * SLOTS}
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        options["--port"] = holder.getsockname()[1]
    url = f"http://127.0.0.1:{options['--port']}"
    command = [str(program), *(str(part) for pair in options.items() for part in pair)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_up():
                if server.poll() is not None:
                    raise RuntimeError(f"This ended at once: {' '.join(command)}")
                time.sleep(0.1)
            yield url
        finally:
            server.kill()


def ask(url: str, **job: Any) -> tuple[list[dict[str, str | None] | None], float]:
    """The answers, with `None` for a failed call, and the seconds that they took."""
    command = [VENV / "bin/python", "-I", Path(__file__).with_name("with_instructor.py")]
    job |= {"url": url, "callers": SLOTS}
    output = subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True)
    answers, seconds = json.loads(output.stdout)
    return answers, seconds
