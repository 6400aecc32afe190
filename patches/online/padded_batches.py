"""The hooks for releases of TRL that sample on the processor's padded tensors, and not on lists of ids."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastmm.patches.online import hooks
from fastmm.patches.online.prompt_lookup import PromptIds, ids_for_trl
from fastmm.patches.online.rows import Messages
from fastmm.patches.online.state import RunState
from fastmm.patches.trainer.adapter import Batch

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


def collect_rollout(run: RunState, batch: Batch, conversations: Sequence[Messages], completions: Tensor) -> Tensor:
    """Make the `Rollout`, and return a mask of the token at which each row stopped.

    TRL knows only one end token, and would train on the padding after any other.
    """
    completion_ids = batch.get(_COMPLETION_IDS) or [_up_to_its_end(run, row) for row in completions.tolist()]
    hooks.collect_rollout(run, conversations, _prompt_ids(batch), completion_ids, None, None)
    is_end = torch.zeros_like(completions, dtype=torch.bool)
    for row, ids in enumerate(completion_ids):
        has_ended = ids[-1] in run.trl.eos_token_ids if run.trl.uses_vllm else not run.trl.is_truncated(ids.completion)
        is_end[row, len(ids) - 1] = has_ended
    return is_end


def _up_to_its_end(run: RunState, padded: list[int]) -> list[int]:
    ends = run.trl.eos_token_ids
    return next((padded[: index + 1] for index, token in enumerate(padded) if token in ends), padded)


def _prompt_ids(batch: Batch) -> list[PromptIds]:
    return list(map(ids_for_trl, batch[_PROMPTS]))


def _padded(rows: Sequence[Sequence[int]], value: int, side: str) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, value, side)
