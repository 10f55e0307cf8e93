"""Plain HTTP requests to the server, and the checks that every response must pass."""

import contextlib
import functools
import json
import socket
import time
from typing import Literal

import httpx
import sseclient
from pydantic import BaseModel, ConfigDict

from tests.support.parts import check_published

KEY = "server-key"
TIME_LIMIT = 120  # seconds; only a test that fails waits this long
HI = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": HI},
    COMPLETIONS: {"prompt": "Hi"},
    **{path: {"inputs": "Hi"} for path in ("/generate", "/generate_stream", "/")},
}

MORE_BODIES = {
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI, "max_tokens": 100},
    f"{MESSAGES}/count_tokens": {"messages": HI},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["a", "b"]},
    "/tokenize": {"messages": HI},
}


class Pet(BaseModel):
    """Bounded, so that even random weights finish one."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["cat", "dog"]
    tame: bool


PET = Pet.model_json_schema()


@functools.cache
def http():
    return httpx.Client(headers={"Authorization": f"Bearer {KEY}"}, timeout=TIME_LIMIT)


def post(url, path, headers=None, **fields):
    return http().post(url + path, json=(BODIES | MORE_BODIES)[path] | fields, headers=headers)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def constrained(path, schema):
    """The fields that ask this route for a schema."""
    if path.startswith("/v1"):
        return {"response_format": schema_format(schema)}
    return {"parameters": {"grammar": {"type": "json", "value": schema}}}


def events_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    found = [event.data for event in sseclient.SSEClient(iter([response.content])).events()]
    return [data if data == "[DONE]" else json.loads(data) for data in found]


def chunks_of(response):
    """The chunks of a whole, valid chat stream."""
    *chunks, done = events_of(response)
    assert done == "[DONE]"
    for chunk in chunks:
        check_published(chunk, "CreateChatCompletionStreamResponse")
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1
    return chunks


def text_of(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return "".join(
        choice["text"] if "text" in choice else choice["delta"].get("content", "") for choice in choices
    )


def reasons_of(chunks):
    return [c["finish_reason"] for chunk in chunks for c in chunk.get("choices", ()) if c["finish_reason"]]


def check_tgi(value, schema):
    check_published(value, schema, "tgi-openapi.json")


def message_of(error, path):
    """The text of an error, which must have the route's own shape."""
    if path.startswith(MESSAGES):
        assert (error["type"], error["error"].keys()) == ("error", {"type", "message"})
        return error["error"]["message"]
    if path.startswith(("/v1", "/tokenize")):
        assert error["error"].keys() == {"message", "type", "param", "code"}
        assert isinstance(error["error"]["code"], str)
        return error["error"]["message"]
    assert error.keys() == {"error", "error_type"}
    assert isinstance(error["error"], str)
    return error["error"]


def error_message(response, status):
    """The message of an error response, which must have this status."""
    assert response.status_code == status, response.text
    return message_of(response.json(), response.url.path)


@contextlib.contextmanager
def raw_post(url, path, body, length=None):
    """A connection that has sent this request, and reads only what the test does."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(TIME_LIMIT)
        connection.connect(("127.0.0.1", httpx.URL(url).port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
        yield connection


def wait_until(condition):
    deadline = time.monotonic() + TIME_LIMIT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
