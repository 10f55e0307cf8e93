"""`batch` over a Ray Dataset. Ray schedules the actors, and reruns the rows of one that dies."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, Unpack, cast

import pydantic_core

from hfclient.batch.job import check_shared_settings, check_system
from hfclient.client.base import get_handle
from hfclient.client.clients import Client
from hfclient.client.defaults import with_defaults
from hfclient.client.prompting import check_examples
from hfclient.errors import HFClientError, Unsupported, UsageError, install_hint
from hfclient.types.request import Messages, Params
from hfclient.types.results import ChatCompletion
from hfclient.types.settings import check_range

# Not Ray's own class, which type checkers would miss wherever the extra is not installed.
_Dataset = TypeVar("_Dataset")


def map_dataset(
    dataset: _Dataset,
    make_client: Callable[[], Client],
    *,
    prompt: str | Callable[[dict[str, Any]], Messages] = "prompt",
    template: str | None = None,
    system: str | None = None,
    response_format: object = None,
    prefix: str = "",
    actors: int = 1,
    concurrency: int | None = None,
    batch_size: int = 512,
    num_gpus: float = 0,
    ray_options: Mapping[str, Any] | None = None,
    **params: Unpack[Params],
) -> _Dataset:
    """Add the columns `text`, `parsed` (as JSON) and `error` to a Ray Dataset, their names after `prefix`.

    Each actor calls `make_client` once. `prompt` is a column's name, or makes a conversation from a row.
    `template` may stand in its place, as in `batch`.
    """
    try:
        import ray.data
    except ImportError:
        raise Unsupported("map_dataset() needs Ray.", hint=install_hint("ray")) from None
    if not isinstance(dataset, ray.data.Dataset):
        raise UsageError(f"map_dataset() takes a ray.data.Dataset, not {type(dataset).__name__}.")
    if not callable(make_client):
        raise UsageError(
            "Each actor needs a client of its own.", hint="Pass a function: lambda: Client(...)."
        )
    if not (isinstance(prompt, str) or callable(prompt)):
        raise UsageError("prompt must be the name of a column, or a function that takes a row.")
    from hfclient.batch.source import check_template  # here, to keep `import hfclient` quick

    if check_template(template).text and prompt != "prompt":
        raise UsageError("prompt and template both say what a row's prompt is.", hint="Pass only one.")
    if taken := {"checkpoint", "progress"} & params.keys():
        raise TypeError(
            f"map_dataset() takes no {min(taken)!r}: Ray recovers rows and shows progress itself."
        )
    if params.get("examples") is not None:  # an iterator could be read only once
        params["examples"] = check_examples(params["examples"])
    check_shared_settings(response_format, params)
    if concurrency is not None:
        check_range("concurrency", concurrency)
    keywords = {**params, "response_format": response_format, "concurrency": concurrency}
    keywords |= {"template": template, "system": check_system(system)}
    mapped = dataset.map_batches(
        Answer,
        fn_constructor_args=(make_client, prompt, prefix, keywords),
        batch_format="pyarrow",
        batch_size=check_range("batch_size", batch_size),
        compute=ray.data.ActorPoolStrategy(size=check_range("actors", actors)),
        **{**({"num_gpus": num_gpus} if num_gpus else {}), **(ray_options or {})},
    )
    return cast(_Dataset, mapped)


@dataclass
class Answer:
    """An actor. Ray shows this name in its progress bars."""

    make_client: Callable[[], Client]
    prompt: str | Callable[[dict[str, Any]], Messages]
    prefix: str
    keywords: dict[str, Any]
    _client: Client | None = None  # made with the first rows, so that a failure is a plain error

    def __call__(self, table: Any) -> Any:
        import pyarrow  # type: ignore[import-untyped]

        if not table.num_rows:
            return table
        names = [self.prefix + name for name in self._columns]
        if taken := [name for name in names if name in table.column_names]:
            raise UsageError(
                f"The dataset already has a column {taken[0]!r}.", hint='Pass prefix="answer_", say.'
            )
        items = self._get_client().batch(self._conversations(table), progress=False, **self.keywords)
        rows = [_cells(item.result or item.error) for item in items]
        for name, column in zip(names, self._columns, strict=True):
            cells = [row.get(column) for row in rows]
            # Typed, or a block in which nothing failed would differ from the others.
            table = table.append_column(name, pyarrow.array(cells, pyarrow.string()))
        return table

    @functools.cached_property
    def _columns(self) -> list[str]:
        """Only an actor knows them, since its client's defaults may ask for evidence or closing."""
        defaults = get_handle(self._get_client()).settings.defaults
        own = ("concurrency", "template", "system")
        params = cast(Params, {key: value for key, value in self.keywords.items() if key not in own})
        response_format = self.keywords.get("response_format")
        request = check_shared_settings(*with_defaults(defaults, "chat", response_format, params)).request
        columns = ["text", "parsed", "error"]
        if request.has_quotes or request.confidence:
            columns.append("evidence")
        if request.closes:
            columns.append("closed")
        return columns

    def _get_client(self) -> Client:
        client = self._client or self.make_client()
        if not isinstance(client, Client):
            raise UsageError(f"make_client must return a Client, not {type(client).__name__}.")
        self._client = client
        return client

    def _conversations(self, table: Any) -> Any:
        prompt = self.prompt
        if self.keywords.get("template") is not None:
            return table
        if not isinstance(prompt, str):
            return [_conversation(prompt, row) for row in table.to_pylist()]
        if prompt not in table.column_names:
            raise UsageError(
                f"The dataset has no column {prompt!r}.", hint=f"Pass prompt= one of {table.column_names}."
            )
        return table.column(prompt)


def _conversation(make: Callable[[dict[str, Any]], Messages], row: dict[str, Any]) -> object:
    try:
        return make(row)
    except Exception as error:
        return UsageError(f"prompt= raised {error!r} for this row.")


def _cells(outcome: ChatCompletion[Any] | HFClientError | None) -> dict[str, str | None]:
    if not isinstance(outcome, ChatCompletion):
        return {"error": f"{type(outcome).__name__}: {outcome}".encode(errors="replace").decode()}
    parsed = outcome.message.parsed
    as_json = None if parsed is None else pydantic_core.to_json(parsed, serialize_unknown=True).decode()
    evidence = json.dumps({pointer: one.to_dict() for pointer, one in outcome.evidence.items()})
    closed = json.dumps(outcome.meta.closed) if outcome.meta.closed else None
    return {"text": outcome.text, "parsed": as_json, "evidence": evidence, "closed": closed}
