"""Putting a group's rows into the same micro-batches, and finding the micro-batches that follow the current one."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from fastmm.patches.online.adapter import SAMPLES, TrlAdapter
from fastmm.patches.online.state import Microbatch, RunState, holds_samples
from fastmm.patches.trainer.adapter import Batch
from fastmm.prompts.prompt import Prompt
from fastmm.training.policy import Policy
from fastmm.training.types import Sample
from fastmm.utils.logging import warn_once

# Of the prompts whose graphs are kept from sampling, beyond those that one micro-batch would hold anyway.
MAX_TOKENS_AHEAD = 2048


def prefills_to_reuse(run: RunState, prompts: Sequence[Prompt]) -> int:
    """For how many of the rows' prompts sampling may keep the graph, so that the policy pass does not read them again.

    A graph is small only under checkpointing, and exact only without dropout.
    """
    trl = run.trl
    if not trl.is_training or not trl.checkpoints_gradients:
        return 0
    rewrites_buffers = trl.accelerator.num_processes > 1 and trl.args.ddp_broadcast_buffers is not False
    if run.has_dropout or trl.order_dependent_setting or rewrites_buffers:
        return 0
    in_one_microbatch = len(set(prompts[: trl.args.per_device_train_batch_size]))
    totals = accumulate(map(len, dict.fromkeys(prompts)))
    return max(in_one_microbatch, sum(total <= MAX_TOKENS_AHEAD for total in totals))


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
    order = _grouped_order(run.trl, samples, run.policy)
    return {name: _reordered(entry, order) for name, entry in batch.items()}


def _grouped_order(trl: TrlAdapter, samples: Sequence[Sample], policy: Policy) -> list[int]:
    """A permutation that brings each prompt's rows together, and leaves every row in its optimizer steps."""
    microbatches = trl.steps_per_generation
    rows_each = len(samples) // microbatches
    first_micro_step = trl.micro_step - trl.micro_step % trl.microbatches_per_rollout

    prompts = policy.in_scoring_order([sample.prompt for sample in samples])
    prompt_ranks = {prompt: rank for rank, prompt in enumerate(prompts)}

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


def current(trl: TrlAdapter, batch: Batch, micro_step: int | None) -> Microbatch | None:
    """Describe the micro-batch that TRL is about to train on. Return None if a subclass made it without samples."""
    batches = trl.microbatches
    if not holds_samples(batch.get(SAMPLES)):
        return None

    upcoming: list[Batch] = []
    if micro_step is not None and not trl.accelerator.sync_gradients:
        step = micro_step + 1
        while step % trl.microbatches_per_rollout and step % trl.args.gradient_accumulation_steps:
            upcoming.append(batches[step % len(batches)])
            step += 1
    return Microbatch(batch[SAMPLES], batch.get("advantages", Tensor()), upcoming)
