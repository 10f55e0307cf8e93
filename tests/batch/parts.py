"""What the tests of batches share."""

import json
import time

from pydantic import BaseModel

from tests.support.fake import document, says

BAD = document({"error": "That row is not acceptable"}, 400)


class Echo(BaseModel):
    said: str


def prompts(count):
    return [f"row {index}" for index in range(count)]


def prompt_of(seen):
    return seen.body["messages"][-1]["content"]


def echo(seen):
    return says(json.dumps({"said": prompt_of(seen)}))


def echo_but(exceptions):
    """`exceptions` maps a prompt to its answer."""
    return lambda seen: exceptions.get(prompt_of(seen)) or echo(seen)


def asked(server):
    """The prompts that have come since the last look, sorted."""
    found = sorted(map(prompt_of, server.posts))
    server.seen.clear()
    return found


def said(items):
    return [json.loads(item.result.text)["said"] if item.result else type(item.error) for item in items]


def run(client, conversations, **keywords):
    return list(client.batch(conversations, **{"progress": False} | keywords))


def until(condition):
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up, "It never happened."
        time.sleep(0.01)
