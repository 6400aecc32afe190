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

from fastmm.media.sizes import TooLarge
from fastmm.utils.errors import RowError

MAX_DOWNLOAD_BYTES = 8 << 30
TIMEOUT_SECONDS = 60
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{256,}=*\s*")
_SECRETS = re.compile(r"(?P<scheme>\w://)(?:[^/\s]*@)?(?P<place>[^?#]*)(?:[?#]\S*)?")
# Pillow raises SyntaxError for a bad header, and the decoders of HEIC and AVIF raise RuntimeError.
_DECODING_ERRORS = (OSError, ValueError, TypeError, SyntaxError, EOFError, RuntimeError, HTTPException, av.FFmpegError)
# PyAV fails on a tag that is not UTF-8 unless it is told otherwise. Releases without the option do not fail.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if hasattr(av.container.Container, "metadata_errors") else {}

# A medium as a row gives it: a path, a URL, bytes, a dict of those, an array, a list or an image.
Source: TypeAlias = Any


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
            return without_secrets(text)
        return f"{text[:40]}..."
    return getattr(source, "filename", None) or f"({type(source).__name__} in memory)"


def without_secrets(text: str) -> str:
    """Return the text with the credentials, query and fragment removed from its URLs, since those may be secret."""
    return _SECRETS.sub(lambda link: link["scheme"] + link["place"], text)


@contextmanager
def reading(kind: str, source: Source) -> Iterator[None]:
    """Turn any failure to fetch or decode `source` into a `RowError` that names the file and the remedy."""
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
    except TooLarge as error:
        raise RowError(f"The {kind} {describe(source)} is too large: {error}") from None
    except _DECODING_ERRORS as error:
        reason = re.sub(r"\?\S+=\S+", "", without_secrets(str(error)))  # it may quote a link's path and query alone
        raise RowError(
            f"The {kind} {describe(source)} cannot be read ({reason}). Replace it with a whole {kind} file."
        ) from (error if reason == str(error) else None)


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


@contextmanager
def opened_container(source: Source) -> Iterator[av.container.InputContainer]:
    """Open an audio or video file. Its tags are not used, so their encoding does not matter."""
    with opened(source) as file, av.open(file, "r", **_ANY_TAGS) as container:
        yield container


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
                    f"{describe(url)} is over the download limit of {MAX_DOWNLOAD_BYTES >> 30} GiB. Give a local path."
                )
        if reply.length:  # the bytes that were announced, and have not come
            raise OSError(f"the download broke off after {file.tell():,} of {file.tell() + reply.length:,} bytes")
    file.seek(0)
    return file
