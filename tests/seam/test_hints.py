"""`code` and `hint`, and objects that an earlier release pickled without some attribute."""

import ast
import dataclasses
import pickle
import re

import httpx
import pytest

import hfclient as hf
from hfclient import errors
from hfclient.testing import Failure, FakeEndpoint, Reply
from hfclient.types import results
from tests.support.parts import ROOT, Person

SOURCES = [path for folder in ("hfclient", "local_backend") for path in (ROOT / folder).rglob("*.py")]


@pytest.mark.parametrize(
    ("reply", "params", "code", "hint"),
    [
        (Failure(401), {}, "unauthorized", "api_key"),
        (Failure(429, retry_after=2), {}, "rate_limited", "max_retries"),
        (Failure(503, "Loading model"), {}, "cold_start_timeout", "cold_start_timeout"),
        (Failure(500), {"response_format": Person}, "constraint_failed", "simpler"),
        (Reply("Half", finish_reason="abort"), {}, "interrupted", "partial_text"),
        ("No JSON", {"response_format": Person}, "output_invalid", "validation_retries"),
        (Reply(), {"response_format": Person, "max_tokens": 1}, "output_truncated", "max_tokens"),
        (Reply(), {"response_format": hf.Regex("a")}, "unsupported_constraint", "schema"),
    ],
)
def test_an_error_has_a_code_and_ends_with_its_hint(reply, params, code, hint):
    with pytest.raises(hf.HFClientError) as caught:
        FakeEndpoint().script(reply, repeat=True).client("m").chat("Hi", **params)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert error.code == code
        assert hint in error.hint
        assert error.args == (str(error),) == (f"{errors.summary(error)} {error.hint}",)


def test_a_key_behind_json_escapes_is_redacted():
    echo = httpx.Response(400, content=rb'{"error": {"message": "Bad key hf_\u0073ecret_key"}}')
    with pytest.raises(hf.BadRequest) as caught:
        FakeEndpoint().script(echo).client("m", api_key="hf_secret_key").chat("Hi")
    assert caught.value.message == caught.value.body["error"]["message"] == "Bad key ***"
    assert "secret" not in str(caught.value)


def test_an_error_may_have_neither():
    error = hf.HFClientError("Plain.")
    assert (error.code, error.hint, errors.summary(error)) == (None, None, "Plain.")


def test_every_code_is_in_the_manual():
    codes = {
        kind.code for kind in vars(errors).values() if isinstance(kind, type) and getattr(kind, "code", None)
    }
    for path in SOURCES:
        if "server" not in path.parts:  # whose codes are those of its replies
            codes |= set(re.findall(r'\bcode(?:=| = |, hint = )"(\w+)"', path.read_text(encoding="utf-8")))
    assert {"deadline", "tls_failed", "redirect"} <= codes
    assert codes - set(re.findall(r"`(\w+)`", (ROOT / "docs/errors.md").read_text(encoding="utf-8"))) == set()


def test_nothing_rewrites_a_message():
    """An error's `args` are never assigned. A log record's may be."""
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                assert node.attr != "args" or ast.unparse(node.value) == "record", f"{path}:{node.lineno}"


def revive(kind, state):
    value = kind.__new__(kind)
    value.__setstate__(state)
    return value


def test_a_slotted_class_gets_defaults_for_fields_that_its_pickle_lacks():
    assert revive(results.Meta, (None, {"attempts": 2})) == results.Meta(attempts=2)
    assert revive(hf.Token, [5, "a"]) == hf.Token(5, "a")
    slotted = [kind for kind in vars(results).values() if dataclasses.is_dataclass(kind)]
    assert {kind.__setstate__.__module__ for kind in [*slotted, hf.LocalOptions]} == {
        "hfclient.types.results"
    }


def test_a_model_gets_defaults_for_attributes_that_its_pickle_lacks():
    state = FakeEndpoint().client("m").chat("Hi").__getstate__()
    del state["__dict__"]["usage"], state["__pydantic_private__"]["_meta"]
    chat = revive(hf.ChatCompletion, state)
    assert (chat.usage, chat.meta) == (None, results.Meta())
    assert chat.text
