"""Making an evaluation's metrics means over its rows. TRL averages each batch's mean, however few rows it has."""

from collections.abc import Callable

from torch import Tensor

from fastmm.patches.online.adapter import TrlAdapter
from fastmm.patches.online.state import RunState

Prediction = tuple[Tensor, None, None]  # what `prediction_step` returns: the loss, and no logits or labels


def counting_each_row(run: RunState, evaluate_batch: Callable[[], Prediction]) -> Prediction:
    """Have what TRL logs for one batch count once for each of the batch's rows."""
    metrics = run.trl.evaluation_metrics
    earlier = {name: len(values) for name, values in metrics.items()}
    run.rewards = None
    prediction = evaluate_batch()
    if run.rewards is None:  # a subclass has made the rollout
        return prediction

    metrics["loss"].append(run.trl.accelerator.gather(prediction[0]).mean().item())
    rewards = _without_padding(run.trl, run.rewards)
    by_row = _rewards_by_row(run.trl, rewards)
    for name, values in list(metrics.items()):
        start = earlier.get(name, 0)
        values[start:] = by_row.get(name, values[start:] * len(rewards))
        if not values:
            del metrics[name]
    return prediction


def _without_padding(trl: TrlAdapter, rewards: Tensor) -> Tensor:
    """With several processes, accelerate fills the last batch up with rows from the first."""
    loader = trl.accelerator.gradient_state
    if trl.accelerator.num_processes == 1 or not loader.end_of_dataloader or loader.remainder <= 0:
        return rewards
    rows = loader.remainder * trl.evaluation_group_size % len(rewards)  # its remainder counts each prompt once
    return rewards[: rows or None]


def _rewards_by_row(trl: TrlAdapter, rewards: Tensor) -> dict[str, list[float]]:
    """`rewards` is `(rows, reward functions)`. A row counts only for the functions that apply to it."""
    applies = ~rewards.isnan()
    totals = (rewards * trl.reward_weights.to(rewards.device)).nansum(1)
    by_row = {"reward": totals[applies.any(1)].tolist()}
    for column, name in enumerate(trl.reward_names):
        by_row.setdefault(f"rewards/{name}/mean", []).extend(rewards[applies[:, column], column].tolist())
    return by_row
