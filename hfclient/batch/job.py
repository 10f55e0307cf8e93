"""A batch's arguments, checked before anything is read, opened or sent."""

import dataclasses
import logging
import os

from hfclient.client.handle import ClientHandle
from hfclient.client.parameters import Arguments, check_call, check_keywords, check_messages
from hfclient.errors import UsageError
from hfclient.types.ranges import check_range
from hfclient.types.request import Params

_REMOTE_CONCURRENCY = 16
_OWN_KEYWORDS = ("response_format", "concurrency", "checkpoint", "progress")


class BatchJob:
    """What all of a batch's rows share."""

    def __init__(
        self,
        handle: ClientHandle,
        response_format: object,
        params: Params,
        concurrency: object,
        checkpoint: str | os.PathLike[str] | None,
        progress: bool,
    ) -> None:
        self.sample = check_shared_settings(response_format, params)
        self.handle = (
            handle.replace(max_log_level=logging.INFO) if progress else handle
        )  # warnings tear the bar
        self.response_format = params.get("grammar") if response_format is None else response_format
        local = handle.info.local_options
        # Twice the engine's batch, so that a request is waiting whenever a step frees a slot.
        default = 2 * local.max_batch if local else _REMOTE_CONCURRENCY
        self.concurrency = default if concurrency is None else check_range("concurrency", concurrency)
        if not isinstance(checkpoint, str | os.PathLike | None) or checkpoint == "":
            raise UsageError(f"checkpoint must be the path of a file, not {checkpoint!r:.100}.")
        self.checkpoint = None if checkpoint is None else os.path.abspath(checkpoint)
        self.progress = progress

    def arguments(self, conversation: object) -> Arguments:
        messages = check_messages(conversation)
        return self.sample._replace(request=dataclasses.replace(self.sample.request, messages=messages))


def check_shared_settings(response_format: object, params: Params) -> Arguments:
    """Validate the shared settings once, with a dummy conversation."""
    check_keywords("batch", params, [*Params.__annotations__, *_OWN_KEYWORDS])
    return check_call("chat", "Hi", response_format, params)
