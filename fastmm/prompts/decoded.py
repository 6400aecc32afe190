"""A content part together with its decoded medium."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from fastmm.data.messages import Conversation
from fastmm.data.parts import Part
from fastmm.media.audio import Sound
from fastmm.media.sizes import Size
from fastmm.media.video import Clip

Medium: TypeAlias = Image.Image | Clip | Sound


class Decoded(dict[str, Any]):
    """A part as the row gave it, which also holds its decoded medium and the notices that decoding gave rise to."""

    def __init__(self, part: Part, medium: Medium, notes: Mapping[str, str]) -> None:
        super().__init__(part)
        self.medium = medium
        self.notes = notes  # topic -> message

    @property
    def array(self) -> Image.Image | np.ndarray:
        """The image, frames or samples, as a processor takes them."""
        if isinstance(self.medium, Clip):
            return self.medium.frames
        if isinstance(self.medium, Sound):
            return self.medium.samples
        return self.medium

    @property
    def size(self) -> Size:
        """The width and height of the image or the frames that a processor is given."""
        assert not isinstance(self.medium, Sound)
        return self.medium.size

    def release(self) -> None:
        """Let go of whatever only the processor needs."""

    def __deepcopy__(self, memo: dict[int, object]) -> "Decoded":
        """TRL copies prompts, and the copies share the medium."""
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as the plain part, without the medium."""
        return dict, (dict(self),)


class LargeImage(Decoded):
    """An image whose `medium` is a small copy. Its own pixels are kept only until the processor has had them."""

    def __init__(
        self,
        part: Part,
        whole: Image.Image,
        small: Image.Image,
        load: Callable[[], Image.Image],
        notes: Mapping[str, str],
    ) -> None:
        super().__init__(part, small, notes)
        self._whole: Image.Image | None = whole
        self._size = whole.size
        self._load = load

    @property
    def array(self) -> Image.Image:
        return self._whole or self._load()

    @property
    def size(self) -> Size:
        return self._size

    def release(self) -> None:
        self._whole = None


def clips_of(parts: Iterable[Decoded]) -> list[Clip]:
    """Return the videos among `parts`, in order."""
    return [part.medium for part in parts if isinstance(part.medium, Clip)]


def with_arrays(messages: Conversation, parts: Sequence[Decoded]) -> Conversation:
    """Return `messages` as a processor takes them, with the pixels and samples of `parts` in place of their media."""
    remaining = iter(parts)
    result = []
    for message in messages:
        if not isinstance(message.get("content"), list):
            result.append(message)
            continue
        content = []
        for part in message["content"]:
            if isinstance(part, Decoded):
                medium = next(remaining)
                content.append({"type": medium["type"], medium["type"]: medium.array})
            else:
                content.append(part)
        result.append({**message, "content": content})
    return result
