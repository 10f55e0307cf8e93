"""The options that choose a model and its fallback, and the clients that they make."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

import click

from hfclient import AsyncClient, Client, LocalOptions
from hfclient.cli.errors import hints_for
from hfclient.cli.options import Command, number_option, pop_given
from hfclient.cli.terminal import StatusLine, note
from hfclient.client.environment import read_environment, split_urls
from hfclient.types.settings import DialectName

_Client = TypeVar("_Client", Client, AsyncClient)

_LIMITS = ("cold_start_timeout", "timeout", "deadline", "max_retries")
_RATES = ("requests_per_minute", "tokens_per_minute")


def client_options(function: Command, key_flag: str = "--api-key") -> Command:
    """Adds the options, and passes them on as `settings`, the keyword arguments of a client."""

    @click.option(
        "-m", "--model", metavar="NAME", help="A model id or, with --local, also a folder. Or HFCLIENT_MODEL."
    )
    @click.option(
        "--base-url",
        metavar="URL[,URL]",
        help="The server, or its replicas. Or HFCLIENT_BASE_URL.  [default: the Hugging Face router]",
    )
    @click.option("--endpoint", metavar="NAMESPACE/NAME", help="A dedicated endpoint, by name.")
    @click.option(
        "--resume-paused", is_flag=True, help="Resume that endpoint if it is paused. It costs money."
    )
    @click.option("--local", is_flag=True, help="Run the model in this process. Or HFCLIENT_BACKEND=local.")
    @click.option("--device", metavar="NAME", help="With --local: a torch device, such as cpu or cuda:1.")
    @click.option(
        "--quantize",
        type=click.Choice(["int8"]),
        help="With --local, on the CPU: round the weights to 8 bits. It is faster and smaller, and lossy.",
    )
    @click.option(
        "--dialect",
        type=click.Choice(get_args(DialectName)),
        metavar="NAME",
        help=f"The kind of server: {', '.join(get_args(DialectName))}.  [default: detected]",
    )
    @click.option(
        key_flag,
        "api_key",
        metavar="KEY",
        envvar="HFCLIENT_API_KEY",
        help="The endpoint's key. Other users can see a command line, so prefer HFCLIENT_API_KEY. "
        "Hugging Face hosts get HF_TOKEN or the stored login by default.",
    )
    @number_option("--cold-start-timeout", "SECONDS", "The wait for a model to wake.  [default: 600]")
    @number_option("--timeout", "SECONDS", "The longest time without progress.  [default: 300]")
    @number_option("--deadline", "SECONDS", "The longest time for a whole call, waits included.")
    @number_option("--max-retries", "N", "Tries after the first.  [default: 3]")
    @number_option("--requests-per-minute", "X", "Send no more requests than this.")
    @number_option("--tokens-per-minute", "X", "Use no more tokens than this, in prompts and answers.")
    @click.option("--instrument", is_flag=True, help="Make OpenTelemetry spans and metrics.")
    @functools.wraps(function)
    def wrapper(local: bool, **options: Any) -> Any:
        context = click.get_current_context()
        local_only = pop_given(options, ("device", "quantize"))
        given = pop_given(options, ("model", "base_url", "endpoint", "dialect", "api_key", *_LIMITS, *_RATES))
        given |= {name: True for name in ("resume_paused", "instrument") if options.pop(name)}
        if context.get_parameter_source("api_key") is click.core.ParameterSource.ENVIRONMENT:
            del given["api_key"]  # for read_environment to judge
        if given.get("base_url"):
            given["base_url"] = split_urls(given["base_url"])
        settings = {"model": None} | read_environment(given | {"backend": "local" if local else None})
        local = settings.get("backend") == "local"
        _check_target(settings, local, local_only)
        context.meta["hints"] = hints_for(local, key_flag)
        if local:
            settings["local"] = LocalOptions(**local_only)
        return function(settings=settings, **options)

    return wrapper


def _check_target(settings: dict[str, Any], local: bool, local_only: dict[str, Any]) -> None:
    model = settings["model"]
    names_server = settings.get("base_url") or settings.keys() & {"dialect", "endpoint"}
    if local and (names_server or "://" in (model or "")):
        raise click.UsageError(
            "--local runs the model in this process, so it takes no URL, --endpoint or --dialect."
        )
    if local and not model:
        raise click.UsageError("--local needs --model, with a model id or a folder.")
    for name, value in local_only.items():
        if value and not local:
            raise click.UsageError(f"--{name} has no effect on a server. Add --local, or drop it.")
    if model is None and not settings.keys() & {"base_url", "endpoint"}:
        raise click.UsageError("Name a model with --model, or an endpoint with --base-url or --endpoint.")


def fallback_options(function: Command) -> Command:
    """Adds the options, below `client_options`, and puts the fallback's own arguments in its `settings`."""

    @click.option("--fallback-model", metavar="NAME", help="The model that answers when the first cannot.")
    @click.option("--fallback-base-url", metavar="URL[,URL]", help="Its server.  [default: the router]")
    @click.option("--fallback-local", is_flag=True, help="Run it in this process.")
    @click.option(
        "--fallback-key",
        metavar="KEY",
        envvar="HFCLIENT_FALLBACK_KEY",
        help="Its key. Prefer HFCLIENT_FALLBACK_KEY. It never gets the first model's.",
    )
    @number_option("--fallback-after", "SECONDS", "Let it answer once a cold start has lasted this long.")
    @functools.wraps(function)
    def wrapper(settings: dict[str, Any], **options: Any) -> Any:
        model, url, local, key, after = (
            options.pop(f"fallback_{name}") for name in ("model", "base_url", "local", "key", "after")
        )
        if local and (not model or url is not None or "://" in model):
            raise click.UsageError("--fallback-local needs --fallback-model, and takes no URL.")
        if model is None and url is None:
            if after is not None:
                raise click.UsageError("--fallback-after needs --fallback-model or --fallback-base-url.")
            return function(settings=settings, **options)
        fallback = {name: settings[name] for name in _LIMITS if name in settings} | {"model": model}
        fallback |= {"backend": "local"} if local else {"base_url": url and split_urls(url), "api_key": key}
        return function(settings=settings | {"fallback": fallback, "fallback_after": after}, **options)

    return wrapper


def make_clients(kind: type[_Client], settings: dict[str, Any], **shared: Any) -> list[_Client]:
    """The command's client, and then its fallback if it has one. Each is to be closed."""
    own = {name: value for name, value in settings.items() if name != "fallback"}
    fallbacks: list[Any] = [kind(**settings["fallback"], **shared)] if "fallback" in settings else []
    client = kind(**own, **shared, fallbacks=fallbacks)
    if settings.get("instrument"):
        from opentelemetry import trace

        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            note("hfclient: warning: no SDK collects the spans. Run it under opentelemetry-instrument.")
    return [client, *fallbacks]


@contextlib.contextmanager
def connect(
    settings: dict[str, Any], *, has_progress_bar: bool = False, quiet_period: float = 5.0
) -> Iterator[tuple[Client, StatusLine]]:
    """A client, and the status line that shows its waits."""
    status = StatusLine(has_progress_bar=has_progress_bar or "local" in settings, quiet_period=quiet_period)
    logger, mute = logging.getLogger("hfclient"), logging.NullHandler()
    with contextlib.ExitStack() as stack:
        logger.addHandler(mute)  # otherwise each wait would be logged as well
        stack.callback(logger.removeHandler, mute)
        stack.callback(status.clear)
        client, *_ = map(stack.enter_context, make_clients(Client, settings, on_status=status.on_status))
        yield client, status
