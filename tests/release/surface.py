"""Describe the public surface as plain data: names, signatures, bases, flags and routes."""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
import typing

import click
import httpx
import pydantic

import hfclient
from hfclient.cli import main
from hfclient.testing import FakeEndpoint
from hfclient.types import results, wire
from tests.support.servers import free_port, wait_for

# Not exported, but calls return them.
RETURNED = [results.Meta, results.TextChoice] + [
    value for value in vars(wire).values() if isinstance(value, type) and value.__module__ == wire.__name__
]
PROTOCOLS = re.compile(r"__(a?(iter|next|enter|exit)|bool|getitem|call)__")
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
REQUESTS = [
    ("GET", "/health", None),
    ("HEAD", "/health", None),
    ("GET", "/health/", None),
    ("GET", "/info", None),
    ("GET", "/v1/models", None),
    ("POST", "/v1/models", {}),
    ("GET", "/v1/nowhere", None),
    ("GET", "/nowhere", None),
    ("GET", "/generate", None),
    ("POST", "/v1/chat/completions", CHAT),
    ("POST", "/v1/chat/completions/", CHAT),
    ("POST", "/v1/chat/completions", {**CHAT, "stream": True}),
    ("POST", "/v1/chat/completions", {**CHAT, "max_tokens": 0}),
    ("POST", "/v1/completions", {"model": "m", "prompt": "Hi"}),
    ("POST", "/v1/completions", {"model": "m", "prompt": "Hi", "stream": True}),
    ("POST", "/generate", {"inputs": "Hi", "parameters": {"details": True}}),
    ("POST", "/generate", {}),
    ("POST", "/generate_stream", {"inputs": "Hi"}),
    ("POST", "/", {"inputs": "Hi"}),
    ("POST", "/", {"inputs": "Hi", "stream": True}),
    ("GET", "/v1/models/m", None),
    ("POST", "/v1/responses", {"model": "m", "input": "Hi"}),
    ("POST", "/v1/responses", {"model": "m", "input": "Hi", "stream": True}),
    ("POST", "/v1/messages", {**CHAT, "max_tokens": 50}),
    ("POST", "/v1/messages", {**CHAT, "max_tokens": 50, "stream": True}),
    ("POST", "/v1/embeddings", {"model": "m", "input": ["Hi"]}),
    ("POST", "/v1/rerank", {"model": "m", "query": "Hi", "documents": ["Hello"]}),
]


def names():
    found = {}
    for module in map(importlib.import_module, ["hfclient", "hfclient.testing"]):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = (
                _class(value) if isinstance(value, type) else _function(value)
            )
    return found | {f"{kind.__module__}.{kind.__name__}": _class(kind) for kind in RETURNED}


def commands():
    found = {"hfclient": _flags(main)}
    for name in main.list_commands(click.Context(main)):
        found[name] = _flags(main.get_command(click.Context(main), name))
    return found


def routes():
    """What `hfclient serve`, as a gateway, answers to each of REQUESTS."""
    port = free_port()
    with FakeEndpoint("vllm", model="m") as upstream:
        command = [sys.executable, "-m", "hfclient", "serve", "--base-url", upstream.url, "--port", str(port)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                with httpx.Client(base_url=wait_for(f"http://127.0.0.1:{port}"), timeout=60) as http:
                    return {
                        f"{method} {path} {body}": _response(http.request(method, path, json=body))
                        for method, path, body in REQUESTS
                    }
            finally:
                process.kill()


def _function(function):
    parameters, positional = {}, 0
    for parameter in inspect.signature(function).parameters.values():
        name = parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            name, facts = "**", dict.fromkeys(_unpacked(function, parameter), True)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            name, facts = "*", {}
        elif parameter.default is parameter.empty:
            facts = {"required": True}
        else:
            facts = {"default": repr(parameter.default)}
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts["position"], positional = positional, positional + 1
        parameters[name] = facts
    required = sorted(name for name, facts in parameters.items() if facts.pop("required", False))
    return {"async": inspect.iscoroutinefunction(function), "parameters": parameters, "required": required}


def _unpacked(function, parameter):
    """The keys of a `**keywords: Unpack[...]`."""
    annotation = parameter.annotation
    if isinstance(annotation, str):
        annotation = eval(annotation, function.__globals__)
    if typing.get_origin(annotation) is not typing.Unpack:
        return []
    return typing.get_args(annotation)[0].__annotations__


def _class(kind):
    public = [getattr(hfclient, name) for name in hfclient.__all__]
    bases = [base for base in kind.__mro__[1:] if base in public or base.__module__ == "builtins"]
    facts = {"bases": {base.__name__: True for base in bases}, "members": {}}
    if issubclass(kind, pydantic.BaseModel):
        facts["fields"] = {name: repr(field.default) for name, field in kind.model_fields.items()}
    elif inspect.isfunction(kind.__init__) and not kind.__name__.endswith("Stream"):  # users make no stream
        facts["constructor"] = _function(kind.__init__)
    if dataclasses.is_dataclass(kind):
        facts["fields"] = {field.name: True for field in dataclasses.fields(kind)}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("hfclient"):
            for name, value in vars(base).items():
                if (name[0] != "_" or PROTOCOLS.fullmatch(name)) and not name.startswith("model_"):
                    facts["members"][name] = _function(value) if inspect.isfunction(value) else True
    return facts


def _flags(command):
    found = {}
    for position, parameter in enumerate(one for one in command.params if isinstance(one, click.Argument)):
        found[f"argument {position}"] = {"count": parameter.nargs, "required": parameter.required}
    for option in (one for one in command.params if isinstance(one, click.Option)):
        info = option.to_info_dict()
        facts = {key: info[key] for key in ("is_flag", "multiple", "required", "envvar", "default")}
        facts["choices"] = dict.fromkeys(info["type"].get("choices", ()), True)
        found |= dict.fromkeys(option.opts + option.secondary_opts, facts)
    return found


def _response(response):
    kind = response.headers["content-type"].partition(";")[0]
    facts = {"status": response.status_code, "type": kind, "allow": response.headers.get("allow")}
    if kind == "application/json" and response.content:
        facts["body"] = _keys(response.json())
    return facts


def _keys(value):
    if isinstance(value, list) and value:
        return {"[0]": _keys(value[0])}
    return {key: _keys(item) for key, item in value.items()} if isinstance(value, dict) else True
