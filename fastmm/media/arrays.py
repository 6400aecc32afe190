"""Turns arrays of numbers, and images of any mode and depth, into 8-bit RGB."""

import numpy as np
import torch
from PIL import Image

from fastmm.media.sizes import checked
from fastmm.media.sources import Source

_DEPTHS = (8, 10, 12, 14, 16)  # scanners and cameras store all of these in 16 bits, without saying which
_BRIGHTEST_UNIT_FLOAT = 16  # floats meant for 0 to 1 overshoot after a resize, and in HDR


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


def from_array(values: Source) -> Image.Image:
    """Return the image that an array holds, with its channels first or last."""
    array = as_array(values)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4):
        raise ValueError(f"its shape is {array.shape}, and not height x width x channels")
    checked((array.shape[1], array.shape[0]))
    if array.ndim == 3 and array.shape[2] in (2, 4):  # opacity has a range of its own
        return Image.fromarray(np.dstack([_eight_bit(array[..., :-1]), _eight_bit(array[..., -1])]))
    return Image.fromarray(_eight_bit(array))


def rgb(image: Image.Image) -> Image.Image:
    """Return the image in RGB, with any transparency on white."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        image = from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    low, high = _range(array)
    return ((array.astype(np.float32) - low) * (255 / ((high - low) or 1))).round().astype(np.uint8)


def _range(array: np.ndarray) -> tuple[float, float]:
    """Return the narrowest usual range that holds the values: 0 to 1, or that of a bit depth, or else their own."""
    low, high = float(array.min()), float(array.max())
    if low < 0:
        return low, high
    if array.dtype.kind in "bf" and high < _BRIGHTEST_UNIT_FLOAT:
        return 0, max(1, high)
    for bits in _DEPTHS:
        if high < 2**bits:
            return 0, 2**bits - 1
    return low, high
