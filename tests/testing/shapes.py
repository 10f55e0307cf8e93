"""Send a raw request, and reduce its answer to keys and types."""

import json

import httpx

# Their values are the protocol, and not what the model happened to say.
WORDS = {"object", "role", "type", "finish_reason", "done", "done_reason", "code", "special"}


def shape(value, key=None):
    """Keys and types. Neighbours in a list that have one shape count once."""
    if key == "timings":
        return type(value).__name__
    if isinstance(value, dict) and key == "top_logprobs":  # its keys are tokens
        return "dict"
    if isinstance(value, dict):
        return {name: shape(item, name) for name, item in value.items()}
    if isinstance(value, list):
        shapes = [shape(item, key) for item in value]
        return [one for at, one in enumerate(shapes) if one not in shapes[max(0, at - 1) : at]]
    return value if key in WORDS or value in (None, "[DONE]") else type(value).__name__


def ask(http, path, body):
    response = http.post(path, json=body)
    kind = response.headers["content-type"].partition(";")[0]
    if kind == "application/json":
        return response.status_code, kind, response.json()
    if kind == "text/plain":
        return response.status_code, kind, response.text
    lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line]
    return response.status_code, kind, [line if line == "[DONE]" else json.loads(line) for line in lines]


def ask_fake(fake, path, body):
    return ask(httpx.Client(base_url="http://fake.invalid", transport=fake.transport), path, body)
