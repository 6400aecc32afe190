"""`train_on_responses_only`, for a trainer that is already built."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from datasets import Dataset

from fastmm.data.rows import Rows
from fastmm.notices import warn_once
from fastmm.sft.collator import VisionDataCollator
from fastmm.sft.responses import IGNORE_INDEX, ResponseMasker

if TYPE_CHECKING:  # importing it is slow
    from transformers import Trainer


def train_on_responses_only(
    trainer: "Trainer",
    instruction_part: str | None = None,
    response_part: str | None = None,
    *,
    num_proc: int | None = None,
) -> "Trainer":
    """Mask all but the assistant's turns, and return the trainer. The parts default to the chat template's own."""
    masker = ResponseMasker(trainer.processing_class, instruction_part, response_part)
    if isinstance(trainer.data_collator, VisionDataCollator):
        trainer.data_collator.response_masker = masker
        return trainer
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


def _labels(row: Mapping[str, list[int]], masker: ResponseMasker) -> dict[str, list[int]]:
    ids = row["input_ids"]
    lengths = row.get("seq_lengths") or [len(ids)]  # a packed row holds several conversations
    mask = []
    for start, end in pairwise(accumulate(lengths, initial=0)):
        mask += masker.mask(ids[start:end])
    labels = row.get("labels", ids)
    return {"labels": [label if kept else IGNORE_INDEX for label, kept in zip(labels, mask, strict=True)]}


def _has_a_label(row: Mapping[str, list[int]]) -> bool:
    """The first token is never predicted, so its label does not count."""
    return any(label != IGNORE_INDEX for label in row["labels"][1:])
