"""From the data loader's batches to those that TRL's loss gets, each with its `Microbatch` for the engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmm.patches.offline.rows import PendingBatch
from fastmm.patches.offline.state import MICROBATCH, Microbatch, OfflineRun
from fastmm.prompts.prompt import Prompt
from fastmm.sft.examples import Example, Examples
from fastmm.utils.logging import warn_once

_TOKENS = ("input_ids", "attention_mask", "completion_mask")
_NOT_FOR_THE_MODEL = ("label", "ref_logps", "ref_KL_logps", "ref_chosen_logps", "ref_rejected_logps")
_TEXT_ENTRIES = {*_TOKENS, *(f"KL_{name}" for name in _TOKENS), *_NOT_FOR_THE_MODEL}

Inputs = Mapping[str, Any]


def prepare(run: OfflineRun, batches: Sequence[Inputs], is_training: bool) -> list[Inputs]:
    """Return the batches of one step as TRL's loss takes them. On the fallback those hold the padded media."""
    run.refresh_policies()
    microbatches = [_microbatch(run, batch) for batch in batches]
    known = [microbatch for microbatch in microbatches if microbatch is not None]
    reason = run.trl.needs_own_forward(is_training)
    if reason is None and len(known) < len(batches):
        reason = "the collator is not fastmm's, and its batches hold more than tokens with padding on the right"
    if reason is not None:
        tell_fallback(reason)
        run.latest = known[-1] if known else None
        return [dict(batch) if isinstance(batch, PendingBatch) else batch for batch in batches]

    _share_prompts(run, known)
    prepared: list[Inputs] = []
    for number, (batch, microbatch) in enumerate(zip(batches, known, strict=True)):
        microbatch.upcoming = known[number + 1 :]
        prepared.append({**(batch.tokens if isinstance(batch, PendingBatch) else batch), MICROBATCH: microbatch})
    return prepared


def tell_fallback(reason: str) -> None:
    warn_once(f"Batches run padded, through the model's own slower forward, because {reason}.")


def _microbatch(run: OfflineRun, batch: Inputs) -> Microbatch | None:
    source = batch if isinstance(batch, PendingBatch) else None
    if source is not None and run.row_loader is not None:
        examples, batch = run.row_loader.collator.examples(source.rows), source.tokens
    elif (examples := _text_examples(batch)) is None:  # type: ignore[assignment]
        return None
    rows = len(examples[""])
    is_preferred = None
    if run.trl.method != "SFT":
        is_preferred = batch["label"].tolist() if "label" in batch else [row < rows // 2 for row in range(rows)]
    columns = {prefix: batch[f"{prefix}input_ids"].shape[1] - 1 for prefix in examples}
    return Microbatch(examples, columns, is_preferred, source)


def _text_examples(batch: Inputs) -> Examples | None:
    """Read a preference batch of text back into examples, or return None if it is anything else."""
    if not set(_TOKENS) <= batch.keys() <= _TEXT_ENTRIES:
        return None
    examples: dict[str, list[Example]] = {}
    for prefix in ("", "KL_") if "KL_input_ids" in batch else ("",):
        rows = zip(*(batch[prefix + name].cpu() for name in _TOKENS), strict=True)
        own = [_text_example(*row) for row in rows]
        if None in own:
            return None
        examples[prefix] = [example for example in own if example is not None]
    return examples


def _text_example(ids: Tensor, attended: Tensor, in_completion: Tensor) -> Example | None:
    length = int(attended.sum())
    if not length or not attended[:length].all():
        return None
    trained = in_completion[:length].bool()
    start = int(torch.cat([trained[1:], trained.new_ones(1)]).int().argmax()) + 1  # the first token with a loss
    return Example(Prompt(ids[:start]), ids[start:length], trained)


def _share_prompts(run: OfflineRun, microbatches: Sequence[Microbatch]) -> None:
    """Choose what is prefilled for each example of a step, so that no prompt and no shared prefix is read twice."""
    given = [example.prompt for own in microbatches for examples in own.examples.values() for example in examples]
    if run.trl.method == "SFT":
        chosen = dict(zip(given, run.policy.prompts_of_rows(given), strict=True))
    else:
        texts: dict[tuple[int, ...], Prompt] = {}
        chosen = {own: own if own.media else texts.setdefault(tuple(own.ids.tolist()), own) for own in given}
    for microbatch in microbatches:
        by_prefix = microbatch.examples.items()
        microbatch.prompts = {prefix: [chosen[example.prompt] for example in own] for prefix, own in by_prefix}
