"""A cache for compiled text. `lru_cache` counts entries, and one entry here can take megabytes."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_ENTRY_CHARACTERS = 500  # what any entry is taken to cost


def cached(characters: int) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Keep results until they and their arguments hold this many characters, and then start afresh."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        results: dict[Any, _T] = {}
        held = 0

        @functools.wraps(function)
        def look_up(*args: _P.args, **keywords: _P.kwargs) -> _T:
            nonlocal held
            key = args, *keywords.items()
            try:
                return results[key]
            except KeyError:
                pass
            result = function(*args, **keywords)
            size = _ENTRY_CHARACTERS + _characters((args, result))
            if held + size > characters:
                results.clear()
                held = 0
            results[key] = result
            held += size
            return result

        return look_up

    return decorate


def _characters(value: object) -> int:
    if isinstance(value, tuple | list):
        return len(value) + sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0
