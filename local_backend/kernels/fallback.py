"""A fast path that fails gives way to the plain one, with a warning."""

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def fast_path(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an operator may be gone, or fail in any way
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        warnings.warn(
            f"The local model runs more slowly, without {name}: {reason}", RuntimeWarning, stacklevel=1
        )
