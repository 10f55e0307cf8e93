"""`run_contract`: choose the checks, run them in order, and total their cost."""

import contextlib
from collections.abc import Coroutine, Iterable
from typing import Any, overload

from hfclient.backends.runtimes import run_sync
from hfclient.client.base import BaseClient, get_handle
from hfclient.client.clients import AsyncClient, Client
from hfclient.client.handle import ClientHandle
from hfclient.errors import BadRequest, ProtocolError, ServerError, StreamInterrupted, UsageError
from hfclient.testing.contract.checks import CHECKS as CHECKS
from hfclient.testing.contract.client import ContractClient
from hfclient.testing.contract.observation import CheckFailed, CheckUnsupported
from hfclient.testing.contract.report import CheckResult, ContractReport

MAX_TOKENS = 64

# With these the endpoint has at least answered, and the checks can say what is wrong with it.
_CHECKABLE_ERRORS = (BadRequest, ServerError, ProtocolError, StreamInterrupted)


@overload
def run_contract(
    client: Client, *, only: Iterable[str] = (), skip: Iterable[str] = (), max_tokens: int = MAX_TOKENS
) -> ContractReport: ...
@overload
def run_contract(
    client: AsyncClient, *, only: Iterable[str] = (), skip: Iterable[str] = (), max_tokens: int = MAX_TOKENS
) -> Coroutine[Any, Any, ContractReport]: ...
def run_contract(
    client: BaseClient, *, only: Iterable[str] = (), skip: Iterable[str] = (), max_tokens: int = MAX_TOKENS
) -> ContractReport | Coroutine[Any, Any, ContractReport]:
    """Report what the client's endpoint really does, before any repair. Await it for an `AsyncClient`.

    `only` and `skip` take names of checks. `max_tokens` bounds each answer; a reasoning model needs more.
    An endpoint that cannot be used at all raises, as a call would.
    """
    if not isinstance(client, BaseClient):
        raise UsageError(f"run_contract takes a Client or an AsyncClient, not {type(client).__name__}.")
    if type(max_tokens) is not int or max_tokens < 16:
        raise UsageError(f"max_tokens must be a whole number, at least 16, not {max_tokens!r}.")
    wanted, unwanted = _check_names(only) or CHECKS, _check_names(skip)
    names = [name for name in CHECKS if name in wanted and name not in unwanted]
    if not names:
        raise UsageError("That leaves no check to run.", hint="Skip fewer.")
    handle, is_async = get_handle(client), not isinstance(client, Client)
    running = _run(handle, ContractClient(handle, max_tokens, is_async=is_async), names)
    return running if is_async else run_sync(running)


def _check_names(given: Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in names if name not in CHECKS]:
        raise UsageError(f"There is no check {unknown[0]!r}. The checks are: {', '.join(CHECKS)}.")
    return names


async def _run(handle: ClientHandle, client: ContractClient, names: list[str]) -> ContractReport:
    # A call comes first: it gives up on a mistyped port in seconds, which `ready` takes for a cold start.
    first = await client.call("chat", "Hi", {"max_tokens": 1}, retry=True)
    if first.error is not None and not isinstance(first.error, _CHECKABLE_ERRORS):
        raise first.error
    info = None
    with contextlib.suppress(*_CHECKABLE_ERRORS):
        info = await handle.with_settings(wait_for_model=True).ready()
    checks = tuple([await _run_check(name, client) for name in names])
    answers = [one for one in client.observations if one.result is not None or one.choices]
    return ContractReport(
        endpoint=handle.info.name,
        dialect=info.dialect if info else None,
        model=info.model if info else None,
        version=info.version if info else None,
        checks=checks,
        requests=len(client.observations),
        prompt_tokens=sum(answer.count("prompt_tokens") or 0 for answer in answers),
        completion_tokens=sum(answer.count("completion_tokens") or 0 for answer in answers),
        uncounted=sum(not answer.count("prompt_tokens") for answer in answers),
    )


async def _run_check(name: str, client: ContractClient) -> CheckResult:
    client.skipped_a_stream = False
    try:
        evidence = await CHECKS[name](client)
        if client.skipped_a_stream:
            evidence += " (only unstreamed, since no stream works)"
        return CheckResult(name, "passed", client.redact(evidence))
    except CheckFailed as reason:
        return CheckResult(name, "failed", client.redact(str(reason)))
    except CheckUnsupported as reason:
        return CheckResult(name, "unsupported", client.redact(str(reason)))
