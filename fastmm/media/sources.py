"""Opens the file that a row points at, be it a path, a URL, a data URI or bytes."""

import base64
import io
import os
import re
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from http.client import HTTPException
from typing import IO, Any, TypeAlias

import av
import fsspec
from PIL import Image

from fastmm.errors import RowError

MAX_DOWNLOAD_BYTES = 8 << 30
TIMEOUT_SECONDS = 60
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{256,}=*\s*")

Source: TypeAlias = (
    Any  # a medium as a row gives it: a path, a URL, bytes, a dict of those, an array, a list or an image
)


def is_file(source: Source) -> bool:
    """Return whether `source` holds or names an encoded file, as opposed to pixels or samples."""
    if isinstance(source, Mapping):
        return "array" not in source and _inner(source) is not None
    return isinstance(source, (str, os.PathLike, bytes, bytearray))


def is_path(source: str) -> bool:
    """Return whether a string is a local path, and not a URL, a data URI or base64."""
    return "://" not in source and not source.startswith("data:") and not _BASE64.fullmatch(source)


def describe(source: Source) -> str:
    """Return a short name for the source, for use in messages."""
    if isinstance(source, Mapping):
        source = source.get("path") or _inner(source) or source
    if isinstance(source, (str, os.PathLike)):
        text = os.fspath(source)
        if is_path(text) or "://" in text:
            return text
        return f"{text[:40]}..."
    return getattr(source, "filename", None) or f"({type(source).__name__} in memory)"


@contextmanager
def reading(kind: str, source: Source) -> Iterator[None]:
    """Name the file, and the remedy, in any failure to fetch or decode it."""
    try:
        yield
    except RowError:
        raise
    except FileNotFoundError:
        raise RowError(
            f"The {kind} {describe(source)} does not exist. Correct the path. A relative one starts at the data "
            "file if the rows come from fastmm.load_data, and otherwise at the working directory."
        ) from None
    except Image.DecompressionBombError as error:
        raise RowError(
            f"The {kind} {describe(source)} is too large: {error} Scale it down, or raise PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except (OSError, ValueError, TypeError, SyntaxError, EOFError, HTTPException, av.FFmpegError) as error:
        raise RowError(
            f"The {kind} {describe(source)} cannot be read ({error}). Replace it with a whole {kind} file."
        ) from error


@contextmanager
def opened(source: Source) -> Iterator[IO[bytes]]:
    """Open the source as a seekable binary file. A download goes to a temporary file."""
    if isinstance(source, Mapping):
        source = _inner(source)
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    with ExitStack() as stack:
        if not isinstance(source, str):
            yield io.BytesIO(source)
        elif source.startswith(("http://", "https://")):
            yield _download(source, stack.enter_context(tempfile.TemporaryFile()))
        elif "://" in source:  # file://, hf://, s3://, zip://...
            yield stack.enter_context(fsspec.open(source, "rb"))
        elif is_path(source) or os.path.exists(source):
            yield stack.enter_context(open(os.path.expanduser(source), "rb"))
        else:
            yield io.BytesIO(base64.b64decode(source.rpartition(",")[2]))


def _inner(source: Mapping[str, object]) -> Source:
    """Return the file that a dict such as `{"bytes": ..., "path": ...}` holds or names, or None."""
    for key in ("bytes", "path", "url", "image", "video", "audio"):
        if isinstance(source.get(key), (str, bytes, os.PathLike)):
            return source[key]
    return None


def _download(url: str, file: IO[bytes]) -> IO[bytes]:
    request = urllib.request.Request(url, headers={"User-Agent": "fastmm"})
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
        for chunk in iter(lambda: reply.read(1 << 20), b""):
            file.write(chunk)
            if file.tell() > MAX_DOWNLOAD_BYTES:
                raise RowError(
                    f"{url} is over the download limit of {MAX_DOWNLOAD_BYTES >> 30} GiB. Give a local path."
                )
    file.seek(0)
    return file
