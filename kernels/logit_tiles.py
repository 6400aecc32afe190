"""The forward and backward of an online softmax over one tile of logits.

A tile is `(rows, columns)` of the head's raw output. `targets` are relative to the tile's first column, so a target
outside `[0, columns)` lies in another tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastmm.kernels.autotune import Arguments, is_close, kernel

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

    def row_sums(self, raw: Tensor) -> Tensor:
        """Return the sum of each row's logits."""
        if self.softcap is None:  # the map is linear, so no mapped copy of the tile is needed
            return self(raw.sum(1, dtype=torch.promote_types(raw.dtype, torch.float32)))
        return self(raw).sum(1)

    def slope(self, logits: Tensor) -> Tensor | float:
        """Return the derivative of the map, at the points that it takes to `logits`."""
        if self.softcap is None:
            return self.scale / self.temperature
        return (1 - (logits * (self.temperature / self.softcap)).square_()) * (self.scale / self.temperature)


def empty_softmax(rows: Tensor) -> Tensor:
    """Return the state of an online softmax for each of `rows`, before any tile is added."""
    running = rows.new_zeros(len(rows), 4, dtype=torch.promote_types(rows.dtype, torch.float32))
    running[:, 0] = FLOOR
    return running


def _has_each_column_right(args: Arguments, found: Sequence[Tensor]) -> bool:
    """Compare each column of the state apart, since the mass is much the largest and would hide another's error."""
    tile, targets, running, transform = args
    expected = running.clone()
    accumulate.reference(tile, targets, expected, transform)
    return all(is_close(ours, theirs, 1e-4) for ours, theirs in zip(found[0].T, expected.T, strict=True))


@kernel("log-prob", changes=["running"], per_token=["tile", "targets", "running"], verify=_has_each_column_right)
def accumulate(tile: Tensor, targets: Tensor, running: Tensor, transform: LogitTransform) -> None:
    """Add a tile to `running`, the `(rows, 4)` state of an online softmax.

    With z a row's logits so far, its columns are: the peak m, the mass `sum(exp(z - m))`, the moment
    `sum(exp(z - m) * (z - m))`, and the target's logit.
    """
    peak, mass, moment, chosen = running.unbind(1)
    logits = transform(tile).clamp_(min=FLOOR)
    in_tile, column = locate(targets, tile)
    chosen.copy_(torch.where(in_tile, logits.gather(1, column)[:, 0], chosen))

    new_peak = torch.maximum(peak, logits.amax(1))
    drop = peak - new_peak
    logits -= new_peak[:, None]
    weights = logits.exp()
    moment.copy_(drop.exp() * (moment + drop * mass) + logits.mul_(weights).sum(1))
    mass.copy_(drop.exp() * mass + weights.sum(1))
    peak.copy_(new_peak)


@kernel("log-prob's backward", changes=["tile"], per_token=["tile", "targets", "totals"])
def differentiate(tile: Tensor, targets: Tensor, totals: Tensor, transform: LogitTransform) -> None:
    """Overwrite a tile with its gradient.

    The columns of `totals`, `(rows, 4)`, are the log-sum-exp, the entropy H, and the gradients that arrive at the
    log-prob and at H. With p the softmax, d log-prob / dz = onehot - p, and dH / dz = -p (log p + H).
    """
    normaliser, entropy, grad_logp, grad_entropy = totals[:, :, None].unbind(1)
    logits = transform(tile).clamp_(min=FLOOR)
    slope = transform.slope(logits)
    logp = logits.sub_(normaliser)
    grad = logp.exp().mul_(logp.add_(entropy).mul_(-grad_entropy).sub_(grad_logp))
    in_tile, column = locate(targets, tile)
    grad.scatter_add_(1, column, grad_logp * in_tile[:, None])
    tile.copy_(grad.mul_(slope))


def locate(targets: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each target is in this tile, and a column that is safe to index either way."""
    column = targets.clamp(0, tile.shape[1] - 1)
    return column == targets, column[:, None]
