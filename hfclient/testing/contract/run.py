"""`run_contract`."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, overload

from hfclient import errors
from hfclient.backends.runtimes import run_sync
from hfclient.client.async_client import AsyncClient
from hfclient.client.base import BaseClient, get_handle
from hfclient.client.sync_client import Client
from hfclient.testing.contract import enforcement, settings, shapes
from hfclient.testing.contract.outcomes import Failed, NotSupported
from hfclient.testing.contract.probe import Probe
from hfclient.testing.contract.report import CheckResult, ContractReport, Outcome
from hfclient.types.results import ServerInfo

Check = Callable[[Probe], Awaitable[str]]

_IN_ORDER: list[Check] = [
    *(shapes.reply_shape, shapes.chunk_shape, shapes.finish_reasons, shapes.usage, shapes.errors),
    *(settings.token_limit, settings.stop_strings, settings.seeds),
    *(enforcement.schema, enforcement.regex, enforcement.tools, enforcement.concurrency),
    *(settings.text_generation, enforcement.text_schema),
]
CHECKS = {check.__name__: check for check in _IN_ORDER}
MAX_TOKENS = 64

# With these the endpoint has at least answered, and the checks can say what is wrong with it.
_JUDGEABLE = (errors.BadRequest, errors.ServerError, errors.ProtocolError, errors.StreamInterrupted)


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
        raise errors.UsageError(
            f"run_contract takes a Client or an AsyncClient, not {type(client).__name__}."
        )
    if type(max_tokens) is not int or max_tokens < 16:
        raise errors.UsageError(f"max_tokens must be a whole number, at least 16, not {max_tokens!r}.")
    wanted, unwanted = _names(only) or CHECKS, _names(skip)
    names = [name for name in CHECKS if name in wanted and name not in unwanted]
    if not names:
        raise errors.UsageError("That leaves no check to run. Skip fewer.")
    running = _run(client, names, max_tokens)
    return run_sync(running) if isinstance(client, Client) else running


def _names(given: Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in names if name not in CHECKS]:
        raise errors.UsageError(f"There is no check {unknown[0]!r}. The checks are: {', '.join(CHECKS)}.")
    return names


async def _run(client: BaseClient, names: list[str], max_tokens: int) -> ContractReport:
    probe = Probe(client, max_tokens)
    info = await _meet(client, probe)
    checks = tuple([await _result(name, probe) for name in names])
    answers = [seen for seen in probe.sightings if seen.result is not None or seen.choices]
    return ContractReport(
        endpoint=get_handle(client).info.name,
        dialect=info.dialect if info else None,
        model=info.model if info else None,
        version=info.version if info else None,
        checks=checks,
        requests=len(probe.sightings),
        prompt_tokens=sum(seen.count("prompt_tokens") or 0 for seen in answers),
        completion_tokens=sum(seen.count("completion_tokens") or 0 for seen in answers),
        uncounted=sum(not seen.count("prompt_tokens") for seen in answers),
    )


async def _meet(client: BaseClient, probe: Probe) -> ServerInfo | None:
    # A call first, because it gives up on a mistyped port in seconds, where a wait would take it for cold.
    first = await probe.call("chat", "Hi", {"max_tokens": 1}, patient=True)
    if first.error is not None and not isinstance(first.error, _JUDGEABLE):
        raise first.error
    try:
        return await get_handle(client).with_settings(wait_for_model=True).ready()
    except _JUDGEABLE:
        return None


async def _result(name: str, probe: Probe) -> CheckResult:
    status: Outcome
    try:
        status, evidence = "passed", await CHECKS[name](probe)
    except Failed as failure:
        status, evidence = "failed", str(failure)
    except NotSupported as lack:
        status, evidence = "unsupported", str(lack)
    return CheckResult(name, status, probe.redact(evidence))
