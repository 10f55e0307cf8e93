"""The ways in which an answer's bytes depart from OpenAI's format, each with the check that reports it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import pydantic

from hfclient.testing.contract.observation import Observation, quote
from hfclient.types.wire import ChatBody, ChatCompletionChunk

USAGE_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")
# OpenAI's schema requires these even when they are null. Few servers send them, and no client needs them.
_NULL_IF_ABSENT = ("refusal", "logprobs")
_MAX_LISTED = 4


class Departure(NamedTuple):
    """One field that is not as OpenAI's schema has it."""

    place: str
    kind: str
    """Pydantic's type of error, or "null" for a null that should have been left out."""
    text: str
    check: Literal["shape", "usage", "finish_reasons"] | None
    """`None` if it is only worth a note."""

    @property
    def key(self) -> tuple[str, str]:
        """The same for one departure in a reply and in a stream."""
        return self.place.replace("choices.delta", "choices.message"), self.kind


def find_departures(observed: Observation) -> list[Departure]:
    """Each once, however many chunks have it."""
    found: dict[tuple[str, str], Departure] = {}
    for payload in observed.payloads:
        for departure in _in_payload(payload, observed):
            found.setdefault(departure.key, departure)
    return list(found.values())


def describe(observed: Observation, departures: list[Departure]) -> str:
    return f"in {observed.name}, {'; '.join(one.text for one in departures[:_MAX_LISTED])}"


def _in_payload(payload: object, observed: Observation) -> Iterator[Departure]:
    if not isinstance(payload, dict) or payload.get("error"):
        yield Departure("", "other", f"there is {quote(payload)}", "shape")
        return
    try:
        (ChatCompletionChunk if observed.streamed else ChatBody).model_validate(payload)
    except pydantic.ValidationError as error:
        for found in error.errors():
            steps = [step for step in found["loc"] if isinstance(step, str)]
            place, missing = ".".join(steps), found["type"] == "missing"
            kind = "null" if found["input"] is None else found["type"]
            text = f"{place} is {'missing' if missing else quote(found['input'])}"
            if not missing and kind != "null":
                text += f" ({found['msg']})"
            if missing and steps[-1] in _NULL_IF_ABSENT:
                yield Departure(place, kind, steps[-1], None)
            elif steps[0] == "usage" and steps[-1] in ("usage", *USAGE_COUNTS):
                yield Departure(place, kind, text, "usage")
            elif steps[-1] == "finish_reason" and not (missing and observed.finish_reasons):
                yield Departure(place, kind, text, "finish_reasons")
            else:
                yield Departure(place, kind, text, "shape")
