"""Objects that an earlier release pickled open with defaults for the fields that were added since."""

import dataclasses
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


def unpickles_with_defaults(kind: _Class) -> _Class:
    """For a slotted dataclass, whose defaults are not class attributes. Add new fields at its end."""

    def restore(self: object, state: Any) -> None:
        fields = dataclasses.fields(kind)
        # A frozen class is pickled as a list of values, and any other as (None, values by name).
        values = (
            state[1] if isinstance(state, tuple) else {f.name: v for f, v in zip(fields, state, strict=False)}
        )
        for field in fields:
            factory = field.default_factory
            default = field.default if factory is dataclasses.MISSING else factory()
            object.__setattr__(self, field.name, values.get(field.name, default))

    kind.__setstate__ = restore  # type: ignore[attr-defined]
    return kind
