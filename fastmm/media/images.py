"""Any way of giving an image, to upright RGB pixels."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from fastmm.media.sources import is_file, opened, reading

MIN_SIDE, MAX_ASPECT = 8, 150  # thinner images are padded: Qwen's processors refuse 200 to 1, and others round to 0


def load_image(source: Any) -> Image.Image:
    with reading("image", source):
        if is_file(source):
            with opened(source) as file:
                image: Image.Image = Image.open(file)  # refuses one of too many pixels from its header
                image.load()
        else:
            image = source if isinstance(source, Image.Image) else _from_array(source)
        return _padded(_rgb(ImageOps.exif_transpose(image)))


def shrunk_size(size: tuple[int, int], max_pixels: float) -> tuple[int, int]:
    """`size`, scaled down if need be."""
    scale = min(1.0, math.sqrt(max_pixels / math.prod(size)))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    array = np.asarray(values)
    if array.dtype.kind not in "buif" or not array.size:
        raise TypeError(f"a {type(values).__name__} of this content is no file and no array of numbers")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("it holds NaN or infinite values")
    return array


def _from_array(values: Any) -> Image.Image:
    array = as_array(values)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4):
        raise ValueError(f"its shape is {array.shape}, and not height x width x channels")
    return Image.fromarray(_eight_bit(array))


def _eight_bit(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    low, high = float(array.min()), float(array.max())
    if low >= 0 and high <= 1 and array.dtype.kind in "bf":
        low, high = 0, 1
    elif low >= 0 and high <= 255 and array.dtype != np.uint16:
        low, high = 0, 255
    elif low >= 0 and high <= 65535:
        low, high = 0, 65535
    return ((array.astype(np.float32) - low) * (255 / ((high - low) or 1))).round().astype(np.uint8)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        image = Image.fromarray(_eight_bit(np.asarray(image).astype(np.uint16 if ";16" in image.mode else np.float32)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _padded(image: Image.Image) -> Image.Image:
    least = max(MIN_SIDE, math.ceil(max(image.size) / MAX_ASPECT))
    if min(image.size) >= least:
        return image
    canvas = Image.new("RGB", (max(image.width, least), max(image.height, least)), "white")
    canvas.paste(image)
    return canvas
