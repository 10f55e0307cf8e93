"""The options that commands share: which model to use, and how to answer."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import click
import pydantic

from hfclient import Choice, Client, Grammar, Guide, LocalOptions, Regex, UsageError
from hfclient.cli.errors import CommandError, format_error, hints_for, with_hint
from hfclient.cli.terminal import StatusLine
from hfclient.cli.text import decode, load_json
from hfclient.structured.formats import resolve_format
from hfclient.structured.schema.traversal import resolve
from hfclient.types.constraints import JsonSchema
from hfclient.types.settings import DialectName, check_range

Command = Callable[..., Any]

_MAX_SCHEMA_SIZE = 16 << 20
_IMPORT_PATH = re.compile(r"(?P<module>.+\.py|\w[\w.]*):(?P<name>\w[\w.]*)")
_LIMITS = ("cold_start_timeout", "timeout", "deadline", "max_retries")
_GENERATION_PARAMS = ("max_tokens", "temperature", "top_p", "repetition_penalty", "seed", "stop")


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
    @number_option("--max-tokens", "N", "The longest answer.")
    @number_option("--temperature", "X", "0 always takes the likeliest token.")
    @number_option("--top-p", "X", "Sample from this much of the probability.")
    @number_option("--repetition-penalty", "X", "Above 1, discourages repeats.")
    @number_option("--seed", "N", "Makes sampling repeatable.")
    @click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. May be repeated.")
    @functools.wraps(function)
    def wrapper(schema: str | None, regex: str | None, **options: Any) -> Any:
        answer_format = _load_format(schema, regex)
        params = _pop_given(options, _GENERATION_PARAMS) | {"response_format": answer_format.response_format}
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


class AnswerFormat:
    """A `response_format`, the file that it came from, and how to write its answers as JSON."""

    def __init__(self, response_format: Any, path: str | None = None) -> None:
        form = resolve_format(response_format)
        self.response_format = response_format
        self.path = path
        self.schema = form.constraint.schema if form and isinstance(form.constraint, JsonSchema) else None
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if isinstance(response_format, pydantic.TypeAdapter):
            self._adapter = response_format
        elif not isinstance(response_format, dict | re.Pattern | Regex | Choice | Grammar | Guide | None):
            self._adapter = pydantic.TypeAdapter(response_format)

    def to_json(self, parsed: Any) -> Any:
        return self._adapter.dump_python(parsed, mode="json", by_alias=True) if self._adapter else parsed

    def property_names(self) -> list[str]:
        """The keys that an answer may have, if it is an object."""
        root = self._adapter.json_schema(mode="serialization") if self._adapter else self.schema
        names: dict[str, None] = {}
        nodes, seen = [root], set()
        for node in nodes:
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                names |= dict.fromkeys(node.get("properties", ()))
                nodes += [part for keyword in ("allOf", "anyOf", "oneOf") for part in node.get(keyword, ())]
                nodes += [resolve(root or {}, node.get("$ref", "")), node.get("then"), node.get("else")]
        return list(names)


def _load_format(schema: str | None, regex: str | None) -> AnswerFormat:
    if schema is not None and regex is not None:
        raise CommandError("An answer has one shape. Pass --schema or --regex, and not both.")
    if schema is None:
        return AnswerFormat(None if regex is None else Regex(regex))
    try:
        if schema.lstrip().startswith("{"):
            return AnswerFormat(load_json(schema, "--schema"))
        if (match := _IMPORT_PATH.fullmatch(schema)) and not os.path.exists(schema):
            return _import_format(match["module"], match["name"])
        return AnswerFormat(_read_schema(schema), schema)
    except UsageError as error:
        raise CommandError(f"--schema {schema[:100]}: {with_hint(error)}") from None


def _read_schema(name: str) -> Any:
    if name.endswith(".py"):
        raise CommandError(f"Name the class too, as in --schema {name}:Person.")
    try:
        with open(name, "rb") as file:
            data = file.read(_MAX_SCHEMA_SIZE + 1)
    except OSError as error:
        hint = "It takes a JSON Schema file, or module:Class."
        raise CommandError(f"--schema {name}: {error.strerror}. {hint}") from None
    if len(data) > _MAX_SCHEMA_SIZE:
        raise CommandError(f"{name} is over {_MAX_SCHEMA_SIZE >> 20} MiB, which is too large for a schema.")
    value = load_json(decode(data, name), name)
    if not isinstance(value, dict):
        raise CommandError(f'{name} is not a JSON Schema, which is an object such as {{"type": "object"}}.')
    return value


def _import_format(module_name: str, name: str) -> AnswerFormat:
    path = Path(module_name) if module_name.endswith(".py") else None
    # The search path that `python FILE` or `python -m` would have.
    sys.path.insert(0, str(path.absolute().parent) if path else os.getcwd())
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is for the answer alone
            if path and (spec := importlib.util.spec_from_file_location("_hfclient_schema", path)):
                assert spec.loader is not None
                module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
            else:
                module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise CommandError(f"--schema: {module_name} cannot be imported. {format_error(error)}") from None
    value: Any = module
    for part in name.split("."):
        value = getattr(value, part, None)
    if value is None:
        raise CommandError(f"--schema: {module_name} has no class {name}.")
    return AnswerFormat(value, getattr(module, "__file__", None))
