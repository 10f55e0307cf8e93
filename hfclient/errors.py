"""Every error that hfclient raises.

HFClientError
├─ UsageError
│  └─ Unsupported
├─ ConnectionFailed
├─ RequestTimeout
├─ APIError
│  ├─ BadRequest ─ ContextOverflow, EndpointFailed
│  ├─ AuthError, PaymentRequired, NotFound, EndpointPaused
│  ├─ RateLimited
│  ├─ ModelLoading ─ ColdStartTimeout
│  └─ ServerError
├─ StreamInterrupted
├─ ProtocolError
└─ OutputError
   ├─ OutputTruncated
   └─ OutputInvalid
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from hfclient.types.results import Result

PARTIAL_TEXT_HINT = "The text so far is in .partial_text."


class HFClientError(Exception):
    """The root of the tree. `str()` says what happened, and ends with the hint."""

    # Defaults stand on the class, so that an error pickled by an earlier release has them too.
    code: str | None = None
    """A stable word for the cause."""
    hint: str | None = None
    """The next step."""
    partial_text: str = ""
    """The text that had arrived, if any."""
    _summary: str | None = None
    _free_retry = False  # set by a wrapper inside the retries, so that this failure spends none of them
    _retry_elsewhere = False  # another replica is healthy, so a retry need not back off
    _is_skip = False  # the backend gave way to a fallback before its own waits and retries were spent

    def __init__(self, *args: object, code: str | None = None, hint: str | None = None) -> None:
        if code is not None:
            self.code = code
        if hint and args:
            self.hint, self._summary = hint, str(args[-1])
            args = (*args[:-1], f"{args[-1]} {hint}")
        super().__init__(*args)


def summary(error: HFClientError) -> str:
    """What happened, without the hint: for the command line and the server, which give their own advice."""
    return error._summary or str(error)


def install_hint(extra: str) -> str:
    """The package is not on PyPI, where its bare name could fetch a stranger's."""
    return f'In your clone of hfclient, run: pip install ".[{extra}]"'


class UsageError(HFClientError):
    """The call was wrong before anything was sent."""

    code = "invalid_argument"
    _example_index: int | None = None  # so that the command line can name the file's row


def example_error(index: int, problem: str, hint: str) -> UsageError:
    error = UsageError(f"examples[{index}] {problem}.", code="invalid_example", hint=hint)
    error._example_index = index
    return error


class Unsupported(UsageError):
    """This backend cannot do what was asked."""

    code = "unsupported"


class ConnectionFailed(HFClientError):
    """The server could not be reached, or hung up before it answered."""

    code = "disconnected"


class RequestTimeout(HFClientError):
    """There was no progress for `timeout` seconds, or the `deadline` passed."""

    code = "timeout"


class APIError(HFClientError):
    """The server said no. `message` is its own text; `str()` adds the status and the next step."""

    _should_retry: bool | None = None  # the server's X-Should-Retry, which overrides its status

    def __init__(
        self,
        text: str,
        *,
        status: int = 0,
        message: str | None = None,
        body: Any = None,
        request_id: str | None = None,
        retry_after: float | None = None,
        code: str | None = None,
        hint: str | None = None,
    ) -> None:
        super().__init__(text, code=code, hint=hint)
        self.status = status
        self.message = str(self) if message is None else message
        self.body = body
        self.request_id = request_id
        self.retry_after = retry_after


def facts_of(error: APIError) -> dict[str, Any]:
    """What the server said, as the keywords of another error about the same reply."""
    return {key: getattr(error, key) for key in ("status", "message", "body", "request_id", "retry_after")}


class BadRequest(APIError):
    """The server refused the request as it was written."""

    code = "bad_request"


class ContextOverflow(BadRequest):
    """The request does not fit the model's context. The counts are `None` where the server gave none."""

    code = "context_overflow"
    prompt_tokens: int | None = None
    context_length: int | None = None


class EndpointFailed(BadRequest):
    """A dedicated endpoint could not start. `message` is its own account of why."""

    code = "endpoint_failed"


class AuthError(APIError):
    """The key is missing, wrong, or lacks a permission."""

    code = "unauthorized"


class PaymentRequired(APIError):
    """The account's credit or quota is spent."""

    code = "payment_required"


class NotFound(APIError):
    """There is no such model or route."""

    code = "not_found"


class EndpointPaused(APIError):
    """The endpoint was paused by its owner; requests do not wake it."""

    code = "endpoint_paused"


class RateLimited(APIError):
    """Too many requests. `retry_after` is the wait that the server asked for, in seconds."""

    code = "rate_limited"


class ModelLoading(APIError):
    """The model is asleep or still loading."""

    code = "model_loading"


class ColdStartTimeout(ModelLoading):
    """The model was still loading after `cold_start_timeout` seconds."""

    code = "cold_start_timeout"


class ServerError(APIError):
    """The server, or the local engine, failed."""

    code = "server_error"


class StreamInterrupted(HFClientError):
    """The answer ended early, or was aborted."""

    code = "interrupted"


class ProtocolError(HFClientError):
    """The reply does not follow the protocol, or is past a size limit."""

    code = "protocol_error"


class OutputError(HFClientError):
    """An answer came, and is not what was asked. `result` holds it."""

    def __init__(self, text: str, result: Result, **advice: str | None) -> None:
        super().__init__(text, **advice)
        self.result = result
        self.partial_text = result.text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.result), self.__dict__


class OutputTruncated(OutputError):
    """A constrained answer ran out of tokens."""

    code = "output_truncated"


class Violation(TypedDict):
    """One way in which an answer breaks its constraint, with the keys that Pydantic uses."""

    loc: tuple[str | int, ...]
    msg: str
    type: str


class OutputInvalid(OutputError):
    """The answer breaks its constraint. `errors` says where and how."""

    code = "output_invalid"
    _choice_index = 0

    def __init__(
        self, text: str, result: Result, errors: Sequence[Violation] = (), **advice: str | None
    ) -> None:
        super().__init__(text, result, **advice)
        self.errors = list(errors)
