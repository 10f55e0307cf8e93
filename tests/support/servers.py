"""Real servers on loopback, with the same weights as the local backend.

Each has one thread: threads that spin make them a hundred times slower on a busy machine.
"""

import contextlib
import functools
import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest

from hfclient import Client
from tests.support.parts import MODEL, ROOT

SCRIPTS = ROOT / "scripts" / "servers"
INSTALLED = ROOT / ".cache" / "real"

SHARED = ("ollama", "vllm", "sglang", "transformers")
"""Servers that are slow to start. All tests of one run in the same process, so that it starts once."""

_START_SECONDS = 480

current_test = None
"""conftest.py sets it before each test."""


def url_fixture(dialect):
    """The name of the fixture that gives a real server's URL."""
    return "llama_url" if dialect == "llamacpp" else f"{dialect}_url"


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
    with Client("any", base_url=url, cold_start_timeout=_START_SECONDS) as client:
        client.wait_until_ready()
    return url


def require(program):
    """Call before running a program that only scripts/test-servers provides."""
    if current_test is None or not current_test.get_closest_marker("servers"):
        pytest.fail(f"This test runs {program}, so mark it with @pytest.mark.servers.")
    if shutil.which(program) is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{program} is missing. scripts/test-servers installs it: see docs/development.md.")


def _weights_for(program, model=MODEL):
    require(program)
    weights = ROOT / ".cache" / f"{model.partition('/')[2]}-f32.gguf"
    if not weights.exists():
        weights.parent.mkdir(exist_ok=True)
        unfinished = weights.with_suffix(f".{os.getpid()}.part")  # tests may run in several processes
        subprocess.run([sys.executable, ROOT / "scripts" / "make_gguf.py", model, unfinished], check=True)
        unfinished.rename(weights)
    return weights


@contextlib.contextmanager
def _running(command, log, env=None):
    with (
        log.open("ab") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its own group, which holds its children too


def _wait_until_healthy(process, health_url, log):
    """Fail with the log if the server ends or hangs, and fail if it listens anywhere but on loopback."""
    import psutil  # scripts/check-oldest has none

    deadline = time.monotonic() + _START_SECONDS
    while True:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(health_url, timeout=30, verify=False, trust_env=False).is_success:
                break
        if process.poll() is not None or time.monotonic() > deadline:
            ending = log.read_text(errors="replace")[-8000:]
            pytest.fail(f"{process.args[0]} did not start. The end of {log}:\n{ending}", pytrace=False)
        time.sleep(0.5)
    parent = psutil.Process(process.pid)
    for member in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in member.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN:
                    assert ipaddress.ip_address(connection.laddr.ip).is_loopback, connection


@contextlib.contextmanager
def llama_server(log, *options, port=None, model=MODEL):
    """Start llama-server, and give its URL without waiting for it. It is killed at the end."""
    port = port or free_port()
    weights = _weights_for("llama-server", model)
    command = ["llama-server", "-m", weights, "--host", "127.0.0.1", "--port", str(port)]
    with _running([*command, "-c", "4096", "-np", "4", "--threads", "1", *options], log):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def ollama_model(url, name, model, folder):
    """A further model on a running Ollama, for the length of the block."""
    env = {**os.environ, "HOME": str(folder), "OLLAMA_HOST": url}
    (folder / "Modelfile").write_text(f"FROM {_weights_for('ollama', model)}\nPARAMETER num_thread 1\n")
    run = functools.partial(subprocess.run, env=env, check=True, capture_output=True)
    run(["ollama", "create", name, "-f", folder / "Modelfile"])
    try:
        yield name
    finally:
        run(["ollama", "rm", name])  # other tests rely on its having one model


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
    with _running(["ollama", "serve"], folder / "server.log", env) as process:
        url = f"http://{host}"
        _wait_until_healthy(process, f"{url}/api/version", folder / "server.log")
        subprocess.run(
            ["ollama", "create", "smol", "-f", folder / "Modelfile"], env=env, check=True, capture_output=True
        )
        yield url
    shutil.rmtree(folder / "models")


def _python(name):
    python = INSTALLED / name / "bin" / "python"
    # Without its stamp, an installation is unfinished.
    require(python if (INSTALLED / name / "installed").exists() else INSTALLED / name / "installed")
    return python


def _environment():
    env = {**os.environ, "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for ours in ("TRITON_INTERPRET", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH"):
        env.pop(ours, None)
    return env | {"OMP_NUM_THREADS": "1", "PYTHONPYCACHEPREFIX": str(INSTALLED / "pycache")}


@contextlib.contextmanager
def python_server(name, folder, *options):
    """A ready "vllm", "sglang" or "transformers", with a context of 1,024 tokens."""
    _python(name)
    port, log = free_port(), folder / "server.log"
    command = [SCRIPTS / f"start-{name}", INSTALLED, str(port), *options]
    with _running(command, log, _environment()) as process:
        _wait_until_healthy(process, f"http://127.0.0.1:{port}/health", log)
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def shared_server(name, folder, *options):
    """The server at HFCLIENT_TEST_<NAME>_URL, which a developer keeps running, or else a new one."""
    if [mark.args for mark in current_test.iter_markers("xdist_group")] != [(name,)]:
        pytest.fail(
            f"This test would start a second {name}. Use one slow server in a test: take the {name}_url "
            f'fixture as an argument, or have the `servers` mark and a parameter "{name}".'
        )
    if url := os.environ.get(f"HFCLIENT_TEST_{name.upper()}_URL"):
        yield wait_for(url)
        return
    with ollama_server(folder) if name == "ollama" else python_server(name, folder, *options) as url:
        yield url


def run_script(name, script, *arguments, stdin=""):
    """What a Python file prints under the interpreter of "vllm" or "sglang", which has xgrammar too."""
    env = _environment() | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    command = [_python(name), script, *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", env=env)
    assert done.returncode == 0, done.stderr[-8000:]
    return done.stdout
