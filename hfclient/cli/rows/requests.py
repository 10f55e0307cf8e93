"""All the requests of an input, checked before any is sent."""

from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

from hfclient import UsageError
from hfclient.batch.job import RowRequest
from hfclient.cli.errors import CommandError, with_hint
from hfclient.cli.files import Spool
from hfclient.cli.rows.reader import InputRow
from hfclient.cli.terminal import note


class Requests(Collection[RowRequest]):
    """The conversations of a batch. They wait with their rows in a temporary file, to save memory."""

    def __init__(self, rows: Iterable[InputRow], file: IO[bytes], name: str, shared: dict[str, Any]) -> None:
        """`shared` are the settings that the command's flags give."""
        self.rows = Spool[InputRow](file)
        self.columns: dict[str, None] = {}
        self._name, self._shared = name, shared
        self._models: list[str] = []  # the first two
        self._overridden: set[str] = set()
        for row in rows:
            self.rows.append(row)
            self.columns |= dict.fromkeys(row.fields)
            if row.model and row.model not in self._models and len(self._models) < 2:
                self._models.append(row.model)
            if row.messages:
                self._last = row
                if row.settings or isinstance(row.messages, str):
                    self._check_settings(row)

    def choose_model(self, given: str | None) -> str | None:
        """A run has one model: that of `--model`, or else the one that the rows name."""
        named = " and ".join(f"{model!r:.100}" for model in self._models)
        if given is None and len(self._models) > 1:
            hint = "Split the file, or pass --model to send every row to one."
            raise CommandError(f'{self._name} has more than one "model": {named}. {hint}')
        if given is not None and set(self._models) - {given}:
            note(f'{self._name}: --model replaces the rows\' "model", {named}.')
        return given or next(iter(self._models), None)

    def neutral(self, answered: InputRow | None) -> RowRequest:
        """A request without any row's prompt, like a row that was answered, or else the farthest one."""
        row = answered or self._last
        if isinstance(row.messages, str):
            return RowRequest("Hi", row.settings)
        system = [message for message in row.messages[:1] if message["role"] in ("system", "developer")]
        return RowRequest([*system, {"role": "user", "content": "Hi"}], row.settings)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[RowRequest]:
        return (RowRequest(row.messages or [], row.settings) for row in self.rows)

    def __contains__(self, request: object) -> bool:
        return any(request == other for other in self)

    def _check_settings(self, row: InputRow) -> None:
        where = f"{self._name}, {row.place}"
        for name, value in row.settings.items():
            if self._shared.get(name) in (None, value) or name in self._overridden:
                continue
            if name == "response_format":
                raise CommandError(
                    f'{where}: it has its own "response_format". Drop --schema, --regex or --choice.'
                )
            self._overridden.add(name)
            note(f'{where}: a row\'s own "{name}" wins over --{name.replace("_", "-")}.')
        try:
            RowRequest(row.messages, row.settings).arguments(self._shared)
        except UsageError as error:
            if error.code == "invalid_example":  # the caller names the example's row
                raise
            if error.code != "nothing_to_quote":  # that row fails alone
                raise CommandError(f"{where}: {with_hint(error)}") from None
