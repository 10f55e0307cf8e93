"""Real servers on loopback, with the same weights as the local backend.

Each has one thread: threads that spin make them a hundred times slower on a busy machine.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from hfclient import Client
from tests.support.parts import MODEL, ROOT

test_is_marked = False
"""Whether the running test has the `servers` mark. conftest.py sets it before each test."""


@contextlib.contextmanager
def reserved_port():
    """A loopback port of our own on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def free_port():
    """A loopback port for a server that is about to start, and that sets SO_REUSEADDR as servers do.

    It is left in TIME_WAIT, so for the next minute the kernel does not give it to another test.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()  # the side that closes first holds TIME_WAIT
        return listener.getsockname()[1]


def wait_for(url):
    with Client("any", base_url=url, cold_start_timeout=120) as client:
        client.wait_until_ready()
    return url


def require(program):
    """Call before running a program that only scripts/test-servers provides."""
    if not test_is_marked:
        pytest.fail(f"This test runs {program}, so mark it with @pytest.mark.servers.")
    if shutil.which(program) is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{program} is not on PATH; scripts/test-servers installs it where there is micromamba")


def _weights_for(program):
    require(program)
    weights = ROOT / ".cache" / "SmolLM2-135M-Instruct-f32.gguf"
    if not weights.exists():
        weights.parent.mkdir(exist_ok=True)
        unfinished = weights.with_suffix(f".{os.getpid()}.part")  # tests may run in several processes
        subprocess.run([sys.executable, ROOT / "scripts" / "make_gguf.py", MODEL, unfinished], check=True)
        unfinished.rename(weights)
    return weights


@contextlib.contextmanager
def _running(command, log, env=None):
    with (
        log.open("ab") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True) as process,
    ):
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # its own group, which holds Ollama's runners too


@contextlib.contextmanager
def llama_server(log, *options, port=None):
    """Start llama-server, and give its URL without waiting for it. It is killed at the end."""
    port = port or free_port()
    command = ["llama-server", "-m", _weights_for("llama-server"), "--host", "127.0.0.1", "--port", str(port)]
    with _running([*command, "-c", "4096", "-np", "4", "--threads", "1", *options], log):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def ollama_server(folder):
    """A ready Ollama that has one model, "smol", and keeps everything in `folder`."""
    weights, host = _weights_for("ollama"), f"127.0.0.1:{free_port()}"
    env = {
        **os.environ,
        "HOME": str(folder),
        "OLLAMA_MODELS": str(folder / "models"),
        "OLLAMA_HOST": host,
        "OLLAMA_NO_CLOUD": "1",
    }
    template = (ROOT / "tests" / "data" / "ollama.template").read_text()
    settings = "PARAMETER num_ctx 1024\nPARAMETER num_thread 1\n"
    (folder / "Modelfile").write_text(f'FROM {weights}\nTEMPLATE """{template}"""\n{settings}')
    with _running(["ollama", "serve"], folder / "server.log", env):
        url = wait_for(f"http://{host}")
        subprocess.run(
            ["ollama", "create", "smol", "-f", folder / "Modelfile"], env=env, check=True, capture_output=True
        )
        yield url
    shutil.rmtree(folder / "models")
