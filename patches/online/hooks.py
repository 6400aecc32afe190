"""One step of GRPO, from top to bottom. The edited trainer calls these functions in the order in which they stand.

    rows -> Prompt -> prefill -> generate -> Rollout -> rewards -> score -> loss -> backward through the prefix

Between them TRL does its own work: tool calls, advantages, the loss, logging and the optimizer. A hook that takes the
trainer wraps TRL's method of the same name. One that takes a function, such as `calculate` or `split`, stands where TRL
would have called that function. The stages are numbered as in docs/design/step.md.

RLOO takes the same step. Distillation has no stage 5, and in stage 7 it asks for hidden states.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer

from fastmm.patches.grpo import dynamic_sampling
from fastmm.patches.grpo.dynamic_sampling import MakeRollout, ScoredRollout
from fastmm.patches.online import distillation, logs, microbatches, prompt_lookup, rewards, scoring, setup, speech
from fastmm.patches.online.adapter import SAMPLES, TrlAdapter
from fastmm.patches.online.hints import HintedRowLoader
from fastmm.patches.online.prompt_lookup import CompletionIds, Images, completion_of
from fastmm.patches.online.rewards import Prediction
from fastmm.patches.online.rows import Messages, with_image_columns
from fastmm.patches.online.state import HINTED, Rollout, RunState, Tokenized, Turn, holds_samples
from fastmm.patches.trainer import dataloader, reference, sharding, tables
from fastmm.patches.trainer.adapter import Batch
from fastmm.patches.trainer.recovery import loop
from fastmm.training.scoring import as_forward_of
from fastmm.training.types import Sample
from fastmm.utils import phases
from fastmm.utils.logging import warn_once
from fastmm.utils.patching import PatchError, temporarily
from fastmm.utils.scoped import override_attr


def init(trainer: Trainer, build: Callable[..., None], *args: object, **kwargs: object) -> None:
    given = inspect.signature(build).bind(*args, **kwargs)
    given.apply_defaults()
    if technique := sharding.unsupported_technique(given.arguments["args"], given.arguments["model"]):
        tables.run_as_stock(given.arguments, f"fastmm's engine cannot run under {technique}", sharding.REMEDY)
        trainer.fastmm_is_stock = True
        build(*args, **kwargs)
        return
    trainer.fastmm = None
    setup.adapt_arguments(given.arguments)
    with temporarily(PreTrainedModel, "warnings_issued", {}):  # older releases write to it, and transformers 5 lacks it
        build(*given.args, **given.kwargs)
    setup.attach(trainer)


# Around the steps. Whatever ends a run, its finished steps are saved. A resumed run first loads its checkpoint.

save_checkpoint = loop.save_checkpoint
save_optimizer_and_scheduler = reference.save_with_optimizer
load_from_checkpoint = reference.load_with_weights


def train(trainer: Trainer, *args: Any, **kwargs: Any) -> object:
    if vars(trainer).keys().isdisjoint(("fastmm", "fastmm_is_stock")) and TrlAdapter(trainer).method == "GRPO":
        raise PatchError(
            "This GRPOTrainer was made while fastmm's patches were off. "
            "Make it again, or call fastmm.unpatch() to train it as stock TRL."
        )
    return loop.train(trainer, *args, **kwargs)


# Ahead of each step, the data loader fetches each row once, and decodes its media in the background.


def get_dataloader(trainer: Trainer, build: Callable[..., DataLoader[Batch]], *args: Any, **kwargs: Any) -> Any:
    run: RunState = trainer.fastmm
    repeats = run.trl.microbatches_per_rollout if kwargs.get("is_training") else None
    prefetch = partial(dataloader.PrefetchingDataset, run.row_loader.prefetch, run.media_threads, repeats)
    if trainer.args.remove_unused_columns:
        warn_once("remove_unused_columns=True is ignored: it would drop the video, audio and reward columns.")
    return dataloader.prefetching(trainer, prefetch, list, build, *args, **kwargs)


# Everything below runs within one of these two.


def training_step(trainer: Trainer, step: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    with trainer.fastmm.in_training_step(), distillation.in_small_tiles(trainer.fastmm):
        return step(*args, **kwargs)


def prediction_step(trainer: Trainer, step: Callable[..., Prediction], *args: Any, **kwargs: Any) -> Prediction:
    trainer.fastmm.sharding.gather()
    with distillation.in_small_tiles(trainer.fastmm):
        return rewards.counting_each_row(trainer.fastmm, partial(step, *args, **kwargs))


def prepare_inputs(trainer: Trainer, prepare: Callable[[Any], Batch], generation_batch: Any) -> Batch:
    """Return the next micro-batch. At the start of each generation batch, TRL first runs stages 1 to 6."""
    run: RunState = trainer.fastmm
    trl = run.trl
    micro_step = None if trl.microbatches is None else trl.micro_step  # without a rollout, TRL may count anew
    run.batch = batch = prepare(generation_batch)
    if SAMPLES in batch:
        batch[trl.carrier] = batch[SAMPLES]
    if trl.is_training:
        run.microbatch = microbatches.current(trl, batch, micro_step)
    return batch


# Stages 1 to 5 make a rollout. With dynamic sampling, they run again for the groups that would teach nothing.


def make_rollout(run: RunState, make: MakeRollout, rows: list[Batch]) -> Batch:
    rollout = ScoredRollout.make(run, make, rows)
    if not isinstance(rollout, ScoredRollout):
        if SAMPLES in rollout and not run.trl.has_rewards:
            logs.note_groups(run, run.rows, rollout, None)
        return rollout
    if run.trl.resamples and run.trl.is_training:
        rollout = dynamic_sampling.resample(run, make, rows, rollout)
        count_loss_tokens(run, rollout.batch)
    logs.note_groups(run, rollout.rows, rollout.batch, rollout.rewards)
    return rollout.batch


def generate_and_score_completions(trainer: Trainer, make: MakeRollout, inputs: Sequence[Batch]) -> Batch:
    """Return one rollout as TRL's batch, with the samples where TRL would have put the images."""
    run: RunState = trainer.fastmm
    with run.trl.around_tool_loop(partial(run.sharding.sampling, run.policy)):
        batch = make(load_prompts(run, inputs))
    assert run.rollout is not None
    batch[run.trl.carrier] = run.rollout.samples
    if run.rollout.hinted is not None:
        batch[HINTED] = run.rollout.hinted
    count_loss_tokens(run, batch)
    return batch


# 1. Each row becomes a `Prompt`. It is processed alone and once, and all the rows of its group share it.


def load_prompts(run: RunState, rows: Sequence[Batch]) -> list[Batch]:
    """Return the rows as TRL should see them, with their media inside their messages."""
    run.refresh_policies()
    run.first_turn = []
    with run.policy.phases.running(phases.MEDIA):
        run.rows = run.row_loader.load(rows)
        return run.row_loader.for_trl(run.rows)


def tokenize(run: RunState, prompts: Sequence[Messages]) -> Tokenized:
    tools = run.trl.tools_of_rows(len(prompts))
    found = prompt_lookup.from_messages(run.row_loader, run.rows, prompts, tools)
    ids = [prompt_lookup.ids_of_later_turn(prompt, dict.fromkeys(run.first_turn)) for prompt in found]
    return Tokenized(ids, prompt_lookup.images_of(run.row_loader, found))


# 2 and 3. The engine prefills each prompt once, and decodes its group. After a tool call, TRL comes back here, and the
# engine reads only the reply.


def generate(run: RunState, prompt_ids: Sequence[list[int]], images: Images) -> Turn:
    trl = run.trl
    has_tools = bool(trl.tools)
    budget = trl.max_completion_length if has_tools else None
    with run.policy.phases.running(phases.MEDIA):
        turns = prompt_lookup.for_sampling(run.row_loader.builder, prompt_ids, images, budget)
    train_next = 0 if run.first_turn else microbatches.prefills_to_reuse(run, [turn.prompt for turn in turns])
    in_step = (
        nullcontext() if run.first_turn else run.sharding.sampling(run.policy)
    )  # later turns are in the tool loop's
    run.first_turn = run.first_turn or [turn.prompt for turn in turns]
    with run.policy.phases.running(phases.DECODE), trl.accelerator.autocast(), in_step:
        completions = run.policy.roll_out(
            turns,
            trl.generation_settings,
            trl.eos_token_ids,
            trl.temperature,
            train_next=train_next,
            microbatch_size=trl.args.per_device_train_batch_size,
            may_continue=has_tools,
        )

    run.sampled_tokens += sum(len(completion.tokens) for completion in completions)
    frames = [completion.frames for completion in completions if completion.frames]
    return Turn(prompt_ids, list(map(CompletionIds, completions)), frames or None)


def generate_turn(
    run: RunState, prompts: Sequence[Messages] = (), prompt_ids: Sequence[list[int]] = (), images: Images = None
) -> Turn:
    """Sample from `prompt_ids`, or from `prompts` on releases that tokenize and sample in one method."""
    if not prompts:
        return generate(run, prompt_ids, images)
    if run.trl.has_rollout_func:
        raise ValueError(
            "This release of TRL calls a rollout_func only with use_vllm=True, and would otherwise ignore it. "
            "Set use_vllm=True, or pip install --upgrade trl."
        )
    tokenized = tokenize(run, prompts)
    return generate(run, tokenized.prompt_ids, tokenized.images)


def find_truncated(run: RunState, completion_ids: Sequence[list[int]]) -> Tensor:
    """Return a mask of the rows that a limit has cut short. TRL's own test misses stop strings and end tokens."""
    truncated = [run.trl.is_truncated(completion_of(ids, None)) for ids in completion_ids]
    return torch.tensor(truncated, dtype=torch.bool, device=run.trl.accelerator.device)


# 4. The finished rows make a `Rollout`.


def collect_rollout(
    run: RunState,
    prompts: Sequence[Messages],
    prompt_ids: Sequence[list[int]],
    completion_ids: Sequence[list[int]],
    logprobs: Sequence[list[float]] | None,
    images: Images,
) -> tuple[None, list[Images]]:
    """Return TRL's `images` and `tool_images` as empty, since the samples hold them, so that TRL processes none again.

    `logprobs` are vLLM's or a `rollout_func`'s.
    """
    rows = prompt_lookup.for_scoring(run.row_loader.builder, prompts, prompt_ids, completion_ids, images)
    completions = [completion_of(ids, logprobs[row] if logprobs else None) for row, ids in enumerate(completion_ids)]
    is_repeatable = run.trl.is_training and not run.trl.tools and not run.has_dropout
    with run.policy.phases.running(phases.MEDIA), run.trl.accelerator.autocast():
        samples = run.policy.end_rollout(rows, completions, run.other_scorers, is_repeatable)
        hinted = None
        if isinstance(run.row_loader, HintedRowLoader):
            for_teacher = zip(rows, run.row_loader.for_teacher(run.rows, prompts), strict=True)
            rows = [replace(row, prompt=prompt) for row, prompt in for_teacher]
            hinted = run.policy.end_rollout(rows, completions, run.other_scorers, is_repeatable=False)
    run.rollout = Rollout(samples, hinted)
    run.trl.log_images([prompt_lookup.pictures_in(sample.segments) for sample in samples])
    return None, []


# TRL scores the rollout under the reference if there is a KL term, and under the policy if that will change meanwhile.


def score_rollout(run: RunState, trls_method: Callable[..., object], *args: object, **kwargs: object) -> object:
    assert run.rollout is not None
    return trls_method(*args, **{**kwargs, run.trl.carrier: run.rollout.samples})


use_reference = reference.use


# 5. TRL runs the reward functions, and makes advantages of their results.


def compute_rewards(
    run: RunState,
    calculate: Callable[..., Tensor],
    rows: list[Batch],
    prompts: list[Messages],
    completions: list[Any],
    completion_ids: list[list[int]],
) -> Tensor:
    """Return the rewards, in the shape `(rows of all processes, reward functions)`."""
    assert run.rollout is not None
    rows = list(map(with_image_columns, rows))
    with run.policy.phases.running(phases.REWARD):
        sound = speech.listen(run.policy.structure, run.rollout.completions, completions)
        given = completions if sound else rewards.read_completions(run, run.rollout, completions)
        with override_attr(run, "reward_inputs", sound):
            run.rewards = calculate(rows, prompts, given, list(map(list, completion_ids)))
    logs.add_to_trls_table(run)
    rewards.show_to_diagnosis(run, run.rollout, completions, run.rewards)
    return run.rewards


def count_loss_tokens(run: RunState, batch: Batch) -> None:
    """Set the denominator of the loss, in which older releases also count the tokens of masked rows."""
    if "num_items_in_batch" not in batch:
        return
    count = (batch["completion_mask"] * batch.get("tool_mask", 1)).sum()
    batch["num_items_in_batch"] = run.trl.accelerator.gather(count).sum().clamp(min=1)


# 6. TRL shuffles the rows and splits them into micro-batches. Within an optimizer step, each group is put together.


def split_into_microbatches(
    run: RunState, split: Callable[[Batch, int], list[Batch]], batch: Batch, count: int
) -> list[Batch]:
    return split(microbatches.with_groups_together(run, batch), count)


# 7. The engine scores a micro-batch's completions on top of their prompts' keys and values.
# 8. TRL computes its loss. Each backward pass stops at those keys and values.
# 9. A group's last backward pass goes on through the prompt, once.


def get_per_token_logps_and_entropies(
    trainer: Trainer, trls_own: Callable[..., tuple[Any, ...]], *args: object, **kwargs: object
) -> tuple[Any, ...]:
    run: RunState = trainer.fastmm
    trl = run.trl
    given = trl.scoring_method.arguments(args, kwargs)
    samples = given.get(trl.carrier)
    if not holds_samples(samples):
        warn_once(
            "Log-probs were asked for without the batch's prompts, so TRL's own code computes them. A subclass "
            f"should pass {trl.carrier}=inputs['{trl.carrier}'] to _get_per_token_logps_and_entropies."
        )
        return trls_own(*args, **kwargs)
    with trl.profiling_scoring():
        return score(run, samples, **trl.scoring_method.request(given))


def score(
    run: RunState,
    samples: list[Sample],
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    logits_to_keep: int,
    batch_size: int | None = None,
    compute_entropy: bool = False,
    compute_aux_loss: bool = False,
    sampling_mask: Tensor | None = None,
) -> tuple[Any, ...]:
    """Score the last `logits_to_keep` tokens of each row. The parameters have the names of TRL's own."""
    policy = run.policy_of(model)
    lengths = attention_mask[:, -logits_to_keep:].sum(1).tolist()
    batch = scoring.scoring_batch(run, policy, samples, input_ids[:, -logits_to_keep:], lengths)
    candidates = None if policy.structure.frames else sampling_mask  # for speech, that entry holds the frames
    batch = replace(batch, candidates=candidates, with_aux_loss=compute_aux_loss)

    def compute() -> tuple[Tensor, Tensor, Tensor | None]:
        scores = scoring.score(run, policy, samples, batch, batch_size or len(batch))
        return scores.logprobs, scores.entropy, scores.aux_loss  # DDP looks for tensors in a tuple

    is_reference_pass = run.trl.is_training and run.trl.has_reference and not torch.is_grad_enabled()
    phase = phases.REFERENCE if is_reference_pass else phases.POLICY
    with run.policy.phases.running(phase), run.trl.accelerator.autocast(), run.sharding.passes(policy):
        logprobs, entropy, aux_loss = as_forward_of(model, compute, input_ids)
    return run.trl.scoring_method.results(logprobs, entropy if compute_entropy else None, aux_loss)


def get_last_hidden_state(trainer: Trainer, trls_own: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    model, ids, mask, count, *_media = inspect.signature(trls_own).bind(*args, **kwargs).args
    return distillation.hidden_states(trainer.fastmm, model, ids, mask, count)


# The optimizer steps. Just before it does, `StepCallback` frees the prefills that are still held.
