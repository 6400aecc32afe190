"""Which rows share a micro-batch, and which prompts stay read between micro-batches."""

from collections.abc import Collection, Sequence
from typing import Any

from fastmm.prompts.prompt import Prompt
from fastmm.stack import checkpointing_field

PROMPTS = "pixel_values"  # the entry of TRL's batch that holds each row's Prompt


def order_matters(trainer: Any) -> str | None:
    """The setting, if any, that makes the loss depend on which rows share a micro-batch."""
    settings = {
        "loss_type='bnpo'": trainer.loss_type == "bnpo" and trainer.args.per_device_train_batch_size > 1,
        "top_entropy_quantile": trainer.top_entropy_quantile < 1.0,
        "the entropy bonus": trainer.entropy_coef != 0.0 or trainer.use_adaptive_entropy,
        "the mixture-of-experts auxiliary loss": trainer.aux_loss_enabled,
    }
    return next((name for name, on in settings.items() if on), None)


def trains_next(trainer: Any) -> bool:
    """Whether sampling may keep one prompt's graph for the policy pass.

    That is small only under checkpointing, and exact only without dropout. DDP rewrites buffers before that pass.
    """
    checkpointing = getattr(trainer.args, checkpointing_field(trainer.args))
    suits = checkpointing and trainer.accelerator.num_processes == 1 and not trainer.tools
    return bool(suits and trainer.model.training and not trainer.fastmm.has_dropout and not order_matters(trainer))


def grouped_order(trainer: Any, prompts: Sequence[Prompt]) -> list[int]:
    """A permutation that brings each prompt's rows together, and leaves every row in its optimizer step."""
    args = trainer.args
    start = trainer._step - trainer._step % (args.steps_per_generation * trainer.num_iterations)
    first_seen = {
        prompt: rank for rank, prompt in enumerate(dict.fromkeys([*trainer.fastmm.policy.prefilled, *prompts]))
    }

    def place(row: int) -> tuple[list[int], int]:
        micro_step = start + row // (len(prompts) // args.steps_per_generation)
        visits = (micro_step + visit * args.steps_per_generation for visit in range(trainer.num_iterations))
        return [visit // args.gradient_accumulation_steps for visit in visits], first_seen[prompts[row]]

    return sorted(range(len(prompts)), key=place)


def prompts_to_keep(trainer: Any, prompts: Sequence[Prompt], kept: Collection[Prompt]) -> list[Prompt]:
    """Those of this micro-batch's `prompts`, and of the ones `kept`, that are needed again before the weights change.

    With groups together that is one prompt at most. It is never more than a micro-batch has rows, which is how many
    prompts TRL itself would hold.
    """
    if trainer.accelerator.sync_gradients or current_batch(trainer, prompts) is None:
        return []
    args, buffer, step = trainer.args, trainer._buffered_inputs, _micro_step(trainer)
    upcoming: list[Prompt] = []
    step += 1
    while step % (len(buffer) * trainer.num_iterations) and step % args.gradient_accumulation_steps:
        upcoming += buffer[step % len(buffer)][PROMPTS]
        step += 1
    return [prompt for prompt in dict.fromkeys(upcoming) if prompt in prompts or prompt in kept][: len(prompts)]


def current_batch(trainer: Any, prompts: Sequence[Prompt]) -> dict[str, Any] | None:
    """The micro-batch that is being trained on, if these are its prompts."""
    buffer = trainer._buffered_inputs
    batch = buffer[_micro_step(trainer) % len(buffer)] if buffer else {}
    return batch if batch.get(PROMPTS) is prompts else None


def _micro_step(trainer: Any) -> int:
    return trainer._step - trainer.fastmm.before_trl_1  # those versions count a micro-step before its loss
