"""`train_on_responses_only`, for a trainer that is already built."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import torch
from datasets import Dataset

from fastmm.data.rows import Rows
from fastmm.sft.collator import VisionDataCollator
from fastmm.sft.responses import IGNORE_INDEX, MaskOptions, ResponseMasker
from fastmm.utils.hf_compat import Processor
from fastmm.utils.logging import warn_once

if TYPE_CHECKING:  # importing it is slow
    from transformers import Trainer

Batch = Mapping[str, Any]  # each column is a list of rows, or a tensor


def train_on_responses_only(
    trainer: "Trainer | None",
    instruction_part: str | None = None,
    response_part: str | None = None,
    force_match: bool = True,
    tokenizer: Processor | None = None,
    return_function: bool = False,
    num_proc: int | None = None,
    last_response_only: bool = False,
    mask_out_tokens: Sequence[str] | str | None = None,
) -> "Trainer | Callable[[Batch], Batch]":
    """Mask all but the assistant's turns, and return the trainer. The parts default to the chat template's own.

    They are found whatever white space is around them, so both values of `force_match` give the same labels.
    `return_function=True` leaves the trainer alone, and returns a function from a batch of `input_ids` to its `labels`.
    """
    if trainer is None and (tokenizer is None or not return_function):
        raise ValueError("Without a trainer, train_on_responses_only needs tokenizer= and return_function=True.")
    processor = tokenizer or trainer.processing_class  # type: ignore[union-attr]
    options = MaskOptions(instruction_part, response_part, last_response_only, mask_out_tokens)
    if trainer is None or return_function:
        return partial(_batch_labels, masker=ResponseMasker(processor, options))
    if isinstance(trainer.data_collator, VisionDataCollator):
        trainer.data_collator.train_on_responses_only(options)
        return trainer
    masker = ResponseMasker(processor, options)
    train_dataset = _labelled(trainer.train_dataset, masker, num_proc)
    eval_dataset = _labelled(trainer.eval_dataset, masker, num_proc)
    trainer.train_dataset, trainer.eval_dataset = train_dataset, eval_dataset
    return trainer


def _labelled(rows: Rows, masker: ResponseMasker, num_proc: int | None) -> Rows:
    """Return the tokenized rows with labels for their responses alone, less those that have no response."""
    if rows is None:
        return None
    if isinstance(rows, dict):
        return {name: _labelled(split, masker, num_proc) for name, split in rows.items()}
    if "input_ids" not in next(iter(rows)):
        raise ValueError(
            "train_on_responses_only needs rows that SFTTrainer has tokenized, or fastmm's VisionDataCollator. "
            "Remove skip_prepare_dataset, or pass data_collator=VisionDataCollator(model, processor)."
        )
    options = {"num_proc": num_proc} if isinstance(rows, Dataset) else {}
    kept = rows.map(_labels, fn_kwargs={"masker": masker}, **options).filter(_has_a_label, **options)
    if next(iter(kept), None) is None:
        raise ValueError(
            f"No row holds response_part={masker.response_part!r} and then a response, so nothing would be trained. "
            "Use the text that opens an assistant's turn in this chat template, or raise max_length."
        )
    if isinstance(rows, Dataset) and len(kept) < len(rows):
        warn_once(f"{len(rows) - len(kept)} of {len(rows)} rows have no response within max_length, and are left out.")
    return kept


def _batch_labels(batch: Batch, masker: ResponseMasker) -> Batch:
    columns = {name: batch[name] for name in ("input_ids", "labels", "seq_lengths") if name in batch}
    labels = []
    for number in range(len(batch["input_ids"])):
        row = {name: list(map(int, column[number])) for name, column in columns.items()}
        labels.append(_labels(row, masker)["labels"])
    if isinstance(batch["input_ids"], torch.Tensor):
        return {"labels": batch["input_ids"].new_tensor(labels)}
    return {"labels": labels}


def _labels(row: Mapping[str, list[int]], masker: ResponseMasker) -> dict[str, list[int]]:
    ids = row["input_ids"]
    lengths = row.get("seq_lengths") or [len(ids)]  # a packed row holds several conversations
    mask = []
    for start, end in pairwise(accumulate(lengths, initial=0)):
        mask += masker.mask(ids[start:end])
    labels = row.get("labels", ids)
    return {"labels": [label if kept else IGNORE_INDEX for label, kept in zip(labels, mask, strict=True)]}


def _has_a_label(row: Mapping[str, list[int]]) -> bool:
    """Return whether any token has a loss. The first token is never predicted, so its label does not count."""
    return any(label != IGNORE_INDEX for label in row["labels"][1:])
