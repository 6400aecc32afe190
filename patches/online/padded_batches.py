"""The hooks for releases of TRL that sample on the processor's padded tensors, and not on lists of ids."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastmm.patches.online import hooks
from fastmm.patches.online.adapter import Batch
from fastmm.patches.online.rows import Messages
from fastmm.patches.online.state import RunState
from fastmm.patches.online.token_ids import PromptIds, ids_for_trl

# Entries that fastmm adds to the processor's batch, and that TRL does not look at.
_PROMPTS = "fastmm_prompts"
_COMPLETION_IDS = "fastmm_completion_ids"  # absent when vLLM samples


def tokenize(run: RunState, conversations: Sequence[Messages]) -> Batch:
    prompt_ids = hooks.tokenize(run, conversations).prompt_ids
    masks = [[1] * len(ids) for ids in prompt_ids]
    return {
        "input_ids": _padded(prompt_ids, run.trl.tokenizer.pad_token_id, "left"),
        "attention_mask": _padded(masks, 0, "left"),
        _PROMPTS: [ids.prompt for ids in prompt_ids],
    }


def generate(run: RunState, batch: Batch) -> tuple[Tensor, Tensor]:
    """The completions, and the whole rows."""
    completion_ids = hooks.generate(run, _prompt_ids(batch), None).completion_ids
    batch[_COMPLETION_IDS] = completion_ids
    completions = _padded(completion_ids, run.trl.tokenizer.pad_token_id, "right").to(batch["input_ids"].device)
    return completions, torch.cat([batch["input_ids"], completions], 1)


def find_ends(run: RunState, batch: Batch, completions: Tensor) -> Tensor:
    """Where each row stopped. TRL knows one end token, and would train on the padding after any other."""
    if _COMPLETION_IDS not in batch:
        return torch.isin(completions, completions.new_tensor(run.trl.eos_token_ids))
    is_end = torch.zeros_like(completions, dtype=torch.bool)
    for row, ids in enumerate(batch[_COMPLETION_IDS]):
        is_end[row, len(ids) - 1] = not run.trl.is_truncated(ids.completion)
    return is_end


def collect_rollout(
    run: RunState, batch: Batch, conversations: Sequence[Messages], completion_ids: Sequence[list[int]]
) -> Batch:
    """What TRL passes to scoring, in place of the processor's batch."""
    completion_ids = batch.get(_COMPLETION_IDS, completion_ids)
    forward_kwargs, _ = hooks.collect_rollout(run, conversations, _prompt_ids(batch), completion_ids, None, None)
    return forward_kwargs


def _prompt_ids(batch: Batch) -> list[PromptIds]:
    return list(map(ids_for_trl, batch[_PROMPTS]))


def _padded(rows: Sequence[Sequence[int]], value: int, side: str) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, value, side)
