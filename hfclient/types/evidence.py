"""What is known of each value of an answer: where it stands in the source, and how sure the model was."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from hfclient.types.json import Json

_Probability = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Evidence:
    """One scalar's evidence. Each part is `None` where it cannot be known."""

    span: tuple[int, int] | None = None
    """For a quoted value, `source[start:end]` is the passage."""
    confidence: _Probability | None = None
    """The model's own probability for the value, before the grammar's mask. It is not calibrated."""
    options: dict[str, _Probability] | None = None
    """For a choice, an enum or a boolean, the probability of each whole option. They sum to 1."""

    def to_dict(self) -> Json:
        """Plain JSON data."""
        span, options = self.span and list(self.span), self.options and dict(self.options)
        return {"span": span, "confidence": self.confidence, "options": options}


@dataclass(frozen=True)
class Findings:
    """What a backend found out about one choice, each by its JSON Pointer. Users' pickles name this class."""

    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    """Only for the values of which something is known."""
    closed: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, data: object) -> Self:
        """Raises `pydantic.ValidationError`."""
        read = _FindingsModel.model_validate(data)
        return cls(read.evidence or {}, tuple(read.closed or ()))

    def to_dict(self) -> Json:
        evidence: dict[str, Any] = {pointer: one.to_dict() for pointer, one in self.evidence.items()}
        return {"evidence": evidence, "closed": list(self.closed)}


def all_evidence(
    findings: Findings | None, texts: Mapping[str, str], is_json: bool | None
) -> dict[str, Evidence]:
    """What was found, and blank evidence for each other scalar. `texts` are by their own pointers.

    It is worked out on request, since most callers never ask.
    """
    from hfclient.structured.streaming.json_text import extract_json, pointer_to, scalar_spans  # above types

    pointers = [] if is_json is None else list(texts)
    if is_json:
        paths = [(start, path) for start, text in texts.items() for path in scalar_spans(extract_json(text))]
        pointers = [start + pointer_to(path) for start, path in paths]
    known = findings.evidence if findings else {}
    return {pointer: known.get(pointer) or Evidence() for pointer in pointers}


class _FindingsModel(BaseModel):
    """`Findings` in a checkpoint, or on a choice from `hfclient serve`."""

    model_config = ConfigDict(defer_build=True)

    evidence: dict[str, Evidence] | None = None
    closed: list[str] | None = None
