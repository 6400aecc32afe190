"""The rewritten source, kept in a file so that tracebacks and debuggers can show it. The file is disposable."""

import hashlib
import linecache
import sys
from collections.abc import Callable
from contextlib import suppress

from fastmm.utils.files import cache_path, write_to_cache


def cached_source(stem: str, ingredients: list[str], make: Callable[[], str]) -> tuple[str, str]:
    """The file name and text of what `make` returns. It is called unless a whole, current file is there."""
    key = _digest(sys.version, *ingredients)
    path = cache_path(f"{stem}_{key[:16]}.py")
    with suppress(OSError, UnicodeDecodeError):
        text = path.read_text(encoding="utf-8")
        if text == _sealed(key, text.partition("\n")[2]):
            return str(path), text

    text = _sealed(key, make())
    if not write_to_cache(path, text):
        name = f"<fastmm>/{path.name}"
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        return name, text
    return str(path), text


def _sealed(key: str, body: str) -> str:
    return f"# Rewritten by fastmm from the installed source. Edits are undone. Seal: {_digest(key, body)}\n{body}"


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()
