"""Find a model's files: in a folder, on the Hub, or in the cache, unless the Hub has something newer."""

import contextlib
import copy
import json
import os
import queue
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from hfclient import errors
from local_backend.loading import gguf

# How long the Hub may take to answer when there is a cached copy. Its own client would retry for minutes.
_SECONDS_IF_CACHED = 2.0
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
MODULES = "modules.json"  # of sentence-transformers
_OLD_TRANSFORMER = "0_Transformer"  # its first versions kept the transformer in this folder
# The files other than weights that a load may read. One too many here only costs requests.
_SMALL_FILES = re.compile(
    r"additional_chat_templates/.*|[^/]*(config|token|vocab|merges|tekken|template|processor)[^/]*"
    r"|[^/]*\.(model|py)|modules\.json|\d+_\w+/(config\.json|model\.safetensors)"
)


def find(name: str, revision: str | None, token: str | None) -> Path | None:
    """The folder to load from, or `None` to load from the Hub."""
    folder = Path(os.path.expanduser(name))
    if folder.is_dir():
        return folder
    gguf.check_name(name)
    if folder.is_file():
        raise errors.NotFound(
            f"{name} is a file.", hint="Pass the folder that holds config.json.", status=404
        )
    try:
        cached = _cached_folder(name, revision)
    except hub_errors.HFValidationError:
        raise errors.NotFound(
            f"There is no folder {name}.",
            hint="Pass a model's folder, or a Hub id such as owner/model.",
            status=404,
        ) from None
    outcome: queue.SimpleQueue[Exception | Path | None] = queue.SimpleQueue()

    def probe() -> None:
        try:
            if cached is not None and _is_up_to_date(cached, name, revision, token):
                outcome.put(cached)
                return
            with contextlib.suppress(hub_errors.RemoteEntryNotFoundError):  # so the repository exists
                if not any(_exists(name, file, revision, token) for file in ("config.json", MODULES)):
                    _ask_for(name, ADAPTER_CONFIG, revision, token)
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    # On a thread, because no timeout covers a DNS lookup.
    threading.Thread(target=probe, name="hfclient-hub", daemon=True).start()
    try:
        answer = outcome.get(timeout=None if cached is None else _SECONDS_IF_CACHED)
    except queue.Empty:
        return cached
    if not isinstance(answer, Exception):
        return answer
    if cached is not None:
        return cached
    if _status(answer) == 429 or _status(answer) >= 500:
        return None  # probably transient, and the download retries
    raise translate_error(name, revision, answer) or answer from answer


def _is_up_to_date(cached: Path, name: str, revision: str | None, token: str | None) -> bool:
    """Whether the Hub has nothing to add. This is one request, and a load by name makes over a dozen."""
    try:
        info = hub.model_info(name, revision=revision, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        if isinstance(error, ValueError | TypeError | KeyError) or _status(error) == 404:
            return False  # a mirror may serve files, and no API
        raise
    files = {file.rfilename for file in info.siblings or ()}
    needed = list(filter(_SMALL_FILES.fullmatch, files))
    for choices in (_WEIGHTS, _ADAPTER_WEIGHTS):
        needed += [file for file in choices if file in files][:1]
    return bool(needed) and info.sha == cached.name and all((cached / file).exists() for file in needed)


def _ask_for(name: str, file: str, revision: str | None, token: str | None) -> None:
    url = hub.hf_hub_url(name, file, revision=revision)
    hub.get_hf_file_metadata(url, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)


def _exists(name: str, file: str, revision: str | None, token: str | None) -> bool:
    with _may_be_absent():
        _ask_for(name, file, revision, token)
        return True
    return False


def _cached_folder(name: str, revision: str | None) -> Path | None:
    """Weights are downloaded last, so a folder that has them all is complete."""

    def look_up(file: str) -> object:  # a path, a mark that the Hub has no such file, or None
        return hub.try_to_load_from_cache(name, file, revision=revision)

    if isinstance(adapter_config := look_up(ADAPTER_CONFIG), str):
        weights = [look_up(file) for file in _ADAPTER_WEIGHTS]
        if any(isinstance(path, str) for path in weights):
            return Path(adapter_config).parent
        if None in weights:
            return None
    for file, weights_in in ("config.json", ""), (MODULES, _OLD_TRANSFORMER):
        if isinstance(path := look_up(file), str) and _has_weights(Path(path).parent / weights_in):
            return Path(path).parent
    return None


def _shards(index: Path) -> list[str]:
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _has_weights(folder: Path) -> bool:
    return any(
        path.suffix != ".json" or all((folder / shard).exists() for shard in _shards(path))
        for path in (folder / file for file in _WEIGHTS)
        if path.exists()
    )


@contextlib.contextmanager
def _may_be_absent() -> Iterator[None]:
    """The Hub marks a missing file with a header. A mirror may answer with a bare 404."""
    try:
        yield
    except (hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError):
        raise
    except Exception as error:
        if 404 not in (_status(error), _status(error.__cause__ or error)):
            raise


class ModelFiles:
    """The files of one model or adapter, in a folder or on the Hub.

    Downloads run on the caller's thread. transformers would use a pool, which the interpreter awaits at exit.
    """

    def __init__(self, name: str, revision: str | None, token: str | None) -> None:
        self.name, self.revision, self.token = name, revision, token
        self.folder = find(name, revision, token)
        self.path = name if self.folder is None else str(self.folder)
        """What to pass to `from_pretrained`."""
        self._prefix = ""

    def within(self, subfolder: str) -> "ModelFiles":
        """The files of a part that is kept in a folder of its own."""
        part = copy.copy(self)
        if self.folder is None:
            part._prefix = f"{subfolder}/"
        else:
            part.folder = self.folder / subfolder
            part.path = str(part.folder)
        return part

    def arguments(self, trust_remote_code: bool) -> dict[str, Any]:
        """For `from_pretrained`. An unset `trust_remote_code` would ask at the terminal."""
        arguments = {"revision": self.revision, "token": self.token, "trust_remote_code": trust_remote_code}
        return arguments | {"subfolder": self._prefix.rstrip("/")} if self._prefix else arguments

    def get(self, file: str) -> Path | None:
        """The file on disk, or `None` if there is no such file."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        with _may_be_absent():
            return Path(
                hub.hf_hub_download(self.name, self._prefix + file, revision=self.revision, token=self.token)
            )
        return None

    def has(self, *files: str) -> bool:
        """Whether any of these files exists. Nothing is downloaded."""
        if self.folder is not None:
            return any(map(self.get, files))
        return any(_exists(self.name, self._prefix + file, self.revision, self.token) for file in files)

    def read_json(self, file: str) -> dict[str, Any]:
        """The object in a file, or an empty one if there is no such file."""
        path = self.get(file)
        content = {} if path is None else json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError(f"{file} does not hold a JSON object.")
        return content

    def read_modules(self) -> list[dict[str, Any]]:
        path = self.get(MODULES)
        content = [] if path is None else json.loads(path.read_bytes())
        if not (isinstance(content, list) and all(isinstance(entry, dict) for entry in content)):
            raise ValueError(f"{MODULES} does not hold a list of objects.")
        return content

    def is_whole_model(self) -> bool:
        return self.has("config.json") and self.has(*_WEIGHTS)

    def is_adapter(self) -> bool:
        """A merged model may have kept its adapter's config, without that adapter's weights."""
        if self.get(ADAPTER_CONFIG) is None:
            return False
        if self.has(*_ADAPTER_WEIGHTS) or not self.is_whole_model():
            return True
        return self.adapter_weights() is not None  # the cache notes their absence, for loads without the Hub

    def adapter_weights(self) -> Path | None:
        return next(filter(None, map(self.get, _ADAPTER_WEIGHTS)), None)

    def weights(self, named_in_config: str | None = None) -> list[Path]:
        """The files that transformers will read, in its order of preference."""
        for file in (named_in_config,) if named_in_config else _WEIGHTS:
            if (path := self.get(file)) is not None:
                return list(filter(None, map(self.get, _shards(path)))) if path.suffix == ".json" else [path]
        return []

    def check_gguf(self) -> None:
        """Refuse a repository whose only weights are GGUF files. It may have a config.json all the same."""
        if self.folder is not None:
            paths = [*self.folder.glob("*"), *self.folder.glob("*/*.gguf")]
            files = [path.relative_to(self.folder).as_posix() for path in paths]
        else:
            try:
                files = hub.list_repo_files(self.name, revision=self.revision, token=self.token)
            except Exception:  # the caller already has an error to raise
                return
        if not {*files} & {*_WEIGHTS, *_ADAPTER_WEIGHTS}:
            gguf.check_files(self.name, self.folder, files)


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
