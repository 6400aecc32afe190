"""The callback that shows a run with rewards to its diagnosis."""

from transformers import TrainerCallback

from fastmm.patches.online.state import RunState
from fastmm.training.diagnosis import Diagnosis, RunSettings
from fastmm.utils.dtensor import local


class DiagnosisCallback(TrainerCallback):
    """Starts a diagnosis for each run, unless `diagnose=False`, and shows it each step."""

    def __init__(self, run: RunState) -> None:
        self._run = run

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        trl = self._run.trl
        if not trl.args.diagnose:
            return
        min_new_tokens = (trl.args.generation_kwargs or {}).get("min_new_tokens")
        reaches_limit = min_new_tokens is not None and min_new_tokens == trl.max_completion_length
        settings = RunSettings(
            trl.reward_names,
            self._run.row_loader.builder.budget,
            masks_truncated=trl.masks_truncated_completions,
            forces_length=reaches_limit and not trl.masks_truncated_completions,
            resamples=trl.resamples,
        )
        self._run.diagnosis = Diagnosis(settings)

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        if self._run.diagnosis is not None and self._run.sharding.has_own_gradients:
            trained = {name: weight for name, weight in self._run.trl.model.named_parameters() if weight.requires_grad}
            gradients = {name: None if weight.grad is None else local(weight.grad) for name, weight in trained.items()}
            self._run.diagnosis.on_gradients(gradients)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if self._run.diagnosis is not None:
            self._run.diagnosis.on_step_end(self._run.trl.finished_steps)

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        if self._run.diagnosis is not None:
            self._run.diagnosis.conclude()
