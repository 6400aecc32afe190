"""Showing the diagnosis what happens in a run, and saving a checkpoint before an error ends it."""

from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from fastmm.engine.engine import ScoringBatch
from fastmm.engine.finite import bad_weights_error, damaged_weights
from fastmm.engine.generation.sampler import Completion
from fastmm.engine.scoring.lm_head import precision
from fastmm.errors import RowError
from fastmm.health.diagnosis import Diagnosis, Generation, Run
from fastmm.models.structure import ModelStructure
from fastmm.notices import logger
from fastmm.prompts.prompt import Prompt
from fastmm.speech.scorer import ScorerError


class Watch(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._diagnosis: Diagnosis | None = None
        self.prompts: Sequence[Prompt] = ()  # of the latest generation
        self._sampled: dict[tuple[Prompt, str], Completion] = {}

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if not trainer.args.diagnose:
            return
        if names := damaged_weights(ModelStructure(trainer.model).base):
            raise bad_weights_error(names)
        least = (trainer.args.generation_kwargs or {}).get("min_new_tokens")
        run = Run(
            trainer.reward_func_names,
            trainer.fastmm.intake.encoder.budget,
            masks_truncated=trainer.mask_truncated_completions,
            forces_length=least is not None
            and least == trainer.max_completion_length
            and not trainer.mask_truncated_completions,
            groups_per_epoch=len(trainer.train_dataset) if isinstance(trainer.train_dataset, Sized) else None,
        )
        self._diagnosis = Diagnosis(run)

    def sampled(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> None:
        trainer = self._trainer
        if trainer.model.training and not trainer.tools and not trainer.fastmm.has_dropout:
            for prompt, done in zip(prompts, completions, strict=False):
                if len(done.logprobs or ()) == len(done.tokens):
                    fed: Sequence[Any] = done.frames or done.tokens
                    self._sampled[prompt, str(list(fed))] = done

    def as_sampled(self, rows: ScoringBatch) -> list[Completion | None]:
        """What sampling found for each row. That is forgotten at each optimizer step, so it is of these weights."""
        fed = (rows.tokens if rows.frames is None else rows.frames).tolist()
        keys = zip(rows.prompts, fed, rows.lengths, strict=True)
        return [self._sampled.get((prompt, str(tokens[:length]))) for prompt, tokens, length in keys]

    def rewarded(self, ids: Sequence[list[int]], completions: Sequence[Any], rewards: Tensor) -> None:
        trainer = self._trainer
        if self._diagnosis is None or not trainer.model.training:
            return
        rewards = rewards.cpu().view(-1, trainer.num_generations, rewards.shape[1])
        totals = (rewards * trainer.reward_weights).nansum(2).masked_fill(rewards.isnan().all(2), torch.nan)
        speaks = trainer.fastmm.policy.runner.structure.frames
        texts = completions if speaks else trainer._tokenizer.batch_decode(ids, skip_special_tokens=True)
        limit = trainer.max_completion_length
        cut = [len(row) == limit and row[-1] not in trainer.eos_token_ids for row in ids]
        step = trainer.state.global_step + 1
        self._diagnosis.generated(Generation(step, self.prompts, ids, texts, cut, rewards, totals))

    def scored(self, rows: ScoringBatch, logprobs: Tensor) -> None:
        """A policy pass."""
        if self._diagnosis is None:
            return
        pairs = []
        for done, scored in zip(self.as_sampled(rows), logprobs.tolist(), strict=True):
            sampled = (done and done.logprobs) or ()
            pairs += [(ours, theirs) for ours, theirs in zip(sampled, scored, strict=False) if ours is not None]
        self._diagnosis.compared(pairs, precision(self._trainer.fastmm.policy.runner))

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        trainer, self._sampled = self._trainer, {}
        if self._diagnosis is not None:
            gradients = {name: weight.grad for name, weight in trainer.model.named_parameters() if weight.requires_grad}
            with saving_on_error(trainer):
                self._diagnosis.differentiated(gradients, scaled=trainer.accelerator.scaler is not None)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._diagnosis is not None:
            self._diagnosis.stepped(self._trainer.state.global_step)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._diagnosis is not None:
            self._diagnosis.conclude()


@contextmanager
def saving_on_error(trainer: Any) -> Iterator[None]:
    """No finished step is lost. Among several processes, that takes an error that all of them raise."""
    try:
        yield
    except Exception as error:
        alone = trainer.accelerator.num_processes == 1
        if trainer.is_in_train and trainer.state.global_step and (alone or isinstance(error, (RowError, ScorerError))):
            _save(trainer)
        raise


def _save(trainer: Any) -> None:
    try:
        if damaged_weights(trainer.model):
            return  # saving would rotate a good checkpoint out
        trainer._save_checkpoint(trainer.model, None)
    except (OSError, RuntimeError) as error:
        logger.warning(f"A checkpoint could not be saved before stopping: {error}")
    else:
        folder = f"{trainer.args.output_dir}/checkpoint-{trainer.state.global_step}"
        logger.warning(
            f"Saved {folder} before stopping. Go on from it with trainer.train(resume_from_checkpoint=True)."
        )
    trainer.accelerator.wait_for_everyone()
