"""The folder that holds the rewritten source, so that tracebacks and debuggers can show it. It is disposable."""

import hashlib
import linecache
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from fastmm.notices import warn_once


def cached_source(stem: str, ingredients: list[str], make: Callable[[], str]) -> tuple[str, str]:
    """The file name and text of what `make` returns. It is called unless a whole, current file is there."""
    key = _digest(sys.version, *ingredients)
    folder = Path(os.environ.get("FASTMM_CACHE_DIR") or user_cache_path("fastmm")).expanduser().absolute()
    path = folder / f"{stem}_{key[:16]}.py"
    with suppress(OSError, UnicodeDecodeError):
        text = path.read_text(encoding="utf-8")
        if text == _sealed(key, text.partition("\n")[2]):
            return str(path), text

    text = _sealed(key, make())
    try:
        _write_atomically(path, text)
    except OSError as error:
        warn_once(
            f"{folder} cannot be written ({error.strerror}), so the cache is in memory. FASTMM_CACHE_DIR moves it."
        )
        name = f"<fastmm>/{path.name}"
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        return name, text
    return str(path), text


def _sealed(key: str, body: str) -> str:
    return f"# Rewritten by fastmm from the installed source. Edits are undone. Seal: {_digest(key, body)}\n{body}"


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
