"""The times of past races, in the cache, so that a later run chooses the same kernels without timing them again."""

import hashlib
import json
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import torch

from fastmm.utils import gpu
from fastmm.utils.files import cache_path, write_to_cache

Seconds = dict[str, float]  # by contender


def recall(device: torch.device) -> dict[str, Seconds]:
    """Return each race that was run on this kind of card, with these versions."""
    try:
        return json.loads(path(device).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


def store(device: torch.device, race: str, seconds: Seconds) -> None:
    """Add a race."""
    write_to_cache(path(device), json.dumps({**recall(device), race: seconds}, indent=1))


def path(device: torch.device) -> Path:
    """Return the file for this card, these libraries and this source of the kernels."""
    digest = hashlib.sha256(gpu.card(device).name.encode() + _software())
    return cache_path(f"kernels_{digest.hexdigest()[:16]}.json")


@cache
def _software() -> bytes:
    versions = [installed.version for name in ("triton", "bitsandbytes") for installed in distributions(name=name)]
    sources = [source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py"))]
    return b" ".join([torch.__version__.encode(), *map(str.encode, versions), *sources])
