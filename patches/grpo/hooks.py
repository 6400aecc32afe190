"""One GRPO step, from top to bottom. The edited trainer calls these functions in the order in which they stand.

    rows -> Prompt -> prefill -> generate -> Rollout -> rewards -> score -> loss -> backward through the prefix

Between them TRL does its own work: tool calls, advantages, the loss, logging and the optimizer. A hook that takes a
function, such as `calculate` or `split`, stands where TRL would have called that function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fastmm.engine import phases
from fastmm.engine.generation.sampling_params import sampling_params
from fastmm.notices import warn_once
from fastmm.patches.grpo import dataloader, diagnosis, microbatches, prompt_lookup, reference, scoring, speech
from fastmm.patches.grpo.failures import saving_on_error
from fastmm.patches.grpo.prompt_lookup import Images
from fastmm.patches.grpo.rows import Messages
from fastmm.patches.grpo.state import SAMPLES, Rollout, RunState, Sample, Tokenized, TokenScores, Turn, holds_samples
from fastmm.patches.grpo.token_ids import CompletionIds, completion_of, ids_for_trl
from fastmm.patches.grpo.trl_adapter import Batch
from fastmm.scoped import override_attr

if TYPE_CHECKING:
    from trl import GRPOTrainer


# 0. A resumed run first loads its checkpoint.


def load_from_checkpoint(
    trainer: GRPOTrainer, load: Callable[..., None], resume_from_checkpoint: str, *args: object, **kwargs: object
) -> None:
    load(resume_from_checkpoint, *args, **kwargs)
    reference.load_trained_adapter(trainer.fastmm.trl, resume_from_checkpoint)


# 1. The data loader fetches each row once, and decodes its media in the background.


def get_dataloader(trainer: GRPOTrainer, build: Callable[..., DataLoader[Batch]], *args: Any, **kwargs: Any) -> Any:
    return dataloader.prefetching(trainer, trainer.fastmm.row_loader.decode, build, *args, **kwargs)


# 2. Everything below runs within a step, and an error in it costs no finished step.


def training_step(trainer: GRPOTrainer, step: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    run: RunState = trainer.fastmm
    with saving_on_error(run.trl), run.policy.phases.running(phases.BACKWARD):  # every other phase names itself
        return step(*args, **kwargs)


def prediction_step(trainer: GRPOTrainer, step: Callable[..., object], *args: object, **kwargs: object) -> object:
    with saving_on_error(trainer.fastmm.trl):
        return step(*args, **kwargs)


# 3. Each row becomes a `Prompt`. It is processed alone and once, and all the rows of its group share it.


def load_prompts(run: RunState, rows: Sequence[Batch]) -> list[Batch]:
    """Returns the rows as TRL and the reward functions should see them, with their media inside their messages."""
    run.refresh_encoder_caches()
    with run.policy.phases.running(phases.MEDIA):
        run.rows = run.row_loader.load(rows)
        return run.row_loader.for_trl(run.rows)


def tokenize(run: RunState, prompts: Sequence[Messages]) -> Tokenized:
    tools = run.trl.tools_of_rows(len(prompts))
    found = prompt_lookup.from_messages(run.row_loader, run.rows, prompts, tools)
    return Tokenized(list(map(ids_for_trl, found)), prompt_lookup.images_of(found))


# 4. The engine prefills each prompt once, and decodes its group. After a tool call, TRL comes back here.


def generate(run: RunState, prompt_ids: Sequence[list[int]], images: Images) -> Turn:
    trl = run.trl
    batch = prompt_lookup.for_sampling(run.row_loader.builder, prompt_ids, images)
    sampling = sampling_params(trl.model, trl.generation_settings, trl.eos_token_ids)
    with run.policy.phases.running(phases.DECODE), trl.accelerator.autocast():
        completions = run.policy.generate(batch, sampling, trl.tokenizer, microbatches.can_reuse_prefill(run))

    run.sampled_tokens += sum(len(completion.tokens) for completion in completions)
    frames = [completion.frames for completion in completions if completion.frames]
    return Turn(prompt_ids, list(map(CompletionIds, completions)), frames or None)


def tokenize_and_generate(run: RunState, prompts: Sequence[Messages]) -> Turn:
    """For releases that do both in one method."""
    if run.trl.has_rollout_func:
        raise ValueError(
            "This release of TRL calls a rollout_func only with use_vllm=True, and would otherwise ignore it. "
            "Set use_vllm=True, or pip install --upgrade trl."
        )
    tokenized = tokenize(run, prompts)
    return generate(run, tokenized.prompt_ids, tokenized.images)


# 5. The finished rows make a `Rollout`. Its samples travel in TRL's batch, where TRL would have put pixels.


def collect_rollout(
    run: RunState,
    prompts: Sequence[Messages],
    prompt_ids: Sequence[list[int]],
    completion_ids: Sequence[list[int]],
    logprobs: Sequence[list[float]] | None,
    images: Images,
) -> tuple[Batch, Images]:
    """Returns what TRL passes to `score`, and the images to log. `logprobs` are vLLM's or a `rollout_func`'s."""
    found = prompt_lookup.for_scoring(run.row_loader.builder, prompts, prompt_ids, completion_ids, images)
    is_repeatable = run.trl.is_training and not run.trl.tools and not run.has_dropout
    version = run.weights_version if is_repeatable else None
    samples = []
    for row, prompt in enumerate(found):
        completion = completion_of(completion_ids[row], logprobs[row] if logprobs else None)
        samples.append(Sample(prompt, completion, version))

    run.rollout = Rollout(samples)
    return {SAMPLES: samples}, prompt_lookup.images_to_log(found, images)


# 6. With a KL term, TRL scores the rollout under the reference policy. That pass goes through `score` too.


def use_reference(
    run: RunState, switch: Callable[..., AbstractContextManager[None]], *args: object, **kwargs: object
) -> AbstractContextManager[None]:
    """The reference is the adapter that training started from. `switch` is TRL's way to turn an adapter off."""
    if run.starting_weights:
        return reference.holding(run.starting_weights)
    return switch(*args, **kwargs)


# 7. TRL runs the reward functions, and makes advantages of their results.


def compute_rewards(
    run: RunState,
    calculate: Callable[..., Tensor],
    rows: list[Batch],
    prompts: list[Messages],
    completions: list[Any],
    completion_ids: list[list[int]],
) -> Tensor:
    """Returns `(rows of all processes, reward functions)`."""
    assert run.rollout is not None
    with run.policy.phases.running(phases.REWARD):
        sound = speech.listen(run.policy.runner.structure, run.rollout.completions, completions)
        with override_attr(run, "reward_inputs", sound):
            rewards = calculate(rows, prompts, completions, completion_ids)
    diagnosis.observe_rewards(run, run.rollout, completions, rewards)
    return rewards


# 8. TRL shuffles the rows and splits them into micro-batches. Within an optimizer step, each group is put together.


def split_into_microbatches(
    run: RunState, split: Callable[[Batch, int], list[Batch]], batch: Batch, count: int
) -> list[Batch]:
    return split(microbatches.with_groups_together(run, batch), count)


def begin_microbatch(run: RunState) -> None:
    run.microbatch = microbatches.current(run.trl)


# 9. The engine scores a micro-batch's completions on top of their prompts' keys and values, and TRL computes its loss.
# 10. Each backward pass stops at those keys and values. A group's last one goes on through the prompt, once.


def can_score(pixel_values: object) -> bool:
    if holds_samples(pixel_values):
        return True
    warn_once(
        "Log-probs were asked for without the batch's prompts, so TRL's own code computes them. A subclass "
        "should pass pixel_values=inputs['pixel_values'] to _get_per_token_logps_and_entropies."
    )
    return False


def score(
    run: RunState,
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    logits_to_keep: int,
    pixel_values: list[Sample],
    batch_size: int | None,
    compute_entropy: bool,
    compute_aux_loss: bool = False,
    sampling_mask: Tensor | None = None,
) -> TokenScores:
    """Score the last `logits_to_keep` tokens of each row. The parameters have the names of TRL's own."""
    engine = run.engine(model)
    lengths = attention_mask[:, -logits_to_keep:].sum(1).tolist()
    batch = scoring.scoring_batch(engine, pixel_values, input_ids[:, -logits_to_keep:], lengths, sampling_mask)
    chunk_size = scoring.chunk_size(batch_size or len(pixel_values), input_ids.shape[1], compute_aux_loss)

    def compute() -> TokenScores:
        return scoring.score_in_chunks(run, engine, pixel_values, batch, chunk_size, compute_aux_loss)

    is_reference_pass = run.trl.is_training and run.trl.beta and not torch.is_grad_enabled()
    phase = phases.REFERENCE if is_reference_pass else phases.POLICY
    with run.policy.phases.running(phase), run.trl.accelerator.autocast():
        scores = scoring.as_forward_of(model, compute, input_ids)
    return TokenScores(scores.logps, scores.entropies if compute_entropy else None, scores.aux_loss)


# 11. The optimizer steps. Just before it does, `callbacks.StepCallback` drops everything that the old weights made.
