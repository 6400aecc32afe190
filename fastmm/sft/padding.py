"""The loader's tokenizer pads on the left, to generate. A user's own collator still pads as the checkpoint does."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase, Trainer

from fastmm.models.adapter.origin import origin_of
from fastmm.sft.collator import VisionDataCollator
from fastmm.utils.hf_compat import tokenizer_of
from fastmm.utils.scoped import override_attr


def pad_as_stored(trainer: Trainer) -> None:
    """Keep padding from coming before a row, where the loss would ask it to predict the row's first token."""
    origin = origin_of(trainer.model)
    if origin is None or origin.padding_side != "right" or isinstance(trainer.data_collator, VisionDataCollator):
        return
    trainer.data_collator = _PadsRight(trainer.data_collator, tokenizer_of(origin.processor))


@dataclass(frozen=True)
class _PadsRight:
    collator: Callable[[list[object]], object]
    tokenizer: PreTrainedTokenizerBase

    def __call__(self, rows: list[object]) -> object:
        with override_attr(self.tokenizer, "padding_side", "right"):
            return self.collator(rows)
