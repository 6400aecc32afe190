"""Running a long row through an MLP or a recurrent layer a tile of tokens at a time.

These hold several times more for each token than the rest of a layer. In tiles they hold only their input, and the
backward computes each tile again when it comes to it.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastmm.engine.attention.recurrent import RecurrentForward, StateCache

LONG_PASS = 8192  # tokens. A shorter pass is not tiled, and completions are packed in passes of up to this many
TILE = 4096  # tokens, which keep any GPU busy

_LAST_PRODUCTS = ("down_proj", "fc2", "w2", "dense_4h_to_h", "c_proj", "output_linear")
Result = TypeVar("Result")


def is_long(tokens: int) -> bool:
    """Whether a pass of this many tokens runs in tiles."""
    return tokens > LONG_PASS


def dense_mlps(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Find the MLPs among a decoder's modules. A mixture of experts is left out, since its router sees each call."""
    mlps = [child for module in modules for name, child in module.named_children() if name in ("mlp", "feed_forward")]
    return [mlp for mlp in mlps if not mlp._modules.keys().isdisjoint(_LAST_PRODUCTS) and not hasattr(mlp, "experts")]


def tiled_mlp(forward: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The replacement for an MLP's `forward`, which takes `(rows, tokens, width)`."""
    if args or kwargs or hidden.ndim != 3:
        return forward(hidden, *args, **kwargs)
    return torch.cat([recomputed(forward, tile) for tile in _tiles(hidden)], 1)


def tiled_recurrence(forward: RecurrentForward, hidden: Tensor, states: StateCache) -> Tensor:
    """Run a recurrent layer, with each tile starting from the states that the one before has left."""
    if not is_long(hidden.shape[1]):
        return forward(hidden, states)

    def run(tile: Tensor, names: list[str], *before: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        after: dict[str, Tensor] = {}
        return forward(tile, StateCache(dict(zip(names, before, strict=True)), after)), after

    outputs, carried = [], states.before
    for tile in _tiles(hidden):
        output, carried = recomputed(run, tile, list(carried), *carried.values())
        outputs.append(output)
    states.after.update(carried)
    return torch.cat(outputs, 1)


def recomputed(function: Callable[..., Result], *args: object) -> Result:
    """Call a function so that autograd keeps only its arguments."""
    if torch.is_grad_enabled():
        return checkpoint(function, *args, use_reentrant=False)
    return function(*args)


def _tiles(hidden: Tensor) -> tuple[Tensor, ...]:
    """Cut evenly, since a recurrent layer would take a last tile of one token for decoding."""
    tokens = hidden.shape[1]
    count = -(-tokens // TILE)
    return hidden.split([(tokens + number) // count for number in range(count)], 1)
