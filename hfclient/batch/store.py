"""Saving a job's answers as checkpoint records, and checking that stored records belong to the job."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pydantic

from hfclient.backends.runtimes import offload
from hfclient.batch import fingerprint
from hfclient.batch.checkpoint import Checkpoint, Record
from hfclient.batch.job import BatchJob
from hfclient.client.accumulator import attach_findings
from hfclient.client.parameters import Arguments
from hfclient.client.validation import validate_result
from hfclient.errors import HFClientError, UsageError
from hfclient.types.evidence import Findings
from hfclient.types.results import ChatCompletion, Meta, Status
from hfclient.types.wire import ChatChoice

# Not the response's headers, which may hold cookies.
_META = ("answered_by", "request_id", "attempts", "waited", "raw_finish_reason", "validated", "unenforced")


class ResultStore:
    """Saves a job's answers in a checkpoint, and finds those that an earlier run saved."""

    def __init__(self, job: BatchJob, path: str) -> None:
        self._job = job
        self._path = path
        self._checkpoint = Checkpoint(path)
        self._fingerprint: fingerprint.Fingerprint = {}
        self._answering_model: str | None = None

    async def load(self, conversations: Iterable[object], on_status: Callable[[Status], object]) -> None:
        """Refuse a checkpoint of another job, as far as that can be known before the input is read."""
        self._fingerprint = fingerprint.fingerprint(self._job, await self._model(on_status))
        header = self._checkpoint.header
        if header and (found := fingerprint.differences(header, self._fingerprint)):
            raise self._mismatch(" and ".join(found))
        if header:
            await self._job.handle.runtime.compute(lambda: self._match_inputs(conversations))

    def count(self, arguments: Arguments) -> int:
        """How many rows before this one have the same input. Call it once for each row, in order."""
        return self._checkpoint.index.count(arguments.input_digest)

    async def lookup(self, occurrence: int, arguments: Arguments) -> ChatCompletion[Any] | None:
        """A stored answer to this input that is still valid, and that no other row has."""
        for record in self._checkpoint.take(arguments.input_digest, occurrence):
            if (chat := await self._restore(record, arguments)) is not None:
                return chat
        return None

    def save(self, index: int, occurrence: int, arguments: Arguments, chat: ChatCompletion[Any]) -> None:
        self._check_model(chat.model)
        record = {
            "index": index,
            "input": arguments.input_digest,
            "occurrence": occurrence,
            "answer": chat.to_dict(),
            "meta": {name: getattr(chat.meta, name) for name in _META},
        }
        if any(choice._evidence.evidence or choice.closed for choice in chat.choices):
            record["choices"] = [choice._evidence.to_dict() for choice in chat.choices]
        self._checkpoint.add(self._fingerprint, record)

    def close(self) -> None:
        self._checkpoint.close()

    def _match_inputs(self, conversations: Iterable[object]) -> None:
        """Refuse an input that shares no row with the checkpoint: it would all be paid for by mistake."""
        self._checkpoint.scan()
        stored = self._checkpoint.index
        shares_row = has_changed = False
        for index, conversation in enumerate(conversations):
            if index > self._checkpoint.last_index and (shares_row or not has_changed):
                break
            if isinstance(conversation, Iterator):  # it can be read only once, and may well match
                shares_row = True
                continue
            try:
                digest = self._job.arguments(conversation).input_digest
            except UsageError:
                continue
            occurrence = stored.count(digest)
            shares_row = shares_row or stored.has(digest)
            has_changed = has_changed or stored.has_other_at(index, digest)
            if not has_changed:
                stored.pin(digest, occurrence, index)
        else:
            stored.loosen_uncounted()
        stored.restart_count()
        if has_changed and not shares_row:
            raise self._mismatch("other inputs (it has an answer to none of these rows)")

    async def _restore(self, record: Record, arguments: Arguments) -> ChatCompletion[Any] | None:
        try:
            chat: ChatCompletion[Any] = ChatCompletion.model_validate(record.get("answer"))
            findings = dict(enumerate(map(Findings.from_dict, record.get("choices", ()))))
        except (pydantic.ValidationError, TypeError):
            return None
        if isinstance(meta := record.get("meta"), dict):
            chat._meta = Meta(**{name: meta[name] for name in _META if name in meta})
        attach_findings(chat, findings)
        self._answering_model = self._answering_model or chat.model
        if len(chat.choices) == arguments.request.n and not any(map(_is_withheld, chat.choices)):
            with contextlib.suppress(HFClientError):
                await offload(self._job.handle.runtime, lambda: validate_result(arguments, chat))
                return chat
        return None

    def _check_model(self, model: str) -> None:
        """An endpoint can be given another model in mid-run. A named one may go by several names."""
        handle = self._job.handle
        self._answering_model = self._answering_model or model
        if handle.info.model is None and not handle.fallbacks and model and model != self._answering_model:
            raise UsageError(
                f"The endpoint now answers as {model!r:.200}, and the answers in {self._path} are from "
                f"{self._answering_model!r:.200}.",
                code="model_changed",
                hint="If these are one model, pass its name as model=.",
            )

    async def _model(self, on_status: Callable[[Status], object]) -> str:
        handle = self._job.handle
        if (name := handle.info.model) is None:
            found = await handle.replace(observer=on_status).identify()
            return found.model or f"url:{fingerprint.digest(handle.info.name)}"
        if handle.info.is_local:
            return await handle.runtime.compute(lambda: fingerprint.local_model(name))
        return name

    def _mismatch(self, cause: str) -> UsageError:
        return UsageError(
            f"The checkpoint {self._path} was made with {cause}.",
            code="checkpoint_mismatch",
            hint="Run with what it was made with, or name a new checkpoint, "
            "or delete this one to start afresh.",
        )


def _is_withheld(choice: ChatChoice) -> bool:
    is_refusal = bool(choice.message.refusal) and not choice.message.content
    return is_refusal or choice.finish_reason == "content_filter"
