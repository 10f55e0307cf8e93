"""Every row, checked before any is sent.

The rows wait in a temporary file, so memory stays flat and the input may change during the run.
"""

import pickle
from collections.abc import Collection, Iterator
from typing import IO, Any

from hfclient.cli.failures import BadInput
from hfclient.cli.rows.inputs import Input
from hfclient.cli.rows.lines import Row
from hfclient.cli.rows.template import folded
from hfclient.client.parameters import check_call
from hfclient.errors import UsageError

Conversation = list[dict[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool")


class Plan:
    def __init__(self, source: Input, system: str | None, spool: IO[bytes]) -> None:
        self._spool = spool
        self._rows = asked = 0
        self.columns: dict[str, None] = {}
        for row in source:
            conversation = _conversation(source, row, system)
            pickle.dump((row, conversation), spool)
            self.columns |= dict.fromkeys(row.fields)
            self._rows += 1
            asked += bool(conversation)
        spool.flush()
        if not asked:
            raise BadInput(f"{source.name} has {'only empty prompts' if self._rows else 'no rows'}.")

    @property
    def conversations(self) -> Collection[Conversation]:
        """An empty one fails unsent and keeps its place, so the checkpoint still fits once it is filled."""
        return _Conversations(self)

    def __len__(self) -> int:
        return self._rows

    def __iter__(self) -> Iterator[tuple[Row, Conversation]]:
        """Passes are independent, since the requests run ahead of the answers."""
        place = 0
        for _ in range(self._rows):
            self._spool.seek(place)
            item = pickle.load(self._spool)
            place = self._spool.tell()
            yield item


class _Conversations(Collection[Conversation]):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __len__(self) -> int:
        return len(self._plan)

    def __iter__(self) -> Iterator[Conversation]:
        return (conversation for _, conversation in self._plan)

    def __contains__(self, conversation: object) -> bool:
        return any(conversation == other for other in self)


def _conversation(source: Input, row: Row, system: str | None) -> Conversation:
    given = source.messages(row)
    if given is None:
        return []
    try:
        messages = check_call("chat", given, None, {}).request.messages or []
    except UsageError as error:
        cause = str(error).replace(", or a result's .message", "")
        raise BadInput(f"{source.at(row.line)}: {cause}") from None
    for message in messages:  # a chat template may skip a turn whose role is "User", without a word
        if (role := folded(message["role"]).rstrip(".:")) in _ROLES:
            message["role"] = role
    if not system:
        return messages
    first = messages[0]
    if first["role"] == "system" and isinstance(first.get("content"), str):  # many templates allow only one
        return [first | {"content": f"{system}\n\n{first['content']}"}, *messages[1:]]
    return [{"role": "system", "content": system}, *messages]
