"""The options that shape an answer, and what all options are made with."""

import functools
import math
from collections.abc import Callable
from typing import Any

import click

from hfclient.cli.answer_format import load_format
from hfclient.structured.effort import LEVELS
from hfclient.types.settings import check_range

Command = Callable[..., Any]

_GENERATION_PARAMS = (
    *("max_tokens", "temperature", "top_p", "repetition_penalty", "seed", "stop"),
    *("on_limit", "locale", "reasoning_effort"),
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
    @click.option(
        "--reasoning-effort", type=click.Choice(LEVELS), help="How much a chat's model reasons first."
    )
    @click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. May be repeated.")
    @functools.wraps(function)
    def wrapper(schema: str | None, regex: str | None, choice: tuple[str, ...], **options: Any) -> Any:
        answer_format = load_format(schema, regex, choice)
        params = pop_given(options, _GENERATION_PARAMS) | {"response_format": answer_format.response_format}
        if options.pop("confidence"):
            params["confidence"] = True
        if choice and click.get_current_context().command.name != "generate":  # whose prompt is left as it is
            params["show_schema"] = True
        return function(answer_format=answer_format, params=params, **options)

    return wrapper


def pop_given(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := options.pop(name)) not in (None, ())}
