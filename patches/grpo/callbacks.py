"""What happens at the edges of a run and of an optimizer step, through transformers' own callbacks."""

from torch.optim import Optimizer
from transformers import TrainerCallback

from fastmm.engine import phases
from fastmm.patches.grpo import diagnosis
from fastmm.patches.grpo.failures import saving_on_error
from fastmm.patches.grpo.state import RunState


class StepCallback(TrainerCallback):
    """Drops what the old weights made before they change, and logs the time of each phase."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._optimizer: Optimizer | None = None

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        run = self._run
        run.weights_will_change()  # an interrupted run may have left prompts prefilled
        optimizer = run.trl.optimizer
        if optimizer is not self._optimizer:
            self._optimizer = optimizer
            optimizer.step = run.policy.phases.running(phases.OPTIMIZER)(optimizer.step)  # type: ignore[method-assign]

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._run.policy.phases.read()  # an evaluation is no part of a step
        self._run.sampled_tokens = 0

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self._run.weights_will_change()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        """This process's own figures, which TRL averages over the steps between two logs."""
        run = self._run
        metrics = run.trl.metrics
        seconds = run.policy.phases.read()
        for name, value in seconds.items():
            metrics[f"seconds/{name}"].append(value)
        if run.sampled_tokens:
            metrics["tokens_per_second/rollout"].append(run.sampled_tokens / seconds["rollout"])
            metrics["tokens_per_second/step"].append(run.sampled_tokens / sum(seconds.values()))


class DiagnosisCallback(TrainerCallback):
    """Starts a diagnosis for each run, unless `diagnose=False`, and shows it each step."""

    def __init__(self, run: RunState) -> None:
        self._run = run

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        if self._run.trl.args.diagnose:
            self._run.diagnosis = diagnosis.start(self._run)

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        if self._run.diagnosis is not None:
            with saving_on_error(self._run.trl):
                diagnosis.observe_gradients(self._run)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if self._run.diagnosis is not None:
            self._run.diagnosis.stepped(self._run.trl.finished_steps)

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        if self._run.diagnosis is not None:
            self._run.diagnosis.conclude()
