"""A good exchange, damaged at any byte, headers included: the call is right, or raises one of our errors."""

import contextlib
import gc
import gzip
import http.client
import json
import os
import random
import socket
import socketserver
import struct
import threading
import time
from collections import Counter

import anyio
import pytest

from hfclient import HFClientError
from hfclient.backends.http.transport import watchdog
from tests.support.fake import DONE, USAGE, chunk, completion, events, native_stream

PIECES = ["Zoë ", "saw 🦜", "\n\n[DONE]", " twice."]
TEXT = "".join(PIECES)
CHAT = b"".join(
    events(chunk(role="assistant"), *map(chunk, PIECES), chunk(reason="stop"), {"usage": USAGE}, DONE).parts
)
BODY = json.dumps(completion(TEXT)).encode()


def response(body, framing, *headers):
    if framing == "chunked":
        parts = [body[at : at + 90] for at in range(0, len(body), 90)]
        body = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])
    how = {
        "chunked": ["Transfer-Encoding: chunked"],
        "length": [f"Content-Length: {len(body)}"],
        "close": [],
    }[framing]
    return "\r\n".join(["HTTP/1.1 200 OK", "Connection: close", *how, *headers, "", ""]).encode() + body


EXCHANGES = [
    ("chat_stream", response(CHAT, "chunked")),
    ("chat_stream", response(CHAT, "close")),
    ("chat_stream", response(gzip.compress(CHAT), "close", "Content-Encoding: gzip")),
    ("text_generation_stream", response(b"".join(native_stream(*PIECES).parts), "close")),
    ("chat", response(BODY, "length")),
    ("chat", response(BODY, "close")),
]


class DamagedReplyHandler(socketserver.StreamRequestHandler):
    """Sends the bytes that the request's `X-Case` names, and then hangs up, resets or stalls."""

    def handle(self):
        with contextlib.suppress(OSError):  # the client may time out, and leave, at any point
            self.rfile.readline()
            headers = http.client.parse_headers(self.rfile)
            if "X-Case" not in headers:
                return
            self.rfile.read(int(headers.get("Content-Length", 0)))
            self.wfile.write(self.server.replies[headers["X-Case"]])
            if self.server.fault == "stall":
                self.connection.recv(1)

    def finish(self):
        super().finish()
        if self.server.fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()  # the server's own close would send a FIN first


@contextlib.contextmanager
def serving(replies, fault):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), DamagedReplyHandler) as server:
        server.replies, server.fault, server.daemon_threads = replies, fault, True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def damage(data, fault, rng, *, near_the_end):
    at = len(data) - 1 - rng.randrange(40) if near_the_end else rng.randrange(len(data))
    return data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :] if fault == "corrupt" else data[:at]


def resources(client):
    portal = vars(client).get("portal")
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("hfclient-watchdog")}
    sockets = len(os.listdir("/dev/fd"))
    return sockets, len(threads), len(portal.call(anyio.get_running_tasks)) if portal else 0


@pytest.mark.all_modes
@pytest.mark.parametrize("fault", ["cut", "reset", "stall", "corrupt"])
def test_damage_at_any_byte(connect, mode, fault, monkeypatch):
    monkeypatch.setattr(watchdog, "IDLE_SECONDS", 0.1)  # the test waits for that thread to end
    monkeypatch.setattr(watchdog, "_CHECK_INTERVAL", 0.1)
    rng, outcomes, replies = random.Random(f"{fault} {mode}"), Counter(), {}
    # The transports differ in how a connection ends, and share the code that reads what came.
    count = 30 if fault == "stall" else 400 if mode == "sync" else 100
    with serving(replies, fault) as url:
        timeout = 0.05 if fault == "stall" else 60
        client = connect(url, dialect="tgi", max_retries=0, wait_for_model=False, timeout=timeout)
        gc.collect()
        gc.disable()  # or the collector might close what the client forgot
        try:
            before = resources(client)
            for number in range(count):
                method, data = EXCHANGES[number % len(EXCHANGES)]
                # The end is where a reply can be taken for whole, so it gets more than its share.
                reply = replies[str(number)] = damage(data, fault, rng, near_the_end=number % 5 == 0)
                try:
                    result = getattr(client.with_options(headers={"X-Case": str(number)}), method)("Hi")
                    text = (result if method == "chat" else result.final()).text
                except HFClientError as error:
                    assert fault == "corrupt" or TEXT.startswith(error.partial_text), reply  # noqa: PT017
                    outcomes["raised"] += 1
                else:
                    assert fault == "corrupt" or text == TEXT, reply
                    outcomes["returned"] += 1
            give_up = time.monotonic() + 60
            while any(now > then for now, then in zip(resources(client), before, strict=True)):
                assert time.monotonic() < give_up, (resources(client), before)
                time.sleep(0.01)
        finally:
            gc.enable()
    assert outcomes["raised"]
    if fault != "stall":  # there, a busy machine may time every call out
        assert outcomes["returned"]
