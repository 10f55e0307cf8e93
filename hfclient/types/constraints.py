"""The shapes that an answer can be held to."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, SupportsIndex, TypeAlias, TypeVar, runtime_checkable

from hfclient.errors import UsageError
from hfclient.limits import Limit

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)

PATTERN_CHARACTERS = Limit(250_000, "characters", "For a long list of alternatives, use Choice.")
GRAMMAR_CHARACTERS = Limit(1_000_000, "characters", "For a long list of alternatives, use Choice.")
OPTIONS = Limit(100_000, "options", "Narrow them down first, or choose in two steps.")
OPTION_CHARACTERS = Limit(4_000_000, "characters", "Let the model choose among short labels.")
_CHOICE_USAGE = 'Choice takes a list of non-empty strings, such as Choice(["yes", "no"]).'


class ParsesTo(Generic[_T_co]):
    """Tells type checkers what `.parsed` is under a constraint that is not itself a type."""


@dataclass(frozen=True, init=False)
class Regex(ParsesTo[str]):
    """The whole answer matches `pattern`, as `re.fullmatch` judges it."""

    pattern: str

    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        if isinstance(pattern, re.Pattern) and isinstance(pattern.pattern, str):
            flags = {"a": re.A, "i": re.I, "m": re.M, "s": re.S, "x": re.X}
            letters = "".join(letter for letter, flag in flags.items() if pattern.flags & flag)
            pattern = f"(?{letters}){pattern.pattern}" if letters else pattern.pattern
        if not isinstance(pattern, str):
            raise UsageError(f"Regex takes a pattern as a string, not {type(pattern).__name__}.")
        PATTERN_CHARACTERS.check(len(pattern), "The Regex")
        from hfclient.structured.regex.foreign import check_pattern_if_brief  # which imports this package

        check_pattern_if_brief(pattern)
        object.__setattr__(self, "pattern", pattern)


@dataclass(frozen=True, init=False)
class Choice(ParsesTo[str]):
    """The answer is exactly one of `options`."""

    options: tuple[str, ...]

    def __init__(self, options: Iterable[str]) -> None:
        distinct: dict[str, None] = {}
        if isinstance(options, Iterable) and not isinstance(options, str):
            for option in options:
                if not (isinstance(option, str) and option):
                    raise UsageError(_CHOICE_USAGE)
                distinct[option] = None
                OPTIONS.check(len(distinct), "The Choice")
        if not distinct:
            raise UsageError(_CHOICE_USAGE)
        OPTION_CHARACTERS.check(sum(map(len, distinct)), "The Choice")
        try:
            "".join(distinct).encode()
        except UnicodeEncodeError:
            message = "An option of the Choice holds a lone surrogate, which is not text."
            raise UsageError(message, hint="Check how it was decoded.") from None
        object.__setattr__(self, "options", tuple(distinct))


@dataclass(frozen=True)
class Grammar(ParsesTo[str]):
    """The answer follows this grammar: Lark, with a `start` rule, or GBNF, with a `root` rule."""

    source: str

    def __post_init__(self) -> None:
        if not isinstance(self.source, str) or not self.source.strip():
            raise UsageError("Grammar takes the text of a Lark or GBNF grammar.")
        GRAMMAR_CHARACTERS.check(len(self.source), "The Grammar")

    @property
    def is_lark(self) -> bool:
        if re.match(r"(?:\s|#[^\r\n]*+)*+[\w-]+[ \t]*::=", self.source):  # its strings may hold anything
            return False
        start = r"[?!]{0,2}start(\.-?\d+|\[[^\]\n]*\])?[ \t]*:(?!:=)"
        return re.search(rf"(?m)^[ \t]*(%llguidance|{start})", self.source) is not None


@dataclass(frozen=True)
class JsonSchema:
    """What every type and schema dict comes down to. `schema` is shared, so nobody may change it."""

    schema: dict[str, Any]
    name: str


@dataclass(frozen=True)
class Write:
    """Append all of these token ids, or this text, without sampling."""

    tokens: Iterable[SupportsIndex] | str


@dataclass(frozen=True)
class Generate:
    """Sample one token among these ids, or among all if `None`."""

    tokens: Iterable[SupportsIndex] | None = None


@runtime_checkable
class Guide(Protocol):
    """Steers a local model token by token. Subclass it, or just have these three methods.

    An `initial_state` attribute is optional (0 if absent), and so is `copy()`, called for each request.
    """

    def get_next_instruction(self, state: Any, /) -> Write | Generate:
        """What to do next, in a state that is not final."""
        raise NotImplementedError(f"{type(self).__name__} must define get_next_instruction(state).")

    def get_next_state(self, state: Any, token_id: int, /) -> Any:
        """The state after one more token, written or sampled."""
        raise NotImplementedError(f"{type(self).__name__} must define get_next_state(state, token_id).")

    def is_final_state(self, state: Any, /) -> bool:
        """Whether the reply must stop here. Asked before each instruction, never inside one."""
        raise NotImplementedError(f"{type(self).__name__} must define is_final_state(state).")


Compiled: TypeAlias = JsonSchema | Regex | Choice | Grammar
Constraint: TypeAlias = Compiled | Guide
# Types have an overload of their own, because mypy reads `Literal[...]` as a TypeForm only outside a union.
OtherFormat: TypeAlias = ParsesTo[_T] | Mapping[str, Any] | Guide | None
