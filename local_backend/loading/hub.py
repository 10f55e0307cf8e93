"""Find a model's files: in a folder, on the Hub, or in the cache when the Hub does not answer."""

import contextlib
import json
import os
import queue
import threading
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from hfclient import errors

# How long the Hub may take to answer when there is a cached copy. Its own client would retry for minutes.
_SECONDS_IF_CACHED = 2.0
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def find(name: str, revision: str | None, token: str | None) -> Path | None:
    """The folder to load from, or `None` to load from the Hub."""
    folder = Path(os.path.expanduser(name))
    if folder.is_dir():
        return folder
    if folder.is_file():
        raise errors.NotFound(
            f"{name} is a file.", hint="Pass the folder that holds config.json.", status=404
        )
    try:
        config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except hub_errors.HFValidationError:
        raise errors.NotFound(
            f"There is no folder {name}.",
            hint="Pass a model's folder, or a Hub id such as owner/model.",
            status=404,
        ) from None
    cached = Path(config).parent if isinstance(config, str) and _has_weights(Path(config).parent) else None
    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def probe() -> None:
        try:
            with contextlib.suppress(hub_errors.RemoteEntryNotFoundError):  # an adapter has no config.json
                url = hub.hf_hub_url(name, "config.json", revision=revision)
                hub.get_hf_file_metadata(url, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    # On a thread, because no timeout covers a DNS lookup.
    threading.Thread(target=probe, name="hfclient-hub", daemon=True).start()
    try:
        failure = outcome.get(timeout=None if cached is None else _SECONDS_IF_CACHED)
    except queue.Empty:
        return cached
    if failure is None or cached is not None:
        return None if failure is None else cached
    if _status(failure) == 429 or _status(failure) >= 500:
        return None  # probably transient, and the download retries
    raise translate_error(name, revision, failure) or failure from failure


def _shards(index: Path) -> list[str]:
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _has_weights(folder: Path) -> bool:
    """Weights are downloaded last, so a folder that has them all is complete."""
    return any(
        path.suffix != ".json" or all((folder / shard).exists() for shard in _shards(path))
        for path in (folder / file for file in _WEIGHTS)
        if path.exists()
    )


def download_weights(name: str, revision: str | None, token: str | None) -> bool:
    """Download the weights, and return whether they are pickled.

    On this thread, since transformers would use a pool, whose downloads the interpreter awaits at exit.
    """

    def fetch(file: str) -> Path | None:
        with contextlib.suppress(hub_errors.RemoteEntryNotFoundError):
            return Path(hub.hf_hub_download(name, file, revision=revision, token=token))
        return None

    fetch("generation_config.json")
    for file in _WEIGHTS:
        if (path := fetch(file)) is not None:
            for shard in _shards(path) if path.suffix == ".json" else ():
                fetch(shard)
            return ".bin" in file
    return False


def translate_error(name: str, revision: str | None, error: BaseException) -> errors.HFClientError | None:
    """The error to raise, if the Hub or the network was the cause."""
    status, kinds = _status(error), {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, hub_errors.GatedRepoError):
        return errors.AuthError(
            f"{name} is gated.", hint="Accept its terms on the Hub, and set HF_TOKEN.", status=status
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return errors.NotFound(
            f"{name} has no revision {revision!r}.", hint="Check LocalOptions(revision=...).", status=404
        )
    if isinstance(error, hub_errors.RepositoryNotFoundError) or status == 404:
        return errors.NotFound(
            f"{name} is neither a folder nor a model on the Hub.",
            hint="Check the name; a private model needs HF_TOKEN.",
            status=404,
        )
    if status in (401, 403):
        return errors.AuthError(
            f"The Hub refused access to {name} (status {status}).",
            hint="Check the name and HF_TOKEN.",
            status=status,
        )
    if status:
        kind = errors.RateLimited if status == 429 else errors.ServerError
        return kind(f"The Hub answered {status} for {name}.", hint="Try again later.", status=status)
    if isinstance(error, hub_errors.OfflineModeIsEnabled):
        return errors.ConnectionFailed(
            f"{name} is not wholly cached, and HF_HUB_OFFLINE is set.", hint="Unset it, or pass a folder."
        )
    if "TransportError" in kinds:  # by name, because the Hub's client has changed its HTTP library
        return errors.ConnectionFailed(
            f"{name} is not wholly cached, and the Hub cannot be reached: "
            f"{str(error) or type(error).__name__}.",
            hint="Check the network, or pass the model's folder.",
        )
    cause = error.__cause__ or error.__context__
    return None if cause is None else translate_error(name, revision, cause)


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)
