"""Asking a local model, and printing tables."""

import os
from collections.abc import Iterable
from typing import Any

import hfclient

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Plain:
    """Stands in for `Quoted` in a schema without quotes: `Plain[T]` is `T`."""

    def __class_getitem__(cls, kind: Any) -> Any:
        return kind


def wrapper(quoted: bool) -> Any:
    """`Quoted` is looked up late, so that the plain rows also run on a release that lacks it."""
    return hfclient.Quoted if quoted else Plain


def load(model: str) -> hfclient.Client:
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    client = hfclient.Client(model, backend="local")
    client.wait_until_ready()
    return client


def messages(system: str, text: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]


def ask(client: hfclient.Client, system: str, texts: Iterable[str], **settings: Any) -> list[Any]:
    """The greedy result for each text, or `None` where the call failed."""
    conversations = [messages(system, text) for text in texts]
    return [item.result for item in client.batch(conversations, temperature=0, progress=False, **settings)]


def fold(text: str) -> str:
    """Strings are compared without regard to letter case or runs of white space."""
    return " ".join(text.casefold().split())


def share(part: int, whole: int) -> str:
    return f"{part / whole:.1%} ({part} of {whole})" if whole else ""


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
