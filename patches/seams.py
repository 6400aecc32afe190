"""What the edited trainer calls, under the name `_fastmm`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fastmm.engine.sampling import Sampling
from fastmm.models.anatomy import Anatomy
from fastmm.notices import notice
from fastmm.patches.attachment import Attachment
from fastmm.patches.order import PROMPTS, grouped_order, order_matters
from fastmm.patches.prompting import Images, for_scoring, place_media, prompts_for_sampling, tokenize
from fastmm.patches.rows import as_dataset
from fastmm.patches.scoring import engine_takes, holds_prompts, score

__all__ = [
    "as_dataset",
    "attach",
    "engine_takes",
    "for_scoring",
    "place_media",
    "placeholder_tokens",
    "regroup",
    "sample",
    "score",
    "skip_context",
    "tokenize",
    "unless_whole",
]

Batch = dict[str, Any]


def attach(trainer: Any) -> None:
    trainer.fastmm = Attachment(trainer)
    trainer.add_callback(trainer.fastmm)


def placeholder_tokens(model: Any) -> list[int]:
    return list(Anatomy(model).placeholder_ids.values())


def sample(trainer: Any, ids: Sequence[list[int]], images: Images) -> list[list[int]]:
    settings = trainer.generation_config.to_diff_dict()
    settings.pop("transformers_version", None)
    sampling = Sampling.from_settings(settings, stop=trainer.eos_token_ids, never=placeholder_tokens(trainer.model))
    with trainer.accelerator.autocast():
        return trainer.fastmm.policy.sample(prompts_for_sampling(trainer, ids, images), sampling, trainer._tokenizer)


def skip_context(trainer: Any, context: Any, *args: Any) -> AbstractContextManager[None]:
    """Nothing is checkpointed without gradients anyway, and each switch back on leaves a hook on the model."""
    return nullcontext()


def unless_whole(trainer: Any, reshape_media: Callable[[Batch], Batch], batch: Batch) -> Batch:
    return batch if holds_prompts(batch.get(PROMPTS)) else reshape_media(batch)


def regroup(trainer: Any, permute: Callable[[Batch, Any], Batch], batch: Batch, order: torch.Tensor) -> Batch:
    """After TRL has ordered the rows, bring each group together, unless that would change the loss."""
    batch = permute(batch, order)
    if not holds_prompts(batch.get(PROMPTS)):
        return batch
    if setting := order_matters(trainer):
        notice(
            f"With {setting}, the loss depends on which rows share a micro-batch. The rows stay in TRL's order, so "
            "the update is TRL's, and a prompt may be read more than once."
        )
        return batch
    return permute(batch, torch.tensor(grouped_order(trainer, batch[PROMPTS])))
