"""What is known of each value of an answer: where it stands in the source, and how sure the model was."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from hfclient.types.json import Json

_Probability = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, slots=True)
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


@dataclass(frozen=True, slots=True)
class Findings:
    """What is known of one choice's values, by their JSON Pointers. Users' pickles name this class."""

    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    """Only for the values of which something is known."""
    closed: tuple[str, ...] = ()
    is_json: bool | None = field(default=None, compare=False)
    """Whether the answer was validated as JSON; `None` until it has been validated."""

    def for_every_scalar(self, texts: Mapping[str, str]) -> dict[str, Evidence]:
        """`texts` are the answer's documents, by their own pointers. Most callers never ask for this."""
        from hfclient.structured.streaming import json_text  # which imports this package

        pointers = [] if self.is_json is None else list(texts)
        if self.is_json:
            paths = {start: json_text.scalar_spans(json_text.extract_json(texts[start])) for start in texts}
            pointers = [start + json_text.pointer_to(path) for start in texts for path in paths[start]]
        return {pointer: self.evidence.get(pointer) or Evidence() for pointer in pointers}

    @classmethod
    def from_dict(cls, data: object) -> Self:
        """Raises `pydantic.ValidationError`."""
        read = _FindingsModel.model_validate(data)
        return cls(read.evidence or {}, tuple(read.closed or ()))

    def to_dict(self) -> Json:
        evidence: dict[str, Any] = {pointer: one.to_dict() for pointer, one in self.evidence.items()}
        return {"evidence": evidence, "closed": list(self.closed)}


class _FindingsModel(BaseModel):
    """`Findings` in a checkpoint, or on a choice from `hfclient serve`."""

    model_config = ConfigDict(defer_build=True)

    evidence: dict[str, Evidence] | None = None
    closed: list[str] | None = None
