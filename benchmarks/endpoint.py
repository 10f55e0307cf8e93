"""A loopback endpoint that costs its clients nothing to wait for. It runs in a process of its own.

`max_tokens` is the number of chunks, which spell one JSON list. The model "paced" sends one every 0.1 s.
"""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

ENVELOPE = {
    "id": "chatcmpl-1",
    "object": "chat.completion.chunk",
    "created": 1,
    "model": "m",
    "system_fingerprint": "b1",
}


def pieces(count: int) -> list[str]:
    return ["[", *["123, "] * (count - 2), "0]"]


def _framed(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def _event(text: str | None, reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": reason}
    return _framed(f"data: {json.dumps({**ENVELOPE, 'choices': [choice]})}\n\n".encode())


async def _serve(sleep: float, logs: bool) -> None:
    awake_at: float | None = None

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal awake_at
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                headers = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = json.loads(
                    await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
                )
                awake_at = awake_at or time.time() + sleep
                if logs:
                    print(json.dumps([time.time(), body["max_tokens"]]), flush=True)
                if time.time() < awake_at:
                    writer.write(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")
                    continue
                writer.write(
                    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
                    b"Transfer-Encoding: chunked\r\n\r\n"
                )
                texts = pieces(body["max_tokens"])
                events = {text: _event(text) for text in set(texts)}
                if body["model"] == "paced":
                    for text in texts:
                        writer.write(events[text])
                        await asyncio.sleep(0.1)
                else:
                    writer.write(b"".join(events[text] for text in texts))
                writer.write(_event(None, "stop") + _framed(b"data: [DONE]\n\n") + _framed(b""))
                await writer.drain()

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


@contextlib.contextmanager
def running(sleep: float = 0, *, logs: bool = False) -> Iterator[tuple[str, list[tuple[float, int]]]]:
    """Its URL, and a list that under `logs` gets each request's Unix time and `max_tokens`.

    It sleeps from its first request.
    """
    requests: list[tuple[float, int]] = []
    command = [sys.executable, __file__, json.dumps([sleep, logs])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        url = f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        reader = threading.Thread(target=requests.extend, args=(map(json.loads, process.stdout),))
        reader.start()  # a full pipe would stop the endpoint
        try:
            yield url, requests
        finally:
            process.kill()
            reader.join()


if __name__ == "__main__":
    asyncio.run(_serve(*json.loads(sys.argv[1])))
