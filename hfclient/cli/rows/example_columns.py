"""Which columns hold an example's input and its answer. Where two could, the file is refused."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from hfclient.batch.template import list_columns, normalize_name
from hfclient.cli.answer_format import AnswerFormat
from hfclient.cli.errors import CommandError
from hfclient.cli.rows.answers import field_of
from hfclient.cli.rows.template import PromptTemplate

_INPUTS = {
    *("input", "inputs", "text", "prompt", "question", "query", "instruction", "message", "user"),
    *("sentence", "utterance", "document", "content", "review"),
}
_ANSWERS = {
    *("answer", "output", "outputs", "label", "labels", "completion", "response", "assistant"),
    *("target", "expected", "expectedoutput", "gold", "category", "class", "intent"),
}
# Row numbers, as people and pandas name them, and as the readers name a column that has no name.
_ROW_NUMBER = re.compile(r"id|idx|index|#|unnamed:\d+|indexlevel\d+|column\d+")


class AnyColumns:
    """Takes any row of several cells for the header."""

    def matches(self, columns: Collection[str]) -> bool:
        return sum(bool(column.strip()) for column in columns) > 1

    def uses(self, column: str, columns: Collection[str] = ()) -> bool:
        return normalize_name(column) in _INPUTS | _ANSWERS

    def describe_mismatch(self, columns: Collection[str], noun: str) -> str:
        return f"no two {noun}s for an input and its answer. {list_columns(columns)}"


class ExampleColumns(AnyColumns):
    """Tells an example's input and answer by the names of its columns."""

    def __init__(
        self, answer_format: AnswerFormat, template: PromptTemplate | None, labels: str | None
    ) -> None:
        self._format, self._template, self._labels = answer_format, template, labels

    def matches(self, columns: Collection[str]) -> bool:
        inputs = self._prompt_columns(columns) or self._inputs(columns)
        return bool(inputs and self._answers([column for column in columns if column not in inputs]))

    def uses(self, column: str, columns: Collection[str] = ()) -> bool:
        return bool(self._template and self._template.uses(column)) or self.knows([column])

    def knows(self, columns: Collection[str]) -> bool:
        return bool(self._prompt_columns(columns) or self._inputs(columns) or self._answers(columns))

    def candidates(self, columns: Collection[str]) -> list[str]:
        named = [column for column in columns if not _ROW_NUMBER.fullmatch(normalize_name(column))]
        return named or list(columns)

    def choose(self, row: Mapping[str, Any], where: str) -> tuple[str | None, list[str]]:
        """The input's column, or `None` if the batch's template fits, and those of the answer."""
        columns, source = self.candidates(row), None
        if not (inputs := self._prompt_columns(row)):
            inputs = self._inputs(columns)
            if not inputs:
                if not self._answers(columns) and len(columns) > 2:
                    problem = f"no name tells the input or the answer. {list_columns(row)}"
                    raise CommandError(f'{where}: {problem} Name two of them "input" and "answer".')
                answers = self._answers(columns) or columns[1:]
                inputs = [column for column in columns if column not in answers]
            if len(inputs) != 1:
                raise _unclear(where, "input", inputs, row)
            source = inputs[0]
        others = [column for column in row if column not in inputs]
        answers = self._answers(others) or [column for column in others if column in columns]
        are_fields = all(field_of(column, self._format) for column in answers)
        if not answers or (len(answers) > 1 and not are_fields):
            raise _unclear(where, "answer", answers, row)
        return source, answers

    def _prompt_columns(self, columns: Collection[str]) -> list[str]:
        if self._template is None or not self._template.matches(columns):
            return []
        return [column for column in columns if self._template.uses(column, columns)]

    def _inputs(self, columns: Collection[str]) -> list[str]:
        known = _named(columns, _INPUTS)
        # A field of the answer may be called "message" too.
        return [column for column in known if not self._answers([column])] or known

    def _answers(self, columns: Collection[str]) -> list[str]:
        labels = _named(columns, [normalize_name(self._labels)]) if self._labels else []
        fields = [column for column in columns if field_of(column, self._format)]
        known = [column for column in _named(columns, _ANSWERS) if column not in fields]
        if labels and labels[0] not in fields:
            return labels
        if len(fields) > 1 and not _named(known, ["answer"]):
            return fields
        return _named(known, ["answer"]) or known or fields


def _named(columns: Collection[str], names: Collection[str]) -> list[str]:
    return [column for column in columns if normalize_name(column) in names]


def _unclear(where: str, role: str, candidates: list[str], row: Mapping[str, Any]) -> CommandError:
    if len(candidates) < 2:
        problem = f"the example has no {role}. {list_columns(row)}"
        return CommandError(f'{where}: {problem} Give it an "input" and an "answer".')
    both = f'both "{candidates[0][:40]}" and "{candidates[1][:40]}"'
    return CommandError(f'{where}: {both} could be the {role}. Keep only one, and name it "{role}".')
