"""The folder in which fastmm keeps what it can make again: the rewritten source, and the kernels' timings."""

import os
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from fastmm.utils.logging import warn_once


def cache_path(name: str) -> Path:
    """Return the path of a file in the cache."""
    folder = Path(os.environ.get("FASTMM_CACHE_DIR") or user_cache_path("fastmm"))
    return folder.expanduser().absolute() / name


def write_to_cache(path: Path, text: str) -> bool:
    """Write a file whole or not at all, and say whether it was written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
    except OSError as error:
        warn_once(
            f"{path.parent} cannot be written ({error.strerror}), so the cache is in memory. FASTMM_CACHE_DIR moves it."
        )
        return False
    return True
