"""The seam that gives TRL's loss its log-probs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmm.engine import phases
from fastmm.engine.engine import Engine, Scores, ScoringBatch
from fastmm.notices import warn_once
from fastmm.patches.grpo import speech, zero_advantage
from fastmm.patches.grpo.microbatches import prompts_to_keep
from fastmm.prompts.prompt import Prompt
from fastmm.scoped import override_attr

# A pass without gradients keeps no activations, so it may take more rows at once than a micro-batch has.
NO_GRAD_TOKENS = 8192


def holds_prompts(entry: Any) -> bool:
    return isinstance(entry, list) and bool(entry) and isinstance(entry[0], Prompt)


def engine_takes(entry: Any) -> bool:
    if not holds_prompts(entry):
        warn_once(
            "Log-probs were asked for without the batch's prompts, so TRL's own code computes them. A subclass "
            "should pass pixel_values=inputs['pixel_values'] to _get_per_token_logps_and_entropies."
        )
    return holds_prompts(entry)


def score(
    trainer: Any,
    model: torch.nn.Module,
    prompts: Sequence[Prompt],
    input_ids: Tensor,
    attention_mask: Tensor,
    columns: int,
    batch_size: int | None,
    with_entropy: bool,
    with_aux_loss: bool = False,
    candidates: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Log-probs, entropies and the mixture-of-experts loss of the last `columns` tokens of each row."""
    engine: Engine = trainer.fastmm.engine(model)
    whole = ScoringBatch(prompts, input_ids[:, -columns:], attention_mask[:, -columns:].sum(1).tolist(), candidates)
    if engine.runner.structure.frames:
        whole = speech.replaying(whole)
    training = torch.is_grad_enabled() and engine is trainer.fastmm.policy
    idle = zero_advantage.idle_rows(trainer, whole) if training else []
    rows = zero_advantage.without(whole, idle)
    size = batch_size or len(prompts)
    if not torch.is_grad_enabled() and not with_aux_loss:
        size = max(size, NO_GRAD_TOKENS // input_ids.shape[1])
    needed_later = prompts_to_keep(trainer, prompts, engine.kept) if torch.is_grad_enabled() else []

    def compute() -> tuple[Tensor, Tensor | None, Tensor | None]:
        chunks = []
        for start in range(0, len(prompts), size):
            following = [] if torch.is_grad_enabled() else prompts[start + size : start + size + 1]
            chunks.append(engine.score(rows[start : start + size], [*needed_later, *following], with_aux_loss))
        logprobs, entropy = torch.cat([c.logprobs for c in chunks]), torch.cat([c.entropy for c in chunks])
        if idle:
            known = zero_advantage.for_the_metrics(trainer, engine, whole, idle)
            logprobs, entropy = logprobs + known.logprobs, entropy + known.entropy
        if training and (zero := zero_advantage.zero_gradients(trainer, engine, rows)) is not None:
            logprobs = logprobs + zero
        aux_loss = torch.stack([_aux_loss(engine, chunk) for chunk in chunks]).mean() if with_aux_loss else None
        return logprobs, entropy if with_entropy else None, aux_loss

    is_reference = trainer.model.training and not torch.is_grad_enabled() and trainer.beta
    name = "reference" if is_reference else "policy"
    with trainer.fastmm.policy.phases.running(getattr(phases, name.upper())), trainer.accelerator.autocast():
        logprobs, entropy, aux_loss = _as_forward_of(model, compute, input_ids)
        if torch.is_grad_enabled():
            trainer.fastmm.watch.scored(rows, logprobs)
            if not logprobs.requires_grad:  # no trainable weight was used: the backward has nothing to do
                logprobs.requires_grad_()
    return logprobs, entropy, aux_loss


def _aux_loss(engine: Engine, scores: Scores) -> Tensor:
    """Over every row's prompt and completion, as if each row had been run whole."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not scores.routers:
        return scores.logprobs.new_zeros(())
    chosen = engine.runner.structure.text_config.num_experts_per_tok
    return load_balancing_loss_func(scores.routers, scores.routers[0].shape[1], chosen).to(scores.logprobs.device)


def _as_forward_of(model: torch.nn.Module, compute: Callable[[], Any], example: Tensor) -> Any:
    """DDP reduces gradients only if it saw one forward before the backward. Make `compute` that forward."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, torch.nn.parallel.DistributedDataParallel) or not torch.is_grad_enabled():
        return compute()
    inner, own_forward = model.module, model.module.forward

    def forward(_: Tensor) -> Any:
        with override_attr(inner, "forward", own_forward):
            return compute()

    with override_attr(inner, "forward", forward):
        return model(example)
