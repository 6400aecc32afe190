"""`fingerprint`: a number that equal cells or rows have in every process, unlike `hash`."""

import zlib
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image


def fingerprint(value: object, start: int = 0) -> int:
    """A checksum of a value's content. A file counts by its name, and an object of an unknown class by that class."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, (list, tuple)):
        for item in value:
            start = fingerprint(item, start)
        return fingerprint(len(value), start)
    if isinstance(value, Image.Image):
        value = getattr(value, "filename", "") or _pixels(value)
    elif isinstance(value, torch.Tensor):
        value = value.detach().float().cpu().numpy().tobytes()
    elif isinstance(value, np.ndarray):
        return fingerprint(value.tolist() if value.dtype.kind == "O" else value.tobytes(), start)
    if isinstance(value, bytes):
        return zlib.crc32(value, start)
    is_plain = isinstance(value, (str, int, float, np.generic)) or hasattr(value, "__fspath__")
    return zlib.crc32(ascii(value if is_plain else type(value)).encode(), start)


def _pixels(image: Image.Image) -> bytes:
    try:
        return image.tobytes()
    except (OSError, SyntaxError):  # reported when its row is read
        return b""
