"""A run's held-out score before and after training: its rewards on greedy replies, or else its loss."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from transformers import Trainer

from fastmm.api.evaluation import Evaluation, EvaluationError, evaluate
from fastmm.cli.inputs import keeping_replies
from fastmm.cli.rows import scorable_rows, skips_bad_rows
from fastmm.cli.runs import digests
from fastmm.cli.runs.job import Job
from fastmm.models.structure import ModelStructure
from fastmm.report import held_out
from fastmm.report.groups import Group
from fastmm.training.policy import Policy
from fastmm.utils import processes
from fastmm.utils.hf_compat import Processor
from fastmm.utils.logging import logger


class HeldOutRewards:
    """Scores the held-out rows over all processes, and the first keeps the results. Stored replies are reused."""

    def __init__(self, job: Job, trainer: Trainer, processor: Processor, source: str) -> None:
        self._job, self._model, self._processor, self._source = job, trainer.model, processor, source
        self._folder = Path(trainer.args.output_dir)
        self._before: list[Group] = []

    def before(self) -> None:
        self._before = self._scored("before", self._source)
        if processes.is_first():
            print(f"Before training:\n{Evaluation.of(self._source, self._before)}\n")

    def after(self) -> None:
        after = self._scored("after", str(self._folder))
        if processes.is_first():
            Evaluation.of(self._folder.name, after).save(self._folder / "eval.html")
            print(f"{held_out.describe(self._before, after)}\n")

    def _scored(self, moment: Literal["before", "after"], weights: str) -> list[Group]:
        job, length = self._job, self._job.config.reply_length
        policy = Policy(self._model, self._processor, keep_reference=False, max_completion_length=length)
        key, groups = "", []
        with processes.together():
            if processes.is_first():
                key = self._key(policy, weights)
                groups = held_out.read(self._folder, moment, key) or held_out.read(Path(weights), "after", key) or []
        if any(processes.gather(bool(groups))):
            logger.info(f"The held-out rows have been scored with these weights already ({weights}).")
        else:
            skips = skips_bad_rows(job.config.flags)
            rows = scorable_rows(job.held_out, job.rewards, policy.reader) if skips else job.held_out
            try:
                lengths: dict[str, Any] = {"max_new_tokens": length, "max_completion_length": length}
                groups = evaluate(self._model, self._processor, rows, job.rewards, spread=True, **lengths).rows
            except EvaluationError as error:
                processes.in_first(partial(keeping_replies, error, self._folder / f"unscored_{moment}.jsonl"))
        if processes.is_first():
            held_out.write(self._folder, moment, groups, key)
        return groups

    def _key(self, policy: Policy, weights: str) -> str:
        """The digest of all that decides the replies and their scores."""
        config, base = self._job.config, ModelStructure(self._model).base
        images = getattr(self._processor, "image_processor", None)
        return digests.of_values(
            digests.of_model(weights) or [weights, config.loading.get("revision")],
            [base.dtype, getattr(base.config, "quantization_config", None), config.args.bf16, config.args.fp16],
            asdict(replace(policy.reader.settings, system=None, template=None)),  # those two are in the rows
            [getattr(images, "fastmm_image_size", {}).get("bounds"), self._processor.chat_template],
            digests.of_data(self._job.held_out, config.flags.get("eval_data") or config.flags["data"]),
            [config.rewards, digests.of_reward_code(config.rewards), config.reply_length],
        )


class HeldOutLoss:
    """Has the trainer evaluate, in every process. Its log keeps the figures for the report."""

    def __init__(self, trainer: Trainer, checkpoint: Path | None) -> None:
        self._trainer, self._checkpoint = trainer, checkpoint

    def before(self) -> None:
        if self._checkpoint is None:
            self._trainer.args.eval_on_start = True

    def after(self) -> None:
        state = self._trainer.state
        losses = {log["step"]: log["eval_loss"] for log in state.log_history if "eval_loss" in log}
        is_latest = not self._trainer.args.load_best_model_at_end
        after = losses.get(state.global_step) if is_latest else None
        if after is None:
            after = self._trainer.evaluate()["eval_loss"]
        if state.is_world_process_zero:
            before = f"{losses[0]:.4f} before training, and " if 0 in losses else ""
            print(f"The held-out loss is {before}{after:.4f} after.\n")
