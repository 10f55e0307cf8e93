"""A batch's settings, checked before anything is read, opened or sent."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, cast

from hfclient.client.defaults import with_defaults
from hfclient.client.handle import ClientHandle
from hfclient.client.keywords import check_keywords
from hfclient.client.messages import list_messages
from hfclient.client.parameters import Arguments, check_call, with_messages
from hfclient.client.prompting import check_examples
from hfclient.errors import UsageError
from hfclient.types.request import BatchParams, Params
from hfclient.types.settings import check_range

_REMOTE_CONCURRENCY = 16


class _Columnar(Protocol):
    """A table that type checkers do not see as iterable, such as a LazyFrame."""

    @property
    def columns(self) -> Any: ...


BatchInput: TypeAlias = Iterable[object] | _Columnar
"""Conversations, a table, or the dicts or values that fill a template."""


@dataclass(frozen=True, slots=True)
class RowRequest:
    """A row whose own settings win over the batch's. The command passes these as conversations."""

    source: str | list[dict[str, Any]]
    """Messages, or a prompt to continue."""
    settings: dict[str, Any]
    """Keywords of a call, as plain JSON."""

    def arguments(self, shared: Mapping[str, Any]) -> Arguments:
        params = {**shared, **self.settings}
        method = "text_generation" if isinstance(self.source, str) else "chat"
        return check_call(method, self.source, params.pop("response_format", None), cast(Params, params))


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
        template: object = None,
        system: object = None,
    ) -> None:
        if handle.settings.defaults:
            response_format, params = with_defaults(handle.settings.defaults, "chat", response_format, params)
        if isinstance(examples := params.get("examples"), Iterator):  # rows with settings read them again
            params = {**params, "examples": check_examples(examples)}
        self.sample = check_shared_settings(response_format, params)
        self._shared = {**params, "response_format": response_format}
        # Logged warnings would break up the progress bar.
        level = logging.INFO if progress else handle.max_log_level
        self.handle = handle.replace(max_log_level=level, is_queued=True)
        self.response_format = params.get("grammar") if response_format is None else response_format
        local = handle.info.local_options
        # Twice the engine's batch, so that a request is waiting whenever a step frees a slot.
        default = 2 * local.max_batch if local else _REMOTE_CONCURRENCY
        self.concurrency = default if concurrency is None else check_range("concurrency", concurrency)
        if not isinstance(checkpoint, str | os.PathLike | None) or checkpoint == "":
            raise UsageError(f"checkpoint must be the path of a file, not {checkpoint!r:.100}.")
        self.checkpoint = None if checkpoint is None else os.path.abspath(checkpoint)
        self.progress = progress
        self.template = template
        self._system = check_system(system)

    def arguments(self, conversation: object) -> Arguments:
        if isinstance(conversation, RowRequest):
            return self._own_arguments(conversation)
        if isinstance(conversation, UsageError):  # a row of which no conversation could be made
            raise conversation
        if isinstance(conversation, Mapping):
            hint = 'For rows of fields, pass template="{NAME}". Put a lone message in a list.'
            raise UsageError("The row is a dict, and not a conversation.", code="invalid_row", hint=hint)
        turns = list_messages(conversation)
        if self._system:
            from hfclient.batch.template import with_system  # here, to keep `import hfclient` quick

            turns = with_system(turns, self._system)
        request = with_messages(self.sample.request, turns)
        arguments = self.sample._replace(request=self.sample.prompting.apply(request))
        if self.checkpoint is None:
            return arguments
        from hfclient.batch.fingerprint import input_digest  # here, to keep `import hfclient` quick

        return arguments._replace(input_digest=input_digest(turns, request))

    def _own_arguments(self, row: RowRequest) -> Arguments:
        from hfclient.batch.fingerprint import digest

        if not (row.settings or isinstance(row.source, str)):
            return self.arguments(row.source)
        key = digest({"source": row.source, "settings": row.settings})
        return row.arguments(self._shared)._replace(input_digest=key)


def check_system(system: object) -> str | None:
    if not isinstance(system, str | None):
        raise UsageError(f"system must be the text of the system message, not {type(system).__name__}.")
    return system


def check_shared_settings(response_format: object, params: Params) -> Arguments:
    """Validate the shared settings once, with a dummy conversation."""
    check_keywords("batch", params, [*BatchParams.__annotations__, "response_format"])
    return check_call("chat", "Hi", response_format, params)
