"""Pools of workers, as users run them: every call gets its own answer."""

import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hfclient import Client
from tests.processes.children import HANG, needs_fork
from tests.support.parts import ROOT

APP = """
import os, hfclient

client = hfclient.Client(base_url=os.environ["UPSTREAM"], max_retries=0, deadline=60)
client.chat("before the fork")

def app(environ, start_response):
    answers = [client.chat(prompt).text for prompt in environ["QUERY_STRING"].split(",")]
    start_response("200 OK", [("x-pid", str(os.getpid()))])
    return [",".join(answers).encode()]
"""

inherited = None


def ask_the_inherited_client(prompt):
    return inherited.chat(prompt)


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_multiprocessing_pool(echo, monkeypatch, method):
    prompts = [f"prompt {number}" for number in range(80)]
    with Client(base_url=echo.url, max_retries=0) as client:
        client.chat("before")
        monkeypatch.setitem(globals(), "inherited", client)
        ask, workers = (ask_the_inherited_client, 4) if method == "fork" else (client.chat, 2)
        with multiprocessing.get_context(method).Pool(workers) as pool:
            answers = pool.map_async(ask, prompts).get(HANG)
        assert [answer.text for answer in answers] == prompts
        assert client.chat("after").text == "after"


@needs_fork
def test_gunicorn_with_preload(echo, tmp_path):
    (tmp_path / "application.py").write_text(APP, encoding="utf-8")
    groups = [",".join(f"p{group}-{number}" for number in range(20)) for group in range(50)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = f"-m gunicorn --preload --workers 4 --timeout 0 --bind fd://{descriptor} application:app"
        own = {"UPSTREAM": echo.url, "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        process = subprocess.Popen(
            [sys.executable, *command.split(), "--pythonpath", tmp_path],
            env=os.environ | own,
            cwd=ROOT,
            pass_fds=[descriptor],
        )
    with process, httpx.Client(timeout=HANG) as http, ThreadPoolExecutor(8) as threads:
        try:
            responses = list(threads.map(http.get, [f"{url}/?{group}" for group in groups]))
        finally:
            process.terminate()
    assert [response.text for response in responses] == groups
    assert len({response.headers["x-pid"] for response in responses}) > 1
    assert len(echo.requests) == 1 + 1000
