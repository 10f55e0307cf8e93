"""Answer one row, and tell an error of its own from a fatal one, which every row would meet."""

import dataclasses
from typing import Any, cast

from hfclient import errors
from hfclient.backends.limit import LimitBackend, LimiterSlot
from hfclient.backends.retry import MAX_RETRY_AFTER
from hfclient.client.handle import ClientHandle
from hfclient.client.parameters import Arguments
from hfclient.types.results import ChatCompletion, Status

_FATAL = (errors.AuthError, errors.PaymentRequired, errors.EndpointPaused, errors.NotFound)


async def answer_row(
    handle: ClientHandle, slot: LimiterSlot, arguments: Arguments, sample: Arguments
) -> ChatCompletion[Any] | errors.HFClientError:
    """The answer, or the row's own error. A fatal error is raised. The caller releases `slot`."""

    def observe(status: Status) -> None:
        slot.on_status(status)
        if handle.observer is not None:
            handle.observer(status)

    limited = handle.wrap_attempts(lambda backend: LimitBackend(backend, slot)).replace(observer=observe)
    try:
        result = await limited.call(arguments).final()
    except errors.OutputError as error:
        result = error
    except errors.HFClientError as error:
        if await _is_fatal(error, slot.others_succeeded, limited, sample):
            raise
        return error
    slot.limiter.record_success()
    return cast("ChatCompletion[Any] | errors.OutputError", result)


async def _is_fatal(
    error: errors.HFClientError, others_succeeded: bool, handle: ClientHandle, sample: Arguments
) -> bool:
    if isinstance(error, errors.RateLimited):
        return (error.retry_after or 0) > MAX_RETRY_AFTER
    if isinstance(
        error, errors.ConnectionFailed
    ):  # one row can make a server hang up, but not stop listening
        return error.code != "disconnected" and not others_succeeded
    if isinstance(error, _FATAL) or (isinstance(error, errors.ModelLoading) and not others_succeeded):
        # A filter or a proxy may give these answers to one row's text.
        in_doubt = isinstance(error, errors.ModelLoading | errors.NotFound) or error.status == 403
        return not in_doubt or await _probe(handle.with_settings(wait_for_model=False), sample) is not None
    # An error from this process does not say whether the row or the shared settings caused it.
    is_ours = isinstance(error, errors.UsageError) or (
        handle.info.is_local and isinstance(error, errors.APIError)
    )
    if not is_ours or isinstance(error, errors.ContextOverflow):
        return False
    again = await _probe(handle, sample)
    return again is not None and type(again) is type(error) and again.args == error.args


async def _probe(handle: ClientHandle, sample: Arguments) -> errors.HFClientError | None:
    """The error, if any, of a one-token request that has the batch's settings and no row's text."""
    request = dataclasses.replace(sample.request, params={**sample.request.params, "max_tokens": 1})
    try:
        await handle.call(sample._replace(request=request, validation_retries=0)).final()
    except errors.HFClientError as error:
        return None if isinstance(error, errors.OutputError) else error
    return None
