"""`batch --labels COLUMN`: how often each field of the answers is what a column says it should be."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from hfclient import BatchItem
from hfclient.batch.cells import to_text
from hfclient.batch.template import list_columns, normalize_name
from hfclient.cli.answer_format import AnswerFormat
from hfclient.cli.errors import CommandError
from hfclient.cli.rows.answers import field_of, is_blank, read_answer
from hfclient.cli.rows.columns import get_field
from hfclient.cli.rows.comparison import TwoReadings, is_same
from hfclient.cli.rows.reader import InputRow
from hfclient.cli.rows.requests import Requests
from hfclient.cli.rows.template import PromptTemplate
from hfclient.cli.terminal import note, note_table, pluralize
from hfclient.structured.conversion import check_locale

_Path = tuple[str, ...]


class Accuracy:
    """Counts the wrong values of each field. The fields of a nested object count apart, and a list as one."""

    def __init__(self, column: str, name: str, answer_format: AnswerFormat, locale: str | None) -> None:
        """`name` is that of the input."""
        self._column, self._name, self._format = column, name, answer_format
        self._locale = None if locale is None else check_locale(locale)
        self._wrong: Counter[_Path] = Counter()
        self._labelled: set[_Path] = set()
        self._scored = self._failed = self._blank = self._wholly_right = 0
        self._ambiguous: list[str] = []
        self._only_field = field_of(column, answer_format)
        """The field that the column is named after, as long as no label is a whole answer."""

    def check(self, requests: Requests, template: PromptTemplate, example_inputs: Collection[object]) -> None:
        """Refuse labels that cannot be scored, before anything is sent."""
        if normalize_name(self._column) not in map(normalize_name, requests.columns):
            has = list_columns(requests.columns)
            raise CommandError(f'{self._name} has no column "{self._column}", which --labels names. {has}')
        if template.uses(self._column, requests.columns):
            problem = f'"{self._column}" is part of the prompt, so the model would see the labels'
            raise CommandError(f"{problem}. Take it out of the prompt, or name another column with --labels.")
        count, shown = 0, 0
        options = {option.casefold() for option in self._format.options}
        for row in requests.rows:
            if (label := self._label(row)) is None:
                continue
            count += 1
            if to_text(self._cell(row)).lstrip().startswith("{"):
                self._only_field = None
            if row.messages and isinstance(row.messages, list):
                shown += to_text(row.messages[-1].get("content")) in example_inputs
            if options and to_text(label).strip().casefold() not in options:
                note(f"{self._name}, {row.place}: the label {to_text(label)!r:.50} is no option of --choice.")
                options.clear()  # one note is enough
        if not count:
            raise CommandError(
                f'{self._name}: "{self._column}", which --labels names, is blank in every row.'
            )
        if shown:
            note(
                f"--examples has the answers to {shown:,} of the labelled rows, so accuracy will be too high."
            )

    def record(self, row: InputRow, item: BatchItem[Any], *, failed: bool) -> None:
        if (label := self._label(row)) is None:
            self._blank += 1
            return
        self._scored += 1
        expected = dict(_leaves(label))
        self._labelled.update(expected)
        self._wrong.update(dict.fromkeys(expected, 0))
        if failed or item.result is None or item.result.tool_calls:
            self._failed += 1
            return
        parsed = item.result.message.parsed
        is_text = parsed is None and self._format.schema is None
        answer = item.result.text if is_text else self._format.to_typed(parsed)
        if self._only_field and isinstance(answer, dict):
            answer = {self._only_field: answer.get(self._only_field)}
        found = dict(_leaves(answer))
        wrong = {
            path: int(not self._is_same(expected.get(path), found.get(path), row))
            for path in expected | found
        }
        self._wrong.update(wrong)
        if not any(wrong.values()):
            self._wholly_right += 1

    def report(self) -> None:
        facts = [f'Accuracy against "{self._column}", over {pluralize(self._scored, "row")}']
        if self._failed:
            facts.append(f"{pluralize(self._failed, 'failed row')} counted as wrong")
        if self._blank:
            facts.append(f"{pluralize(self._blank, 'row')} with no label left out")
        note("; ".join(facts) + ":")
        table = []
        for path in self._fields():
            right = self._scored - self._failed - self._wrong[path]
            remark = "" if path in self._labelled else "(null in every label)"
            table.append([".".join(path) or "answer", *self._share(right), remark])
        if len(table) > 1:
            table.append(["all fields", *self._share(self._wholly_right), ""])
        note_table(table)
        if self._ambiguous:
            problem = f"Labels with two readings were counted as wrong ({len(self._ambiguous):,})"
            note(f"{problem}, the first on {self._ambiguous[0]}. Write them as JSON would, or pass --locale.")

    def _fields(self) -> Iterable[_Path]:
        """In the schema's order, with those that were null in every label and answer."""
        names = [self._only_field] if self._only_field else self._format.property_names()
        groups: dict[_Path, list[_Path]] = {(name,): [] for name in names}
        for path in self._wrong:
            groups.setdefault(path[:1], []).append(path)
        return [path for top, paths in groups.items() for path in paths or [top]]

    def _share(self, right: int) -> list[str]:
        return [f"{right / self._scored:6.1%}", f"{right:,} of {self._scored:,}"]

    def _cell(self, row: InputRow) -> Any:
        return get_field(row.fields, self._column, f"{self._name}, {row.place}")

    def _label(self, row: InputRow) -> Any:
        if is_blank(cell := self._cell(row)):
            return None
        label = read_answer(cell, self._column, self._format, f"{self._name}, {row.place}")
        if self._locale and isinstance(label, dict) and isinstance(cell, str) and cell.strip()[0].isdigit():
            return dict.fromkeys(label, cell)  # the locale reads a plain "1.542", and not JSON
        return label

    def _is_same(self, label: Any, value: Any, row: InputRow) -> bool:
        try:
            return is_same(label, value, self._locale)
        except TwoReadings as error:
            self._ambiguous.append(f"{row.place} ({error})")
            return False


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """A null is left out, so that it equals a missing key."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif value is not None:
        yield path, value
