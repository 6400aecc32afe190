"""`train_on_responses_only`, for a trainer that is already built."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from datasets import Dataset

from fastmm.notices import warn_once
from fastmm.sft.collator import VisionDataCollator
from fastmm.sft.responses import IGNORED, Turns


def train_on_responses_only(
    trainer: Any, instruction_part: str | None = None, response_part: str | None = None, *, num_proc: int | None = None
) -> Any:
    """Mask all but the assistant's turns, and return the trainer. The parts default to the chat template's own."""
    turns = Turns(trainer.processing_class, instruction_part, response_part)
    if isinstance(trainer.data_collator, VisionDataCollator):
        trainer.data_collator.turns = turns
    else:
        trainer.train_dataset, trainer.eval_dataset = (
            _labelled(rows, turns, num_proc) for rows in (trainer.train_dataset, trainer.eval_dataset)
        )
    return trainer


def _labelled(rows: Any, turns: Turns, num_proc: int | None) -> Any:
    if rows is None or isinstance(rows, dict):
        return rows and {name: _labelled(split, turns, num_proc) for name, split in rows.items()}
    if "input_ids" not in next(iter(rows)):
        raise ValueError(
            "train_on_responses_only needs rows that SFTTrainer has tokenized, or fastmm's VisionDataCollator. "
            "Remove skip_prepare_dataset, or pass data_collator=VisionDataCollator(model, processor)."
        )
    options = {"num_proc": num_proc} if isinstance(rows, Dataset) else {}
    labelled = rows.map(_labels, fn_kwargs={"turns": turns}, **options)
    kept = labelled.filter(lambda row: any(label != IGNORED for label in row["labels"][1:]), **options)
    if next(iter(kept), None) is None:
        raise ValueError(
            f"No row holds response_part={turns.response_part!r} and then a response, so nothing would be trained. "
            "Use the text that opens an assistant's turn in this chat template, or raise max_length."
        )
    if isinstance(rows, Dataset) and len(kept) < len(rows):
        warn_once(f"{len(rows) - len(kept)} of {len(rows)} rows have no response within max_length, and are left out.")
    return kept


def _labels(row: Mapping[str, Any], turns: Turns) -> dict[str, list[int]]:
    ids = row["input_ids"]
    documents = pairwise(accumulate(row.get("seq_lengths") or [len(ids)], initial=0))  # several, when packed
    inside = [flag for start, end in documents for flag in turns.responses(ids[start:end])]
    return {"labels": [label if flag else IGNORED for label, flag in zip(row.get("labels", ids), inside, strict=True)]}
