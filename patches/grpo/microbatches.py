"""Which rows share a micro-batch, and which prompts stay prefilled between micro-batches."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from fastmm.notices import warn_once
from fastmm.patches.grpo.state import SAMPLES, Microbatch, RunState, Sample, holds_samples
from fastmm.patches.grpo.trl_adapter import Batch, TrlAdapter
from fastmm.prompts.prompt import Prompt


def can_reuse_prefill(run: RunState) -> bool:
    """Whether sampling may keep one prompt's graph for the policy pass.

    That graph is small only under checkpointing, and exact only without dropout. DDP rewrites buffers before that pass.
    """
    trl = run.trl
    if not trl.is_training or not trl.checkpoints_gradients or trl.accelerator.num_processes > 1:
        return False
    return not (run.has_dropout or trl.tools or trl.order_dependent_setting)


def with_groups_together(run: RunState, batch: Batch) -> Batch:
    """Reorder the rows that TRL has shuffled, unless that would change the loss."""
    samples = batch.get(SAMPLES)
    if not holds_samples(samples):
        return batch
    setting = run.trl.order_dependent_setting
    if setting is not None:
        warn_once(
            f"With {setting}, the loss depends on which rows share a micro-batch. The rows stay in TRL's order, so "
            "the update is TRL's, and a prompt may be read more than once."
        )
        return batch
    order = _grouped_order(run.trl, samples, run.policy.prefilled)
    return {name: _reordered(entry, order) for name, entry in batch.items()}


def _grouped_order(trl: TrlAdapter, samples: Sequence[Sample], prefilled: Collection[Prompt]) -> list[int]:
    """A permutation that brings each prompt's rows together, and leaves every row in its optimizer steps."""
    microbatches = trl.args.steps_per_generation
    rows_each = len(samples) // microbatches
    first_micro_step = trl.micro_step - trl.micro_step % (microbatches * trl.num_iterations)

    prompt_ranks: dict[Prompt, int] = {}  # a prompt that sampling has prefilled with its graph goes first
    for prompt in [*prefilled, *(sample.prompt for sample in samples)]:
        prompt_ranks.setdefault(prompt, len(prompt_ranks))

    def place(row: int) -> tuple[list[int], int]:
        optimizer_steps = []
        for iteration in range(trl.num_iterations):
            micro_step = first_micro_step + iteration * microbatches + row // rows_each
            optimizer_steps.append(micro_step // trl.args.gradient_accumulation_steps)
        return optimizer_steps, prompt_ranks[samples[row].prompt]

    return sorted(range(len(samples)), key=place)


def _reordered(entry: Tensor | list[object] | None, order: list[int]) -> Tensor | list[object] | None:
    if isinstance(entry, list):
        return [entry[row] for row in order]
    if entry is None or entry.ndim == 0:  # the same for all rows
        return entry
    return entry[order]


def current(trl: TrlAdapter) -> Microbatch | None:
    """The micro-batch that TRL is about to train on. None if a subclass has made it without fastmm's samples."""
    batches = trl.microbatches
    batch = batches[trl.micro_step % len(batches)]
    if not holds_samples(batch.get(SAMPLES)):
        return None

    upcoming: list[Prompt] = []
    if not trl.accelerator.sync_gradients:
        generate_every = len(batches) * trl.num_iterations
        step = trl.micro_step + 1
        while step % generate_every and step % trl.args.gradient_accumulation_steps:
            upcoming += [sample.prompt for sample in batches[step % len(batches)][SAMPLES]]
            step += 1
    return Microbatch(batch[SAMPLES], batch["advantages"], list(dict.fromkeys(upcoming)))


def prompts_to_keep(microbatch: Microbatch, kept: Collection[Prompt]) -> list[Prompt]:
    """Those of this micro-batch's prompts, and of the ones `kept`, that are needed again before the weights change.

    With groups together that is one prompt at most. It is never more than a micro-batch has rows, which is how many
    prompts TRL itself would hold.
    """
    available = {*kept, *(sample.prompt for sample in microbatch.samples)}
    needed = [prompt for prompt in microbatch.upcoming_prompts if prompt in available]
    return needed[: len(microbatch.samples)]


def keep_media_whole(reshape_media: Callable[[Batch], Batch], batch: Batch) -> Batch:
    """TRL cuts flat media tensors into rows and joins them again. Samples need neither."""
    if holds_samples(batch.get(SAMPLES)):
        return batch
    return reshape_media(batch)
