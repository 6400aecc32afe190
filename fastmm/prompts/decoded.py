"""A content part together with its decoded medium."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from PIL.Image import Image

from fastmm.data.messages import Conversation, replace_media
from fastmm.data.parts import Part
from fastmm.data.placement import Notes
from fastmm.media.audio import Sound
from fastmm.media.sizes import Size
from fastmm.media.video import Clip

Medium: TypeAlias = Image | Clip | Sound


class Decoded(dict[str, Any]):
    """A part as the row gave it, with its decoded medium and the warnings from decoding it as attributes."""

    def __init__(self, part: Part, medium: Medium, notes: Notes) -> None:
        super().__init__(part)
        self.medium = medium
        self.notes = notes

    @property
    def array(self) -> Image | np.ndarray:
        """The image, frames or samples, as a processor takes them."""
        if isinstance(self.medium, Clip):
            return self.medium.frames
        if isinstance(self.medium, Sound):
            return self.medium.samples
        return self.medium

    @cached_property
    def size(self) -> Size:
        """The width and height of the image or the frames that a processor is given."""
        assert not isinstance(self.medium, Sound)
        return self.medium.size

    def release(self) -> None:
        """Free the data that only the processor needs."""

    def __deepcopy__(self, memo: dict[int, object]) -> "Decoded":
        """Return the same object, so that the copies that TRL makes of a prompt share its media."""
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as the plain part, without the medium."""
        return dict, (dict(self),)


class LargeImage(Decoded):
    """An image whose `medium` is a small copy. The full image is kept until `release`, and reloaded after that."""

    def __init__(self, part: Part, whole: Image, small: Image, load: Callable[[], Image], notes: Notes) -> None:
        super().__init__(part, small, notes)
        self._whole: Image | None = whole
        self.size = whole.size
        self._load = load

    @property
    def array(self) -> Image:
        return self._whole or self._load()

    def release(self) -> None:
        self._whole = None


def clips_of(parts: Iterable[Decoded]) -> list[Clip]:
    """Return the videos among `parts`, in order."""
    return [part.medium for part in parts if isinstance(part.medium, Clip)]


def with_arrays(messages: Conversation, parts: Sequence[Decoded]) -> Conversation:
    """Return `messages` as a processor takes them, with the pixels and samples of `parts` in place of their media."""
    return replace_media(messages, ({"type": part["type"], part["type"]: part.array} for part in parts))
