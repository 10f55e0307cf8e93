"""Run the model's processor on each picture, and put the tokens that it writes into a prompt."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hfclient.errors import BadRequest
from hfclient.types.images import pixels
from local_backend.loading import memory
from local_backend.tokenizer.vocabulary import Vocabulary

Tensors = dict[str, torch.Tensor]

_RECENT_BYTES = 512 << 20
_RECENT_PICTURES = 256


@dataclass(eq=False)
class Picture:
    """A picture, and what the processor writes in place of its placeholder token."""

    file: bytes
    digest: bytes
    """Of its pixels."""
    before: list[int]
    """Plain text, such as Gemma's blank line, which is tokenized together with the text beside it."""
    tokens: list[int]
    after: list[int]
    token_types: Tensors
    """The model's inputs that have a value for each of `tokens`."""
    tensors: Tensors | None
    """Its other inputs. They take up to 100 MB, so they are dropped early and made again if need be."""
    embeddings: torch.Tensor | None = None

    @property
    def num_bytes(self) -> int:
        tensors = [*(self.tensors or {}).values(), self.embeddings]
        return len(self.file) + sum(tensor.nbytes for tensor in tensors if tensor is not None)


class PlacedPicture(NamedTuple):
    """A picture whose tokens are `prompt[start:end]`."""

    start: int
    end: int
    picture: Picture


class PictureProcessor:
    """A transformers processor, which is only ever given decoded pictures and text of our own."""

    def __init__(self, processor: Any, vocabulary: Vocabulary) -> None:
        self._processor, self._vocabulary = processor, vocabulary
        self.placeholder_text = str(processor.image_token)
        [self.placeholder] = processor.tokenizer.encode(self.placeholder_text, add_special_tokens=False)
        self._recent: OrderedDict[bytes, Picture] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, file: bytes, subject: str) -> Picture:
        """Recent ones are kept, since each turn of a conversation sends its pictures again."""
        key = hashlib.sha256(file).digest()
        with self._lock:  # held throughout, so that many callers do not unpack large pictures at once
            picture = self._recent.pop(key, None) or self.process(file, subject)
            self._recent[key] = picture
            sizes = [one.num_bytes for one in self._recent.values()]
            while len(sizes) > _RECENT_PICTURES or (len(sizes) > 1 and sum(sizes) > _RECENT_BYTES):
                del sizes[0]
                self._recent.popitem(last=False)[1].tensors = None
        return picture

    def process(self, file: bytes, subject: str, **settings: Any) -> Picture:
        shown = pixels.decode(file, subject)
        try:
            ids, token_types, tensors = self.run(self.placeholder_text, [shown], **settings)
        except Exception as error:
            if memory.is_out_of_memory(error):
                raise
            raise BadRequest(
                f"{subject}, of {shown.width}x{shown.height} pixels, was refused by the model's processor: "
                f"{str(error)[:200].rstrip('.')}.",
                code="image_refused",
                hint="Pad or scale it to a more usual shape.",
                status=400,
            ) from error
        markup = [at for at, token in enumerate(ids) if not self._is_text(token)]
        start, end = markup[0], markup[-1] + 1
        token_types = {name: values[start:end] for name, values in token_types.items()}
        return Picture(
            file, pixels.digest(shown), ids[:start], ids[start:end], ids[end:], token_types, tensors
        )

    def run(self, text: str, shown: list[Any], **settings: Any) -> tuple[list[int], Tensors, Tensors]:
        """The tokens, the inputs that have a value for each token, and the rest."""
        found = self._processor(
            text=[text], images=[shown], add_special_tokens=False, return_tensors="pt", **settings
        )
        tensors = {name: value for name, value in found.items() if name != "attention_mask"}
        ids = tensors.pop("input_ids")[0].tolist()
        token_types = {
            name: tensors.pop(name)[0] for name in list(tensors) if name.endswith("token_type_ids")
        }
        return ids, token_types, tensors

    def tensors_of(self, pictures: Sequence[Picture]) -> Tensors:
        """Each family pads and joins several in its own way, so those are processed again, together."""
        if len(pictures) == 1 and (tensors := pictures[0].tensors) is not None:
            return tensors
        shown = [pixels.decode(picture.file, "The picture") for picture in pictures]
        return self.run(self.placeholder_text * len(shown), shown)[2]

    def expand(self, prompt: list[int], pictures: Sequence[Picture]) -> tuple[list[int], list[PlacedPicture]]:
        """`prompt` has a placeholder for each picture."""
        places = [at for at, token in enumerate(prompt) if token == self.placeholder]
        tokens, placed, start, after = list[int](), [], 0, list[int]()
        for at, picture in zip(places, pictures, strict=True):
            tokens += self._join(after, prompt[start:at], picture.before)
            placed.append(PlacedPicture(len(tokens), len(tokens) + len(picture.tokens), picture))
            tokens += picture.tokens
            start, after = at + 1, picture.after
        return tokens + self._join(after, prompt[start:], []), placed

    def _join(self, head: list[int], middle: list[int], tail: list[int]) -> list[int]:
        """As if they had been tokenized together. Only text up to the nearest special token can merge."""
        if not (head or tail):
            return middle
        special = [at for at, token in enumerate(middle) if not self._is_text(token)]
        if not special:
            return self._encode_again(head + middle + tail)
        start, end = special[0], special[-1] + 1
        first = self._encode_again(head + middle[:start]) if head else middle[:start]
        last = self._encode_again(middle[end:] + tail) if tail else middle[end:]
        return first + middle[start:end] + last

    def _encode_again(self, tokens: list[int]) -> list[int]:
        return self._vocabulary.encode_exact(b"".join(self._vocabulary.token_bytes[one] for one in tokens))

    def _is_text(self, token: int) -> bool:
        is_known = token < len(self._vocabulary)
        return is_known and token != self.placeholder and bool(self._vocabulary.token_bytes[token])
