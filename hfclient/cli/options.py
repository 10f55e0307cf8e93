"""The options that commands share: which model to use, and how to answer."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, get_args

import click

from hfclient import Client, LocalOptions
from hfclient.cli.answer_format import load_format
from hfclient.cli.errors import hints_for
from hfclient.cli.terminal import StatusLine
from hfclient.types.settings import DialectName, check_range

Command = Callable[..., Any]

_LIMITS = ("cold_start_timeout", "timeout", "deadline", "max_retries")
_GENERATION_PARAMS = (
    *("max_tokens", "temperature", "top_p", "repetition_penalty", "seed", "stop"),
    *("on_limit", "locale"),
)

examples_option = click.option(
    "--examples", metavar="FILE", help="Inputs with their answers. The model is shown the nearest five."
)


def number_option(flag: str, metavar: str, help: str) -> Callable[[Command], Command]:
    """An option for the numeric setting with the same name. The metavar `N` means a whole number."""

    def check(context: click.Context, option: click.Parameter, value: float | None) -> Any:
        is_unlimited = metavar == "SECONDS" and value == math.inf
        return value if value is None or is_unlimited else check_range(str(option.name), value, label=flag)

    number = int if metavar == "N" else float
    return click.option(flag, type=number, metavar=metavar, callback=check, help=help)


def client_options(function: Command, key_flag: str = "--api-key") -> Command:
    """Adds the options, and passes them on as `settings`, the keyword arguments of a client."""

    @click.option("-m", "--model", metavar="NAME", help="A model id or, with --local, also a folder.")
    @click.option("--base-url", metavar="URL", help="The endpoint.  [default: the Hugging Face router]")
    @click.option("--local", is_flag=True, help="Run the model in this process.")
    @click.option("--device", metavar="NAME", help="With --local: a torch device, such as cpu or cuda:1.")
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
    @functools.wraps(function)
    def wrapper(model: str | None, local: bool, device: str | None, **options: Any) -> Any:
        settings = _pop_given(options, ("base_url", "dialect", "api_key", *_LIMITS))
        if local and (settings.get("base_url") or "dialect" in settings or "://" in (model or "")):
            raise click.UsageError("--local runs the model in this process, so it takes no URL or --dialect.")
        if local and not model:
            raise click.UsageError("--local needs --model, with a model id or a folder.")
        if device and not local:
            raise click.UsageError("--device has no effect on a server. Add --local, or drop it.")
        if model is None and "base_url" not in settings:
            raise click.UsageError("Name a model with --model, or an endpoint with --base-url.")
        context = click.get_current_context()
        context.meta["hints"] = hints_for(local, key_flag)
        if local:
            settings |= {"backend": "local", "local": LocalOptions(device=device)}
            if context.get_parameter_source("api_key") is click.core.ParameterSource.ENVIRONMENT:
                del settings["api_key"]  # that key is an endpoint's, and must not be sent to the Hub
        return function(settings=settings | {"model": model}, **options)

    return wrapper


def generation_options(function: Command) -> Command:
    """Adds the options, and passes them on as an `answer_format` and the `params` of a call."""

    @click.option(
        "--schema",
        metavar="FILE|MODULE:CLASS",
        help="Answer in JSON that fits this JSON Schema, or this Pydantic model or other type.",
    )
    @click.option("--regex", metavar="PATTERN", help="Answer with text that matches this in full.")
    @click.option(
        "--choice", multiple=True, metavar="TEXT", help="Answer with one of these. Repeat it for each."
    )
    @click.option(
        "--locale", metavar="NAME", help="How quoted dates and numbers are written, as in de or en_US."
    )
    @click.option("--confidence", is_flag=True, help="Report how sure the model was of each value.")
    @number_option("--max-tokens", "N", "The longest answer.")
    @click.option(
        "--on-limit",
        type=click.Choice(["raise", "close"]),
        help="close ends loops, and finishes a valid answer within --max-tokens.  [default: raise]",
    )
    @number_option("--temperature", "X", "0 always takes the likeliest token.")
    @number_option("--top-p", "X", "Sample from this much of the probability.")
    @number_option("--repetition-penalty", "X", "Above 1, discourages repeats.")
    @number_option("--seed", "N", "Makes sampling repeatable.")
    @click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. May be repeated.")
    @functools.wraps(function)
    def wrapper(schema: str | None, regex: str | None, choice: tuple[str, ...], **options: Any) -> Any:
        answer_format = load_format(schema, regex, choice)
        params = _pop_given(options, _GENERATION_PARAMS) | {"response_format": answer_format.response_format}
        if options.pop("confidence"):
            params["confidence"] = True
        if choice and click.get_current_context().command.name != "generate":  # whose prompt is left as it is
            params["show_schema"] = True
        return function(answer_format=answer_format, params=params, **options)

    return wrapper


def _pop_given(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := options.pop(name)) not in (None, ())}


@contextlib.contextmanager
def connect(
    settings: dict[str, Any], *, has_progress_bar: bool = False, quiet_period: float = 5.0
) -> Iterator[tuple[Client, StatusLine]]:
    """A client, and the status line that shows its waits."""
    status = StatusLine(has_progress_bar=has_progress_bar or "local" in settings, quiet_period=quiet_period)
    logger, mute = logging.getLogger("hfclient"), logging.NullHandler()
    logger.addHandler(mute)  # otherwise each wait would be logged as well
    try:
        with Client(**settings, on_status=status.on_status) as client:
            yield client, status
    finally:
        logger.removeHandler(mute)
        status.clear()
