"""The HFCLIENT_ variables, as `from_env` and the command line read them."""

import os
import re
from collections.abc import Mapping
from typing import Any

from hfclient.errors import UsageError

_VARIABLES = ("model", "base_url", "api_key", "backend")


def read_environment(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A client's arguments. A variable is left out if it is empty, or if it is for another kind of target."""
    given = {name: value for name, value in overrides.items() if value is not None or name not in _VARIABLES}
    found: dict[str, Any] = {
        name: value
        for name in _VARIABLES
        if (value := os.environ.get(f"HFCLIENT_{name.upper()}", "").strip())
    }
    if "base_url" in found:
        found["base_url"] = split_urls(found["base_url"])
    if "base_url" in given or given.get("endpoint") is not None or _is_url(given.get("model")):
        found.pop("base_url", None)
        found.pop("backend", None)
        if _is_url(found.get("model")):
            del found["model"]
    if "backend" in found and "backend" not in given:
        found["backend"] = found["backend"].lower()
        if found["backend"] not in ("remote", "local"):
            raise UsageError(f'HFCLIENT_BACKEND must be "remote" or "local", not {found["backend"][:40]!r}.')
    if given.get("backend", found.get("backend")) == "local":
        found.pop("base_url", None)
        found.pop("api_key", None)  # that key is an endpoint's, and must not be sent to the Hub
    if given.get("token") is not None:
        found.pop("api_key", None)
    return found | given


def split_urls(text: str) -> str | list[str]:
    """Replicas are parted by commas or spaces. A comma in a URL's query is not followed by a scheme."""
    urls = re.split(r"[\s,]+(?=https?://)", text.strip(" \t\r\n,"))
    return urls if len(urls) > 1 else urls[0]


def _is_url(model: object) -> bool:
    return isinstance(model, str) and "://" in model
