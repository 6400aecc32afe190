"""Making a trainer's present arguments hold in a resumed run, where transformers would take the checkpoint's."""

import inspect
import json
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer

from fastmm.patches.trainer.recovery import output_dir
from fastmm.utils.logging import logger
from fastmm.utils.scoped import override_attr

_OPTIMIZER_ARGUMENTS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_HYPERPARAMETERS = ("weight_decay", "betas", "eps")  # of a parameter group
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")  # of a parameter group, which its scheduler sets


@contextmanager
def following_arguments(trainer: Trainer) -> Iterator[None]:
    """Within one call of `train`, the optimizer, the schedule and the intervals are those of `trainer.args`."""
    arguments = [getattr(trainer.args, name) for name in _OPTIMIZER_ARGUMENTS]
    built_with = getattr(trainer.optimizer, "fastmm_arguments", None)  # a user's own optimizer has none
    is_trainers_own = trainer.optimizer is None or built_with is not None
    if is_trainers_own and built_with != arguments:  # transformers would keep the one of the last call
        trainer.optimizer = None

    load, run_loop = trainer._load_optimizer_and_scheduler, trainer._inner_training_loop

    def load_optimizer_and_scheduler(checkpoint: str | None) -> None:
        if checkpoint is not None:
            _load_with_own_settings(trainer, lambda: load(checkpoint))

    def inner_training_loop(batch_size: int, **options: object) -> object:
        """Use the arguments' batch size. transformers 4 passes the checkpoint's."""
        return run_loop(batch_size if trainer.args.auto_find_batch_size else trainer.args.train_batch_size, **options)

    try:
        with (
            override_attr(trainer, "_load_optimizer_and_scheduler", load_optimizer_and_scheduler),
            override_attr(trainer, "_inner_training_loop", inner_training_loop),
        ):
            yield
    finally:
        if is_trainers_own and trainer.optimizer is not None:
            trainer.optimizer.fastmm_arguments = arguments


def update_state(trainer: Trainer, checkpoint: Path) -> None:
    """Put the arguments' intervals, and the best checkpoint by their metric, into a state that has just been loaded."""
    state, args = trainer.state, trainer.args
    state.compute_steps(args, state.max_steps)
    state.train_batch_size = trainer._train_batch_size
    if not args.metric_for_best_model:
        return

    # The stored best may be of another metric, and its path is the one that the folder had before it was moved.
    metric = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
    scored = []
    for log in json.loads((checkpoint / output_dir.STATE).read_bytes())["log_history"]:
        saved = output_dir.checkpoint_of(checkpoint.parent, log["step"])
        if log.get(metric) is not None and math.isfinite(log[metric]) and output_dir.fault_of(saved) is None:
            scored.append((log[metric], log["step"], str(saved)))
    best = (max if args.greater_is_better else min)(scored, key=lambda entry: entry[0], default=None)
    if best is not None or args.load_best_model_at_end:
        state.best_metric, state.best_global_step, state.best_model_checkpoint = best or (None, None, None)


def _load_with_own_settings(trainer: Trainer, load: Callable[[], None]) -> None:
    """Take the moments and the number of steps from the checkpoint, and the hyperparameters from the new optimizer."""
    scheduler = trainer.lr_scheduler
    fresh_groups = [{"initial_lr": group["lr"], **group} for group in trainer.optimizer.param_groups]
    fresh_schedule = scheduler.state_dict()
    load()
    groups = list(zip(trainer.optimizer.param_groups, fresh_groups, strict=True))
    rates = [(group.get("initial_lr", fresh["initial_lr"]), fresh["initial_lr"]) for group, fresh in groups]
    changed = next(((old, new) for old, new in rates if old != new), None)
    if changed:
        logger.info(f"The learning rate is now {changed[1]:g}, where the checkpoint had {changed[0]:g}.")

    for group, fresh in groups:
        _copy(_HYPERPARAMETERS, fresh, group)
    follows_metric = "metrics" in inspect.signature(scheduler.step).parameters
    if not follows_metric and fresh_schedule.get("last_epoch") == 0 and (changed or isinstance(scheduler, LambdaLR)):
        steps = scheduler.last_epoch
        scheduler.load_state_dict(fresh_schedule)
        for group, fresh in groups:
            _copy(_RATES, fresh, group)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch expects the optimizer to step in between
            for _ in range(steps):
                scheduler.step()
        return
    for (group, _), (old, new) in zip(groups, rates, strict=True):
        if old != new:
            group.update(initial_lr=new, lr=group["lr"] * new / old if old else new)


def _copy(names: tuple[str, ...], source: dict[str, Any], target: dict[str, Any]) -> None:
    target.update({name: source[name] for name in names if name in source})
