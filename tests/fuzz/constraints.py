"""Hand a constraint to each grammar engine's writer."""

import contextlib
import json

import llguidance

from hfclient import Unsupported, UsageError
from hfclient.backends.http import servers
from hfclient.backends.http.servers.base import DetectedServer
from hfclient.types.request import Request


def encode_for_servers(constraint=None, **params):
    """Each dialect gives JSON, or one of our errors."""
    request = Request("chat", [{"role": "user", "content": ""}], params=params, constraint=constraint)
    for name in ("vllm", "sglang", "llamacpp", "ollama", "tgi", "openai"):
        with contextlib.suppress(UsageError, Unsupported):
            json.dumps(
                DetectedServer(servers.choose(name, host=""), "").encode(request).body, allow_nan=False
            )


def lark_fault(lark):
    """What llguidance finds wrong with a grammar, other than its cost."""
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(lark)
    is_costly = is_error and any(word in messages[0] for word in ("too big", "too large", "fuel", "nest"))
    return messages[0] if is_error and not is_costly else None
