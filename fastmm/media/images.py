"""Loads an image, however it is given, as upright RGB pixels."""

import math

import numpy as np
import torch
from PIL import Image, ImageOps

from fastmm.media.sources import Source, is_file, opened, reading

MIN_SIDE, MAX_ASPECT = 8, 150  # thinner images are padded: Qwen's processors refuse 200 to 1, and others round to 0


def load_image(source: Source) -> Image.Image:
    """Load a file, a PIL image, an array or a tensor. Any failure is a `RowError` that names the source."""
    with reading("image", source):
        if is_file(source):
            with opened(source) as file:
                image: Image.Image = Image.open(file)  # refuses one of too many pixels from its header
                image.load()
        elif isinstance(source, Image.Image):
            image = source
        else:
            image = _from_array(source)
        return _padded(_rgb(ImageOps.exif_transpose(image)))


def shrunk_size(size: tuple[int, int], max_pixels: float) -> tuple[int, int]:
    """Return `size`, scaled down to an area of `max_pixels` if it is larger."""
    scale = min(1.0, math.sqrt(max_pixels / math.prod(size)))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def as_array(values: Source) -> np.ndarray:
    """Return a tensor, an array or nested lists as an array of finite numbers."""
    if isinstance(values, torch.Tensor):
        if values.is_floating_point():
            values = values.float()  # NumPy has no bfloat16
        values = values.numpy(force=True)
    array = np.asarray(values)
    if array.dtype.kind not in "buif" or not array.size:
        raise TypeError(f"a {type(values).__name__} of this content is no file and no array of numbers")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("it holds NaN or infinite values")
    return array


def _from_array(values: Source) -> Image.Image:
    array = as_array(values)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4):
        raise ValueError(f"its shape is {array.shape}, and not height x width x channels")
    return Image.fromarray(_eight_bit(array))


def _eight_bit(array: np.ndarray) -> np.ndarray:
    """Scale to 0 to 255 from the usual range that holds the values: 0 to 1, 8 bits, 16 bits, or else their own."""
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
        dtype = np.uint16 if ";16" in image.mode else np.float32
        image = Image.fromarray(_eight_bit(np.asarray(image).astype(dtype)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image


def _padded(image: Image.Image) -> Image.Image:
    least = max(MIN_SIDE, math.ceil(max(image.size) / MAX_ASPECT))
    if min(image.size) >= least:
        return image
    canvas = Image.new("RGB", (max(image.width, least), max(image.height, least)), "white")
    canvas.paste(image)
    return canvas
