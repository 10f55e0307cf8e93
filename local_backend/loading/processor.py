"""Load a vision model's processor, or say why the model takes no pictures."""

import contextlib
import inspect
from typing import Any

import transformers

from hfclient.errors import HFClientError, Unsupported
from hfclient.types.settings import LocalOptions
from local_backend.loading import hub


def no_vision(
    message: str, hint: str = "Use another vision model, or send pictures to a server."
) -> Unsupported:
    return Unsupported(message, code="no_vision", hint=hint)


def has_vision_tower(model: Any) -> bool:
    parameters = inspect.signature(model.forward).parameters
    return "pixel_values" in parameters or getattr(model.config, "vision_config", None) is not None


def without_video(kind: Any) -> Any:
    """A processor class that loads no video processor, which would need torchvision."""
    names = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: names)})


def _processor_class(config_class: type) -> Any:
    kind: Any = transformers.PROCESSOR_MAPPING.get(config_class, None)
    if kind is not None and "video_processor" in kind.get_attributes():
        return without_video(kind)
    return transformers.AutoProcessor


class ProcessorFiles:
    """The repository that a loaded model's weights came from, which for an adapter is its base's."""

    def __init__(self, name: str, model: Any, options: LocalOptions, token: str | None) -> None:
        self._name, self._class_name, self._path = name, type(model).__name__, model.name_or_path
        self._config_class = type(model.config)
        revision = getattr(model, "hub_revision", None)
        self._source = {"revision": revision, "token": token, "trust_remote_code": options.trust_remote_code}

    def without_tower(self) -> Unsupported:
        """The error for a model that was loaded with no vision tower."""
        with contextlib.suppress(OSError, ValueError):
            config = transformers.AutoConfig.from_pretrained(
                self._path, local_files_only=True, **self._source
            )
            if getattr(config, "vision_config", None) is not None:
                return no_vision(
                    f"{self._name} has a vision tower, but the local backend loads only its language model, "
                    f"as {self._class_name}."
                )
        return no_vision(
            f"{self._name} reads only text, and the messages have a picture.",
            "Use a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct.",
        )

    def load(self) -> Any:
        try:
            processor = _processor_class(self._config_class).from_pretrained(self._path, **self._source)
        except Exception as error:
            raise self._translate(error) from error
        if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
            raise no_vision(
                f"The processor of {self._name} has no image processor, or no token for pictures."
            )
        return processor

    def _translate(self, error: Exception) -> HFClientError:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        hint = "Check that it has its preprocessor_config.json."
        if isinstance(error, ImportError):
            hint = "Install what it needs."
        from_hub = hub.translate_error(self._name, None, error)
        return from_hub or no_vision(f"The processor of {self._name} cannot be loaded: {reason}.", hint)
