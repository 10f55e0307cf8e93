"""Keep a load from fetching kernels, which are code from the Hub.

The loader turns off each route that has a setting. Some have none: RWKV asks for its kernel as it is built
on CUDA, and bitsandbytes as it is imported, which peft does wherever it is installed. Both do without the
kernel if the request fails. So the fetching function is wrapped, to fail inside an untrusted load. On other
threads, and after the load, the wrapper only passes the call on.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import transformers.integrations.hub_kernels  # noqa: F401  (it imports `kernels`, if that is installed)

from hfclient import errors

_FETCHERS = {"kernels": "get_kernel", "transformers.integrations.hub_kernels": "get_kernel_hub"}
_is_allowed = ContextVar("hub_kernels_allowed", default=True)


@contextlib.contextmanager
def allowed(trust_remote_code: bool) -> Iterator[None]:
    for module, name in _FETCHERS.items():
        fetch = getattr(sys.modules.get(module), name, None)
        if fetch is not None and getattr(fetch, "func", None) is not _fetch_if_allowed:
            setattr(sys.modules[module], name, functools.partial(_fetch_if_allowed, fetch))
    before = _is_allowed.set(trust_remote_code)
    try:
        yield
    finally:
        _is_allowed.reset(before)


def refusal(needs: str) -> errors.Unsupported:
    return errors.Unsupported(
        f"{needs}, which is code from the Hub.",
        code="remote_code_required",
        hint="If you trust its authors to run code here, pass LocalOptions(trust_remote_code=True).",
    )


def _fetch_if_allowed(fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _is_allowed.get():
        raise refusal(f"The model needs the kernel {args[0] if args else kwargs.get('repo_id')}")
    return fetch(*args, **kwargs)
