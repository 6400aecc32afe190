"""Scoring micro-batches under the reference and the policy, in the shape of TRL's padded batches."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from fastmm.patches.offline.state import Microbatch, OfflineRun
from fastmm.sft.responses import IGNORE_INDEX
from fastmm.training.scoring import as_forward_of, batch_of_examples
from fastmm.training.types import Scores, ScoringBatch
from fastmm.utils import phases


@torch.no_grad()
def score_reference(run: OfflineRun, microbatches: Sequence[Microbatch]) -> None:
    """Score several micro-batches in one call, so that a prompt is read once for all its completions."""
    separate = run.trl.reference_model
    policy = run.policy if separate is None else run.policy_of(separate)
    examples = [example for own in microbatches for examples in own.examples.values() for example in examples]
    prompts = [prompt for own in microbatches for prompts in own.prompts.values() for prompt in prompts]
    ranks = {prompt: rank for rank, prompt in enumerate(policy.in_scoring_order(prompts))}
    order = sorted(range(len(prompts)), key=lambda row: ranks[prompts[row]])
    columns = max(count for own in microbatches for count in own.columns.values())
    batch = batch_of_examples(
        policy.structure, [examples[row] for row in order], [prompts[row] for row in order], columns
    )

    weights = policy.reference() if policy.reference_weights else nullcontext()
    with (
        run.policy.phases.running(phases.REFERENCE),
        run.trl.accelerator.autocast(),
        weights,
        run.sharding.passes(policy),
    ):
        scores = policy.score(batch, 1)
    sizes = [len(rows) for own in microbatches for rows in own.prompts.values()]
    places = iter(torch.tensor(order).argsort().split(sizes))
    for own in microbatches:
        by_prefix = {prefix: (next(places), slice(count)) for prefix, count in own.columns.items()}
        own.reference = {prefix: Scores(scores.logprobs[at], scores.entropy[at]) for prefix, at in by_prefix.items()}


def score_policy(run: OfflineRun, model: nn.Module, microbatch: Microbatch) -> None:
    """Score a micro-batch, with gradients if those are on. KTO's rows for its KL term get none."""
    trl = run.trl
    batch = replace(_batch(run, microbatch, ""), statistics=trl.statistics, with_aux_loss=trl.has_aux_loss)
    for_kl = _batch(run, microbatch, "KL_") if "KL_" in microbatch.examples else None
    upcoming = [prompt for later in microbatch.upcoming for prompt in later.prompts[""]]
    found: dict[str, Scores] = {}

    def compute() -> tuple[Tensor, Tensor | None]:
        found[""], of_kl = run.policy.score_with_others(batch, for_kl, upcoming)
        if of_kl is not None:
            found["KL_"] = of_kl
        return found[""].logprobs, found[""].aux_loss  # DDP looks for tensors in a tuple

    with run.policy.phases.running(phases.POLICY), trl.accelerator.autocast(), run.sharding.passes(run.policy):
        logprobs, aux_loss = as_forward_of(model, compute, batch.tokens)
    if torch.is_grad_enabled() and not logprobs.requires_grad:  # only the encoder trains, and these rows are text
        logprobs.requires_grad_()
    own = replace(found[""], logprobs=logprobs, entropy=found[""].entropy.detach(), aux_loss=aux_loss)
    microbatch.policy = {**found, "": own}


def as_output(scores: Scores, labels: Tensor) -> SimpleNamespace:
    """Return scores under the names of the output of TRL's fused head."""
    values = {"log_probs": scores.logprobs, "entropy": scores.entropy, "aux_loss": scores.aux_loss}
    values.update(scores.statistics.items())
    on_device = {name: None if value is None else value.to(labels.device) for name, value in values.items()}
    return SimpleNamespace(**on_device, label_mask=labels[:, 1:] != IGNORE_INDEX)


def _batch(run: OfflineRun, microbatch: Microbatch, prefix: str) -> ScoringBatch:
    examples, prompts = microbatch.examples[prefix], microbatch.prompts[prefix]
    return batch_of_examples(run.policy.structure, examples, prompts, microbatch.columns[prefix])
