"""The forward and backward of an online softmax over one tile of logits, in PyTorch.

This is the CPU path, and the reference implementation for `logit_tiles_triton`.

A tile is `(rows, columns)` of the head's raw output. `targets` are relative to the tile's first column, so a target
outside `[0, columns)` lies in another tile.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

FLOOR = -1e30  # stands in for a logit of -inf, so that probability x logit is 0 and not NaN


@dataclass(frozen=True)
class LogitTransform:
    """The map from the head's output x to the sampled logit: `softcap * tanh(scale * x / softcap) / temperature`."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def __call__(self, raw: Tensor) -> Tensor:
        raw = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.softcap is None:
            return raw * (self.scale / self.temperature)
        return torch.tanh(raw * (self.scale / self.softcap)) * (self.softcap / self.temperature)


def accumulate(tile: Tensor, targets: Tensor, running: Tensor, transform: LogitTransform) -> None:
    """Add a tile to `running`, the `(rows, 4)` state of an online softmax.

    With z a row's logits so far, its columns are: the peak m, the mass `sum(exp(z - m))`, the moment
    `sum(exp(z - m) * (z - m))`, and the target's logit.
    """
    peak, mass, moment, chosen = running.unbind(1)
    logits = transform(tile).clamp_(min=FLOOR)
    in_tile, column = _locate(targets, tile)
    chosen.copy_(torch.where(in_tile, logits.gather(1, column)[:, 0], chosen))

    new_peak = torch.maximum(peak, logits.amax(1))
    drop = peak - new_peak
    logits -= new_peak[:, None]
    weights = logits.exp()
    moment.copy_(drop.exp() * (moment + drop * mass) + logits.mul_(weights).sum(1))
    mass.copy_(drop.exp() * mass + weights.sum(1))
    peak.copy_(new_peak)


def differentiate(tile: Tensor, targets: Tensor, totals: Tensor, transform: LogitTransform) -> None:
    """Overwrite a tile with its gradient.

    The columns of `totals`, `(rows, 4)`, are the log-sum-exp, the entropy H, and the gradients that arrive at the
    log-prob and at H. With p the softmax, d log-prob / dz = onehot - p, and dH / dz = -p (log p + H).
    """
    normaliser, entropy, grad_logp, grad_entropy = totals[:, :, None].unbind(1)
    logits = transform(tile).clamp_(min=FLOOR)
    slope: Tensor | float = transform.scale / transform.temperature
    if transform.softcap is not None:
        slope = slope * (1 - (logits * (transform.temperature / transform.softcap)).square_())

    logp = logits.sub_(normaliser)
    grad = logp.exp().mul_(logp.add_(entropy).mul_(-grad_entropy).sub_(grad_logp))
    in_tile, column = _locate(targets, tile)
    grad.scatter_add_(1, column, grad_logp * in_tile[:, None])
    tile.copy_(grad.mul_(slope))


def _locate(targets: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each target is in this tile, and a column that is safe to index either way."""
    column = targets.clamp(0, tile.shape[1] - 1)
    return column == targets, column[:, None]
