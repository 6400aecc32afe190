"""The callback that runs at the start and the end of a run and of each optimizer step."""

from functools import wraps
from types import MethodType

from torch.optim import Optimizer
from transformers import TrainerCallback

from fastmm.patches.trainer.failures import failing_together
from fastmm.patches.trainer.state import Run
from fastmm.training.engines import release_decoding_memory
from fastmm.utils import phases
from fastmm.utils.finite import NotFinite, require_finite_weights


class StepCallback(TrainerCallback):
    """Refuses damaged weights, frees the prefills before each optimizer step, and times each phase."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._optimizer: Optimizer | None = None

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        run = self._run
        with failing_together(NotFinite):
            require_finite_weights(run.policy.structure.base)
        run.end_policy_pass()  # an interrupted run may have left prompts prefilled
        optimizer = run.trl.optimizer
        if optimizer is not self._optimizer:
            self._optimizer = optimizer
            step = run.policy.phases.running(phases.OPTIMIZER)(optimizer.step)
            # The scheduler of a later run wraps it in turn, and needs a bound method.
            unbound = wraps(step)(lambda _, *args, **kwargs: step(*args, **kwargs))
            vars(optimizer)["step"] = MethodType(unbound, optimizer)

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._run.begin_step()

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self._run.end_policy_pass()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        """Record this process's timings, which TRL averages over the steps between two logs."""
        run = self._run
        metrics = run.trl.metrics
        seconds = run.policy.phases.read()
        for name, value in seconds.items():
            metrics[f"seconds/{name}"].append(value)
        if run.sampled_tokens:
            metrics["tokens_per_second/rollout"].append(run.sampled_tokens / seconds["rollout"])
            metrics["tokens_per_second/step"].append(run.sampled_tokens / sum(seconds.values()))

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        release_decoding_memory()  # saving and merging need the memory
