"""A client works in a forked child, and nothing that the child does reaches its parent."""

import asyncio
import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

from hfclient import AsyncClient, Client, UsageError
from hfclient.testing import Failure, FakeEndpoint
from tests.processes.children import HANG, ask, child, close, echo_prompt, in_child, needs_fork
from tests.support.fake import streams
from tests.support.parts import ROOT

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


def ports(fake, prompt):
    return {request.port for request in fake.requests if echo_prompt(request) == prompt}


def refusal(work):
    with pytest.raises(UsageError) as caught:
        work()
    return caught.value.code


class Pause:
    """A script that holds back its answer to "hold" until `go_on` is set."""

    def __init__(self):
        self.reached, self.go_on = threading.Event(), threading.Event()

    def __call__(self, request):
        if echo_prompt(request) == "hold":
            self.reached.set()
            self.go_on.wait(HANG)
        return echo_prompt(request)


@pytest.mark.parametrize("backend", ["asyncio", "trio", None])
def test_each_process_has_connections_of_its_own(echo, backend):
    client = (AsyncClient if backend else Client)("m", base_url=echo.url)

    def descend():
        mine = ask(client, "child", backend)
        return mine, in_child(lambda: ask(client, "grandchild", backend)), ask(client, "child", backend)

    assert ask(client, "parent", backend) == "parent"
    assert in_child(descend) == ("child", "grandchild", "child")
    in_child(lambda: close(client))
    assert ask(client, "parent", backend) == "parent"
    used = [ports(echo, name) for name in ("parent", "child", "grandchild")]
    assert len(set.union(*used)) == sum(map(len, used))
    if backend is None:
        assert list(map(len, used)) == [1, 1, 1]  # and each keeps its own alive
    close(client)


def test_a_fork_that_runs_no_hooks(echo):
    """As uWSGI's, which is made in C."""
    code = """
import ctypes, os, sys, hfclient
client = hfclient.Client("m", base_url=sys.argv[1])
client.chat("parent")
if ctypes.PyDLL(None).fork() == 0:
    client.chat("child")
    client.close()
    os._exit(0)
assert os.wait()[1] == 0
client.chat("parent")
"""
    subprocess.run([sys.executable, "-c", code, echo.url], check=True, timeout=HANG, cwd=ROOT)
    assert len(ports(echo, "parent")) == len(ports(echo, "child") - ports(echo, "parent")) == 1


def test_copies_and_fallbacks_still_share_one_backend(echo):
    with FakeEndpoint() as down, Client("m", base_url=echo.url) as client:
        down.script(Failure(500), repeat=True)
        first = Client("m", base_url=down.url, max_retries=0, fallbacks=[client])
        clients = [client, client.with_options(timeout=50), first]

        def use_and_close():
            answers = [ask(one, "child") for one in clients]
            client.close()
            return answers, [refusal(lambda one=one: ask(one, "closed")) for one in clients]

        assert [ask(one, "parent") for one in clients] == ["parent"] * 3
        assert in_child(use_and_close) == (["child"] * 3, ["client_closed"] * 3)
        assert len(ports(echo, "child") - ports(echo, "parent")) == 1
        assert ask(first, "parent") == "parent"
        first.close()
    assert in_child(lambda: refusal(lambda: ask(clients[1], "closed"))) == "client_closed"


def test_a_fork_during_detection(server):
    reached, go_on = threading.Event(), threading.Event()
    models = server.play("vllm", {}).pages["/v1/models"]

    def slow_the_first_time(request):
        if not reached.is_set():
            reached.set()
            go_on.wait(HANG)
        return models

    server.script(echo_prompt).pages["/v1/models"] = slow_the_first_time
    with Client(base_url=server.url, timeout=None) as client, ThreadPoolExecutor() as threads:
        parent = threads.submit(ask, client, "parent")
        assert reached.wait(HANG)
        try:
            assert in_child(lambda: ask(client, "child")) == "child"
        finally:
            go_on.set()
        assert parent.result() == "parent"


def test_a_fork_while_the_parent_waits_out_a_cold_start(server):
    """The parent was told to stay away for ten minutes, and the child was not."""
    waiting = threading.Event()
    loading = "Model is currently loading"
    server.script(Failure(503, loading, retry_after=500), Failure(503, loading), echo_prompt)
    client = Client("m", base_url=server.url, on_status=lambda status: waiting.set())
    with client, ThreadPoolExecutor() as threads:
        parent = threads.submit(ask, client, "parent")
        assert waiting.wait(HANG)
        try:
            assert in_child(lambda: ask(client, "child")) == "child"
        finally:
            ask(client, "opens the gate")
        assert parent.result() == "parent"


def test_forks_at_random_moments_of_other_threads_calls(echo):
    stop = threading.Event()
    client, async_client = Client("m", base_url=echo.url), AsyncClient("m", base_url=echo.url)
    ways = [
        lambda prompt: ask(client, prompt),
        lambda prompt: "".join(client.with_options(timeout=50).chat_stream(prompt).iter_text()),
        lambda prompt: ask(async_client, prompt),
        lambda prompt: next(client.batch([prompt])).result.text,
    ]

    def keep_calling(way):
        for count in itertools.count():
            assert way(f"parent {count}") == f"parent {count}"
            if stop.wait(0.002):
                return

    def use_and_close(prompt):
        answers = [way(prompt) for way in ways]
        close(client), close(async_client)
        return answers

    with client, ThreadPoolExecutor(len(ways)) as threads:
        parents = [threads.submit(keep_calling, way) for way in ways]
        try:
            for number in range(int(os.environ.get("HFCLIENT_TEST_FORKS", 5))):
                time.sleep(random.uniform(0, 0.01))
                prompt = f"child {number}"
                assert in_child(lambda prompt=prompt: use_and_close(prompt)) == [prompt] * len(ways)
        finally:
            stop.set()
        for parent in parents:
            parent.result()


FIRST_CALL = """
import os, signal, sys, threading, hfclient

class SlowImport:
    def find_spec(self, name, path, target):
        if name == "jsonschema.validators":
            sys.meta_path.remove(self)
            sys.setprofile(self.pause)

    def pause(self, frame, event, argument):
        if frame.f_globals["__name__"] == "jsonschema.validators":
            sys.setprofile(None)
            importing.set()
            forking.wait()

def ask(number):
    return client.chat(str(number), response_format={"type": "integer"}).parsed

importing, forking = threading.Event(), threading.Event()
sys.meta_path.insert(0, SlowImport())
os.register_at_fork(before=forking.set)
client = hfclient.Client("m", base_url=sys.argv[1])
threading.Thread(target=ask, args=[1]).start()
importing.wait()
if os.fork() == 0:
    signal.alarm(int(sys.argv[2]))
    sys.exit(ask(2) != 2)
assert os.wait()[1] == 0
"""


def test_a_fork_while_a_first_call_is_importing(echo):
    subprocess.run([sys.executable, "-c", FIRST_CALL, echo.url, str(HANG)], check=True, cwd=ROOT)


class TestAnOpenStream:
    @pytest.fixture
    def gate(self, server):
        """The server sends the rest of its stream only once this is set."""

        class Parts(list):
            def __iter__(self):
                for number, part in enumerate(super().__iter__()):
                    assert number != 1 or gate.wait(HANG)
                    yield part

        gate, answer = threading.Event(), streams("one ", "two ", "three")
        answer.parts = Parts(answer.parts)
        server.script(answer)
        yield gate
        gate.set()

    @pytest.mark.parametrize("act", ["read", "close", "drop"])
    def test_sync(self, server, gate, act):
        with Client("m", base_url=server.url, resume=True) as client:
            held = [client.chat_stream("Hi")]
            next(held[0])

            def work():
                code = refusal(held[0].final) if act == "read" else None
                if act == "close":
                    held[0].close(), client.close()
                held.clear()
                return code

            with child(work) as finish:
                if act == "read":
                    gate.set()  # so that there are bytes to steal
                assert finish() == ("forked" if act == "read" else None)
            gate.set()
            assert held[0].final().text == "one two three"
            assert len(server.posts) == 1

    @pytest.mark.parametrize("backend", ["asyncio", "trio"])
    def test_async(self, server, gate, backend):
        async def main():
            async with AsyncClient("m", base_url=server.url) as client, client.chat_stream("Hi") as stream:

                def work():
                    code = refusal(lambda: anyio.run(stream.final, backend=backend))
                    anyio.run(client.aclose, backend=backend)
                    return code

                # From a thread, because trio cannot start in a child that was forked inside its loop.
                assert await anyio.to_thread.run_sync(in_child, work) == "forked"
                gate.set()
                return (await stream.final()).text

        assert anyio.run(main, backend=backend) == "one two three"

    def test_a_child_that_exits_through_the_interpreter(self, server, gate):
        code = """
import os, sys, hfclient
with hfclient.Client("m", base_url=sys.argv[1]) as client, client.chat_stream("Hi") as stream:
    if os.fork() == 0:
        sys.exit()
    print(os.wait()[1], flush=True)
    print(stream.final().text)
"""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([sys.executable, "-c", code, server.url], cwd=ROOT, **pipes) as process:
            assert process.stdout.readline() == "0\n"
            gate.set()
            assert process.stdout.read() == "one two three\n"


@pytest.mark.parametrize("is_own", [True, False])
def test_a_child_does_not_keep_its_parents_connection_open(is_own):
    """Or the server would go on generating for a parent that was killed."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = Client("m", base_url=url, max_retries=0, http_client=None if is_own else httpx.Client())
        threads.submit(client.chat, "Hi")
        with listener.accept()[0] as connection:
            assert connection.recv(1)
            peer = connection.getpeername()
            try:
                assert peer in local_addresses()
                assert peer not in in_child(local_addresses)
            finally:
                connection.shutdown(socket.SHUT_RDWR)


def local_addresses():
    found = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as one,
        ):
            found.append(one.getsockname())
    return found


def test_an_open_batch(echo, tmp_path):
    pause, path = Pause(), tmp_path / "checkpoint"
    echo.script(pause, repeat=True)
    with Client("m", base_url=echo.url) as client:
        held = [client.batch(["a", "hold", "b"], checkpoint=path, concurrency=1)]
        unstarted = client.batch(["c"], progress=False)
        assert next(held[0]).result.text == "a"
        assert pause.reached.wait(HANG)
        before = path.read_bytes()

        def work():
            code = refusal(lambda: next(held[0]))
            held.clear()
            return code, [item.result.text for item in unstarted]

        try:
            assert in_child(work) == ("forked", ["c"])
            assert path.read_bytes() == before
            assert refusal(lambda: next(client.batch(["a"], checkpoint=path))) == "checkpoint_in_use"
        finally:
            pause.go_on.set()
        assert [item.result.text for item in held[0]] == ["hold", "b"]


def test_a_child_does_not_keep_the_checkpoint_of_a_parent_that_was_killed(echo, tmp_path):
    path = tmp_path / "checkpoint"
    stay, leave = os.pipe()

    def die_and_leave_a_child():
        os.close(leave)
        batch = client.batch(["a", "b"], checkpoint=path, progress=False)
        next(batch)
        started, has_started = os.pipe()
        if os.fork() == 0:
            os.write(has_started, b".")
            os.read(stay, 1)
        else:
            os.read(started, 1)
        os._exit(0)

    with Client("m", base_url=echo.url) as client, open(stay), open(leave, "w"):
        if (pid := os.fork()) == 0:
            try:
                die_and_leave_a_child()
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        assert next(client.batch(["a", "b"], checkpoint=path, progress=False)).resumed


def test_a_fork_inside_a_running_event_loop(echo):
    async def main():
        async with AsyncClient("m", base_url=echo.url) as client:
            await client.chat("parent")
            assert in_child(lambda: asyncio.run(client.chat("child")).text) == "child"
            assert (await client.chat("parent")).text == "parent"

    asyncio.run(main())
    assert len(ports(echo, "parent")) == 1


def test_the_parents_event_loop_is_refused(echo):
    client = AsyncClient("m", base_url=echo.url)
    with asyncio.Runner() as runner:
        runner.run(client.chat("parent"))
        assert in_child(lambda: refusal(lambda: runner.run(client.chat("child")))) == "forked"
        assert runner.run(client.chat("parent")).text == "parent"
        runner.run(client.aclose())


class Wrapping(httpx.BaseTransport):
    def __init__(self):
        self.inner = httpx.HTTPTransport()

    def handle_request(self, request):
        return self.inner.handle_request(request)

    def close(self):
        self.inner.close()


class Hiding(httpx.BaseTransport):
    def __init__(self):
        inner = httpx.HTTPTransport()
        self.handle_request, self.close = inner.handle_request, inner.close


class TestTheUsersHttpClient:
    @pytest.mark.parametrize("used_by", ["us", "the user"])
    @pytest.mark.parametrize("kind", ["plain", "wrapped", "mounted", "proxied"])
    def test_gets_new_connections_and_keeps_its_settings(self, echo, kind, used_by):
        options = {
            "plain": {},
            "wrapped": {"transport": Wrapping()},
            "mounted": {"mounts": {"http://": httpx.HTTPTransport()}},
            "proxied": {"proxy": echo.url},
        }[kind]
        with httpx.Client(headers={"x-mine": "1"}, **options) as http:
            client = Client("m", base_url=echo.url, http_client=http)

            def use():
                if used_by == "us":
                    return client.chat("parent")
                body = {"model": "m", "messages": [{"role": "user", "content": "parent"}]}
                return http.post(f"{echo.url}/v1/chat/completions", json=body)

            use()
            assert in_child(lambda: (ask(client, "child"), http.close())[0]) == "child"
            use()
        assert len(ports(echo, "parent")) == len(ports(echo, "child") - ports(echo, "parent")) == 1
        assert all(request.headers["x-mine"] == "1" for request in echo.requests)

    def test_async(self, echo):
        async def main():
            async with httpx.AsyncClient() as http:
                client = AsyncClient("m", base_url=echo.url, http_client=http)

                async def work():
                    answer = await client.chat("child")
                    await http.aclose()
                    return answer.text

                await client.chat("parent")
                assert in_child(lambda: asyncio.run(work())) == "child"
                await client.chat("parent")

        asyncio.run(main())
        assert len(ports(echo, "parent")) == len(ports(echo, "child") - ports(echo, "parent")) == 1

    def test_an_unknown_transport_is_refused_once_the_parent_has_used_it(self, echo):
        with httpx.Client(transport=Hiding()) as http:
            client = Client("m", base_url=echo.url, http_client=http)
            assert in_child(lambda: ask(client, "child")) == "child"
            assert ask(client, "parent") == "parent"
            with pytest.raises(UsageError, match="Hiding.*after the fork"):
                in_child(lambda: ask(client, "child"))


class TestAFakeEndpoint:
    def test_a_child_cannot_close_its_parents_port(self, echo):
        with echo.client(base_url=echo.url) as client:
            ask(client, "parent")
            assert in_child(lambda: (ask(client, "child"), echo.close())[0]) == "child"
            assert ask(client, "parent") == "parent"
        assert len(ports(echo, "parent")) == 1

    def test_a_child_does_not_keep_the_port_open(self, echo):
        address = ("127.0.0.1", httpx.URL(echo.url).port)
        assert address in local_addresses()
        assert address not in in_child(local_addresses)

    def test_in_process_the_childs_waits_take_no_time(self, echo):
        pause = Pause()
        client = echo.script(pause, repeat=True).client()
        with ThreadPoolExecutor() as threads:
            parent = threads.submit(ask, client, "hold")
            assert pause.reached.wait(HANG)
            try:
                assert in_child(lambda: echo.cold_start(300) and ask(client, "child")) == "child"
            finally:
                pause.go_on.set()
            assert parent.result() == "hold"


GARBAGE_DURING_THE_WAIT = """
import gc, threading, time
from hfclient import forks

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        if not stop.is_set():
            Garbage()
            time.sleep(0.0001)  # which lets the other thread return from its frames

def descend(depth):
    if depth:
        descend(depth - 1)
    else:
        time.sleep(0.0001)

def work():
    while not stop.is_set():
        descend(400), descend(0)

stop = threading.Event()
threading.Thread(target=work).start()
gc.freeze()  # so that full collections are quick
gc.set_threshold(20, 1, 1)
Garbage()
for _ in range(300):
    forks._before_fork()
stop.set()
print(gc.isenabled())
"""


def test_a_collection_cannot_crash_the_look_at_other_threads():
    done = subprocess.run(
        [sys.executable, "-c", GARBAGE_DURING_THE_WAIT], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
