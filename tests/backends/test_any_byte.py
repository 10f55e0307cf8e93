"""A good exchange, damaged at any byte, headers included: the call is right, or raises one of our errors."""

import gc
import gzip
import json
import os
import random
import socket
import struct
import threading
import time
from collections import Counter

import anyio
import pytest

from hfclient import HFClientError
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


def serve_once(listener, data, fault, left):
    with listener.accept()[0] as connection, connection.makefile("rb") as request:
        connection.settimeout(10)
        headers = b"".join(iter(request.readline, b"\r\n")).lower()
        request.read(int(headers.split(b"content-length:")[1].split()[0]))
        connection.sendall(data)
        if fault == "reset":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif fault == "stall":
            try:
                connection.recv(1)
            except ConnectionResetError:  # the client left with data unread
                left.set()
                return
        left.set()


def resources(client):
    portal = vars(client).get("portal")
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("hfclient-watchdog")}
    sockets = len(os.listdir("/dev/fd"))
    return sockets, len(threads), len(portal.call(anyio.get_running_tasks)) if portal else 0


@pytest.mark.parametrize("fault", ["cut", "reset", "stall", "corrupt"])
def test_damage_at_any_byte(connect, fault):
    rng, outcomes = random.Random(fault), Counter()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = connect(
            url, dialect="tgi", max_retries=0, wait_for_model=False, timeout=0.15 if fault == "stall" else 10
        )
        gc.collect()
        gc.disable()  # or the collector might close what the client forgot
        try:
            before = resources(client)
            for number in range(30 if fault == "stall" else 400):
                method, data = EXCHANGES[number % len(EXCHANGES)]
                # The end is where a reply can be taken for whole, so it gets more than its share.
                at = (
                    rng.randrange(len(data))
                    if number % 5
                    else len(data) - 1 - rng.randrange(min(40, len(data)))
                )
                damaged = (
                    data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :]
                    if fault == "corrupt"
                    else data[:at]
                )
                left = threading.Event()
                server = threading.Thread(target=serve_once, args=(listener, damaged, fault, left))
                server.start()
                try:
                    result = getattr(client, method)("Hi")
                    text = (result if method == "chat" else result.final()).text
                except HFClientError as error:
                    assert fault == "corrupt" or TEXT.startswith(error.partial_text), (number, at)  # noqa: PT017
                    outcomes["raised"] += 1
                else:
                    assert fault == "corrupt" or text == TEXT, (number, at)
                    outcomes["returned"] += 1
                server.join()
                assert left.is_set(), (number, at)
            give_up = time.monotonic() + 5
            while any(now > then for now, then in zip(resources(client), before, strict=True)):
                assert time.monotonic() < give_up, (resources(client), before)
                time.sleep(0.01)
        finally:
            gc.enable()
    assert outcomes["raised"]
    assert outcomes["returned"]
