"""A batch's arguments, checked before anything is read, opened or sent."""

import dataclasses
import numbers
import os
from typing import NamedTuple

from hfclient.backends.base import Runtime
from hfclient.backends.fallback import Route
from hfclient.client.parameters import Arguments, check_call, check_keywords
from hfclient.errors import UsageError
from hfclient.types.request import Params
from hfclient.types.settings import LocalOptions

_REMOTE_CONCURRENCY = 16
_OWN_KEYWORDS = ("response_format", "concurrency", "checkpoint", "progress")


class Target(NamedTuple):
    """What a batch needs of its client."""

    routes: list[Route]
    runtime: Runtime
    model: str | None
    """`None` if it is for the server to say."""
    local: LocalOptions | None


class Job:
    def __init__(
        self,
        target: Target,
        response_format: object,
        params: Params,
        concurrency: object,
        checkpoint: str | os.PathLike[str] | None,
        progress: bool,
    ) -> None:
        self.sample = check_settings(response_format, params)
        self.target = target
        self.response_format = params.get("grammar") if response_format is None else response_format
        # Locally a second batch queues in the engine, so that a place is filled in the step that frees it.
        default = 2 * target.local.max_batch if target.local else _REMOTE_CONCURRENCY
        self.concurrency = default if concurrency is None else check_count("concurrency", concurrency)
        if not isinstance(checkpoint, str | os.PathLike | None) or checkpoint == "":
            raise UsageError(f"checkpoint must be the path of a file, not {checkpoint!r:.100}.")
        self.checkpoint = None if checkpoint is None else os.path.abspath(checkpoint)
        self.progress = progress

    def arguments(self, conversation: object) -> Arguments:
        messages = check_call("chat", conversation, None, {}).request.messages
        return self.sample._replace(request=dataclasses.replace(self.sample.request, messages=messages))


def check_settings(response_format: object, params: Params) -> Arguments:
    """The settings that all rows share, round a conversation that cannot be at fault."""
    check_keywords("batch", params, [*Params.__annotations__, *_OWN_KEYWORDS])
    return check_call("chat", "Hi", response_format, params)


def check_count(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise UsageError(f"{name} must be a whole number, at least 1, not {value!r}.")
    return int(value)
