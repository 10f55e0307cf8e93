"""What needs a process of its own: the Hub's address, Ctrl-C and the interpreter's exit."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.support.hub import FakeHub
from tests.support.parts import random_model, save_small, small_tokenizer

HANG = 240
posix = pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")

ASKS = """
import sys, huggingface_hub.constants
from hfclient import Client, HFClientError, LocalOptions
for line in sys.stdin:
    name, _, revision = line.strip().partition("@")
    huggingface_hub.constants.HF_HUB_OFFLINE = revision == "offline"
    options = LocalOptions(revision=revision if revision not in ("", "offline") else None)
    try:
        with Client(name, backend="local", local=options, cold_start_timeout=None) as client:
            print("said", ascii(client.chat("Hi", max_tokens=8).text), flush=True)
    except HFClientError as error:
        print(type(error).__name__, ascii(str(error)), flush=True)
"""

# One program has an engine in each state that exit must handle, since importing torch is most of its time.
# `grind` takes many minutes, nearly all of them inside torch, as a large model's step does on a CPU.
BUSY = """
import contextlib, sys, threading, torch
from hfclient import Client, ModelLoading, Regex
from local_backend.runners.cpu_kernels import CpuKernels
from local_backend.runners.runner import RaggedRunner

folder, ending = sys.argv[1:]
grinding = threading.Semaphore(0)

def grind(*args):
    grinding.release()
    for _ in range(10**6):
        torch.ones(700, 700) @ torch.ones(700, 700)

def begin_loading(name):
    client = Client(name, backend="local", cold_start_timeout=None)
    with contextlib.suppress(ModelLoading):
        client.with_options(wait_for_model=False).chat("Hi")
    return client

def announce():
    for _ in range(2):
        grinding.acquire()
    print("grinding", flush=True)

generating = Client(folder, backend="local", cold_start_timeout=None, timeout=None)
generating.wait_until_ready()
downloading = begin_loading("own/sharded")
sys.stdin.readline()
RaggedRunner.forward, CpuKernels.recall = grind, lambda kernels: None
loading = begin_loading(folder)
threading.Thread(target=announce, daemon=True).start()
if ending == "leave":
    next(stream := generating.chat_stream("Hi", response_format=Regex("aaaa[bc]")))
    sys.stdin.readline()
elif ending == "generating":
    with generating:
        generating.chat("Hi")
else:
    next(stream := generating.chat_stream("Hi", response_format=Regex("aaaa[bc]")))
    with loading:
        loading.chat("Hi")
"""

LOADS = """
import sys
from hfclient import Client
Client(sys.argv[1], backend="local", on_status=lambda status: print(flush=True)).chat("Hi")
"""


@pytest.fixture
def hub(tmp_path):
    random_model().save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    small_tokenizer().save_pretrained(tmp_path / "sharded")
    with FakeHub({"own/small": save_small(tmp_path / "small"), "own/sharded": tmp_path / "sharded"}) as fake:
        yield fake


@pytest.fixture
def python(hub, tmp_path):
    """Starts programs that know only the fake Hub, and have an empty cache."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with contextlib.ExitStack() as stack:

        def start(code, *args):
            # A shell's background jobs inherit an ignored SIGINT.
            code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{code}"
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = subprocess.Popen(
                [sys.executable, "-Xfaulthandler", "-c", code, *args], env=inherited | own, text=True, **pipes
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def assert_ends(process, status):
    try:
        _, said = process.communicate(timeout=HANG)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGABRT)  # for every thread's traceback
        pytest.fail(process.communicate()[1])
    # Python forgets the signal if another thread then runs `exec`, as imports do, and exits with 1.
    forgot = process.returncode == 1 and said.endswith("KeyboardInterrupt\n")
    assert (-signal.SIGINT if forgot else process.returncode) == status, said
    assert "hfclient-engine" not in said
    return said


def test_names_on_the_hub_and_in_the_cache(python, hub):
    process = python(ASKS)

    def ask(name):
        print(name, file=process.stdin, flush=True)
        return process.stdout.readline()

    assert ask("own/nothing").startswith("NotFound 'own/nothing is neither a folder nor a model on the Hub")
    assert ask("own/gated").startswith("AuthError 'own/gated is gated")
    assert "has no revision 'v9'" in ask("own/small@v9")
    assert "HF_HUB_OFFLINE is set" in ask("own/small@offline")
    assert "no folder" in ask("not/a/name")
    answer = ask("own/small")
    assert answer.startswith("said")
    assert ask("own/sharded") == answer

    hub.paths.clear()
    assert ask("own/small@offline") == answer
    assert hub.paths == []
    for hub.status in (503, 403):
        assert ask("own/sharded") == answer
    hub.stalls_at = "/"
    assert ask("own/small") == answer
    assert len(hub.paths) == 3  # one question for each load, and no retries
    hub.server_close()
    assert ask("own/small") == answer
    assert re.match("ConnectionFailed .own/other is not wholly cached.*cannot be reached", ask("own/other"))
    assert_ends(process, 0)


@posix
def test_ctrl_c_while_importing(python, small_folder):
    process = python(LOADS, small_folder)
    process.stdout.readline()
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert_ends(process, -signal.SIGINT)


@pytest.fixture
def busy(python, hub, small_folder):
    """Starts a program with one engine in a stalled download, one in a load and one in a step."""

    def start(ending):
        hub.stalls_at = "/model-00002"
        process = python(BUSY, small_folder, ending)
        assert hub.stalled.wait(HANG)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "grinding\n"
        return process

    return start


@posix
@pytest.mark.parametrize(("waits_for", "presses"), [("generating", 1), ("loading", 3)])
def test_ctrl_c_while_engines_are_busy(busy, waits_for, presses):
    process = busy(waits_for)
    for _ in range(presses):
        process.send_signal(signal.SIGINT)
        time.sleep(0.1)  # so that the signals are not merged
    assert_ends(process, -signal.SIGINT)


def test_a_program_ends_in_mid_stream_while_engines_are_busy(busy):
    assert "Traceback" not in assert_ends(busy("leave"), 0)
