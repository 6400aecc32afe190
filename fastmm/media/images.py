"""Loads an image, however it is given, as upright RGB pixels of the size that is wanted."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from pillow_heif import HeifImageFile, is_supported, register_heif_opener

from fastmm.media.arrays import from_array, rgb
from fastmm.media.sizes import Size, checked, padded
from fastmm.media.sources import Source, is_file, opened, opened_container, reading
from fastmm.utils import patching

_UPRIGHT, _ON_ITS_SIDE = 1, (5, 6, 7, 8)  # EXIF orientations


def _register_heif() -> patching.Undo:
    tables: list[dict[str, Any]] = [Image.OPEN, Image.SAVE, Image.SAVE_ALL, Image.MIME, Image.EXTENSION]
    known = [set(table) for table in tables]
    register_heif_opener()
    added = [(table, key) for table, keys in zip(tables, known, strict=True) for key in table.keys() - keys]

    def unregister() -> None:
        for table, key in added:
            del table[key]
        Image.ID[:] = [name for name in Image.ID if name in Image.OPEN]

    return unregister


patching.change("PIL.Image's formats", "Let Pillow, and so an image column of datasets, open HEIC.", _register_heif)


def load_image(
    source: Source,
    resized: Callable[[Size], Size] = lambda size: size,
    resample: Image.Resampling = Image.Resampling.BICUBIC,
) -> Image.Image:
    """Load a file, a PIL image, an array or a tensor. Any failure is a `RowError` that names the source.

    `resized` maps the image's own size to the size to return.
    """
    is_unread = isinstance(source, ImageFile.ImageFile) and source.tile and source.tell() == 0
    if is_unread and os.path.isfile(source.filename):
        source = source.filename  # reading it would leave its pixels in the user's dataset for the rest of the run
    with reading("image", source):
        if is_file(source):
            with opened(source) as file:
                image = _decode(file)
        else:
            image = source if isinstance(source, Image.Image) else from_array(source)
            checked(image.size)
            image.load()

        if _orientation(image) != _UPRIGHT:
            image = ImageOps.exif_transpose(image)
        image = rgb(image)
        size = padded(image.size)
        if size != image.size:
            canvas = Image.new("RGB", size, "white")
            canvas.paste(image)
            image = canvas
        wanted = checked(resized(size))
        return image if wanted == image.size else image.resize(wanted, resample)


def image_size(source: Source) -> Size:
    """Return the width and height of the upright image. Of a file, only the header is read."""
    with reading("image", source), ExitStack() as files:
        if is_file(source):
            source = _open(files.enter_context(opened(source)))
        image = source if isinstance(source, Image.Image) else from_array(source)
        width, height = image.size
        is_turned = _orientation(image) in _ON_ITS_SIDE and image.format != "TIFF"  # Pillow gives that size upright
        return padded((height, width) if is_turned else (width, height))


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, _UPRIGHT)


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    """Return `Image.open(file)`, also for a HEIC file while fastmm's patches are off."""
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        file.seek(0)
        if not is_supported(file):
            raise
        return HeifImageFile(file)


def _decode(file: IO[bytes]) -> Image.Image:
    image = _open(file)
    checked(image.size)
    has_deep_colour = image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in image.tile)
    image.load()
    if has_deep_colour and image.format in ("PNG", "TIFF") and np.asarray(image)[..., :3].max() < 64:
        return _with_low_bits(file, image)
    return image


def _with_low_bits(file: IO[bytes], image: Image.Image) -> Image.Image:
    """Decode a 16-bit colour image with PyAV. Pillow keeps the top 8 bits, which are nearly empty in a 12-bit scan."""
    file.seek(0)
    with opened_container(file.read()) as container:
        frame = next(container.decode(video=0))
    deep = from_array(VideoReformatter().reformat(frame, format="rgba64le", threads=1).to_ndarray())
    deep.info = image.info
    return deep
