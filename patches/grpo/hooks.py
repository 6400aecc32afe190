"""What the edited trainer calls, under the name `_fastmm`."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from fastmm.data.rows import as_dataset
from fastmm.engine import phases
from fastmm.engine.generation.sampling_params import SamplingParams, sampling_params
from fastmm.health.rewards import as_rewards
from fastmm.models.checkpoint import Checkpoint, Location
from fastmm.models.hardware import suit_arguments
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.patches.grpo import speech
from fastmm.patches.grpo.callbacks import saving_on_error
from fastmm.patches.grpo.dataloader import loader
from fastmm.patches.grpo.failures import failing_together
from fastmm.patches.grpo.microbatches import PROMPTS, grouped_order, order_matters, trains_next
from fastmm.patches.grpo.prompt_lookup import Images, for_logs, for_scoring, prompts_for_sampling, tokenize
from fastmm.patches.grpo.scoring import engine_takes, holds_prompts, score
from fastmm.patches.grpo.state import Attachment
from fastmm.prompts.prompt import Prompt
from fastmm.scoped import override_attr
from fastmm.speech.scorer import ScorerError

# From other files.
__all__ = ["as_dataset", "engine_takes", "for_logs", "for_scoring", "loader", "score", "suit_arguments", "tokenize"]

Batch = dict[str, Any]


def attach(trainer: Any) -> None:
    trainer.fastmm = Attachment(trainer)
    trainer.add_callback(trainer.fastmm)
    trainer.add_callback(trainer.fastmm.watch)


def load_model(trainer: Any, load: Callable[..., Any], name: str, **options: Any) -> Any:
    """Of an Omni checkpoint, the thinker alone. A speech model has no class that TRL could find."""
    access: dict[str, Any] = {key: options[key] for key in ("revision", "token") if key in options}
    checkpoint = Checkpoint(Location(name, access), None, options.get("trust_remote_code", False))
    if checkpoint.is_speech:
        return _Architecture(checkpoint).from_pretrained(name, **{"dtype": torch.float32, **options})
    return load(name, architecture=_Architecture(checkpoint) if checkpoint.is_omni else None, **options)


@dataclass(frozen=True)
class _Architecture:
    """Stands in for a model class."""

    checkpoint: Checkpoint

    def from_pretrained(self, name: str, **options: Any) -> Any:
        own = ("trust_remote_code", *self.checkpoint.weights.access)
        return self.checkpoint.load_model(**{key: value for key, value in options.items() if key not in own})


def take(trainer: Any, rows: Sequence[Batch]) -> list[Batch]:
    trainer.fastmm.refresh_towers()
    with trainer.fastmm.policy.phases.running(phases.MEDIA):
        return trainer.fastmm.intake.take(rows)


def guarded(trainer: Any, function: Callable[..., Any], *args: Any) -> Any:
    # Every other phase names itself.
    with saving_on_error(trainer), trainer.fastmm.policy.phases.running(phases.BACKWARD):
        return function(*args)


def call_reward(trainer: Any, function: Callable[..., Any], **arguments: Any) -> Any:
    """Call a reward function, sync or async, and check what it returns."""
    if isinstance(function, torch.nn.Module):
        return function(**arguments)
    name = next(
        name for name, known in zip(trainer.reward_func_names, trainer.reward_funcs, strict=True) if known is function
    )
    heard, rows = trainer.fastmm.heard, len(arguments["prompts"])
    if heard and not inspect.iscoroutinefunction(function):
        function = failing_together(ScorerError)(function)
    result = function(**arguments | heard)

    async def checked() -> list[float]:
        return as_rewards(name, await result, rows)

    return checked() if inspect.isawaitable(result) else as_rewards(name, result, rows)


def watch_rewards(trainer: Any, calculate: Callable[..., Any], rows: Any, prompts: Any, texts: Any, ids: Any) -> Any:
    with trainer.fastmm.policy.phases.running(phases.REWARD):
        intake = trainer.fastmm.intake
        with override_attr(
            trainer.fastmm, "heard", intake.listen(texts) if isinstance(intake, speech.SpeechIntake) else {}
        ):
            rewards = calculate(rows, prompts, texts, ids)
    trainer.fastmm.watch.rewarded(ids, texts, rewards)
    return rewards


def placeholder_tokens(model: Any) -> list[int]:
    return ModelStructure(model).never_sampled


def sample(trainer: Any, ids: Sequence[list[int]], images: Images) -> list[list[int]]:
    return sample_from(trainer, prompts_for_sampling(trainer, ids, images))


def sample_from(trainer: Any, prompts: Sequence[Prompt]) -> list[list[int]]:
    # transformers 4 leaves out a top_k of 50, which is its default.
    settings = {**trainer.generation_config.to_diff_dict(), "top_k": trainer.generation_config.top_k}
    settings.pop("transformers_version", None)
    structure = trainer.fastmm.policy.runner.structure
    if structure.frames:
        sampling = sampling_params(structure.base, settings)
    else:
        sampling = SamplingParams.from_settings(settings, stop=trainer.eos_token_ids, never=structure.never_sampled)
    with trainer.fastmm.policy.phases.running(phases.DECODE), trainer.accelerator.autocast():
        completions = trainer.fastmm.policy.generate(prompts, sampling, trainer._tokenizer, trains_next(trainer))
    trainer.fastmm.watch.sampled(prompts, completions)
    trainer.fastmm.completions = completions
    trainer.fastmm.sampled_tokens += sum(len(completion.tokens) for completion in completions)
    return [completion.tokens for completion in completions]


def frames(trainer: Any) -> list[list[list[int]]] | None:
    """Of the completions that were just sampled, if the model has frames."""
    return [done.frames for done in trainer.fastmm.completions if done.frames] or None


def skip_context(trainer: Any, context: Any, *args: Any) -> AbstractContextManager[None]:
    """Nothing is checkpointed without gradients anyway, and each switch back on leaves a hook on the model."""
    return nullcontext()


def unless_whole(trainer: Any, reshape_media: Callable[[Batch], Batch], batch: Batch) -> Batch:
    return batch if holds_prompts(batch.get(PROMPTS)) else reshape_media(batch)


def regroup(trainer: Any, reorder: Callable[..., Batch], batch: Batch, *args: Any) -> Batch:
    """After TRL has ordered the rows, bring each group together, unless that would change the loss."""
    batch = reorder(batch, *args)
    if not holds_prompts(batch.get(PROMPTS)):
        return batch
    if setting := order_matters(trainer):
        warn_once(
            f"With {setting}, the loss depends on which rows share a micro-batch. The rows stay in TRL's order, so "
            "the update is TRL's, and a prompt may be read more than once."
        )
        return batch
    order = grouped_order(trainer, batch[PROMPTS])
    return {name: _picked(entry, order) for name, entry in batch.items()}


def _picked(entry: Any, rows: list[int]) -> Any:
    if isinstance(entry, torch.Tensor):
        return entry[rows] if entry.ndim else entry
    return entry and [entry[row] for row in rows]
