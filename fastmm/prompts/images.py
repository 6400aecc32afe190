"""Any way of giving an image, to upright RGB pixels."""

import io
import os
from collections.abc import Mapping
from typing import Any

from PIL import Image
from transformers import image_utils

from fastmm.prompts.messages import RowError


def load_image(source: Any) -> Any:
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    try:
        if isinstance(source, bytes):
            source = Image.open(io.BytesIO(source))
        if isinstance(source, os.PathLike):
            source = os.fspath(source)
        return image_utils.load_image(source) if isinstance(source, (str, Image.Image)) else source
    except (OSError, ValueError) as error:
        raise RowError(f"The image {source!r:.200} cannot be read ({error}). Replace it, or remove the row.") from error
