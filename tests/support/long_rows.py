"""Making a test's short rows count as long ones."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from fastmm.engine import types
from fastmm.engine.attention import tiles
from fastmm.engine.memory import budgets
from fastmm.engine.scoring import packed_forward
from fastmm.models.layers import gradient_checkpointing
from fastmm.utils import offload


@contextmanager
def as_if_long():
    """On a GPU, rows then run in tiles and one at a time, with their keys on the host. Yield a count of that."""
    seen = Counter()

    def counted(function, name):
        return lambda *args: (seen.update([name]), function(*args))[1]

    settings = {
        tiles: {"LONG_PASS": 4, "TILE": 16, "_tiles": counted(tiles._tiles, "tiles")},
        types: {"to_device": counted(types.to_device, "keys from the host")},
        packed_forward: {"MAX_MASK": 0, "MAX_COPIED_KEYS": 0},
        gradient_checkpointing: {"MIN_OFFLOAD_BYTES": 1},
        offload: {"PINNED_BYTES": 1024},
        budgets: {"KEYS_SHARE": 0},
    }
    with ExitStack() as stack:
        for module, values in settings.items():
            stack.enter_context(patch.multiple(module, **values))
        yield seen
