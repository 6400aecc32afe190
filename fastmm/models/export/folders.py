"""Replacing what a folder holds, so that a full disk or a kill leaves the earlier contents whole."""

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(folder: Path, outdated: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` if the block succeeds.

    Entries of `folder` that were not written anew are carried over, unless they match a pattern in `outdated`.
    """
    folder = folder.expanduser().resolve()
    if Path.cwd().is_relative_to(folder) or os.path.ismount(folder) or folder.is_file():
        raise ValueError(
            f"{folder} cannot be replaced in one step. Save into a new folder, such as {folder / 'model'}."
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.saving-", dir=folder.parent) as scratch:
        draft = Path(scratch, "new")
        draft.mkdir()
        yield draft
        for file in (entry for entry in draft.rglob("*") if entry.is_file()):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if not folder.exists():
            draft.rename(folder)
            return
        dropped = {entry.name for entry in draft.iterdir()} | {
            old.name for name in outdated for old in folder.glob(name)
        }
        shutil.copytree(
            folder,
            draft,
            symlinks=True,
            ignore=lambda where, _: dropped if Path(where) == folder else (),
            copy_function=_link,
            dirs_exist_ok=True,
        )
        _swap(draft, folder)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Google Drive, for one, has no hard links
        shutil.copy2(source, target)


def _swap(new: Path, old: Path) -> None:
    at_working_directory, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename and rename(at_working_directory, bytes(new), at_working_directory, bytes(old), exchange) == 0:
        return
    earlier = old.with_name(f"{new.parent.name.lstrip('.')}.earlier")  # beside it, where a kill leaves it to be found
    old.rename(earlier)
    new.rename(old)
    shutil.rmtree(earlier)
