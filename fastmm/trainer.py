"""The collator and the supervised trainer, under the names that notebooks import them by."""

from trl import SFTConfig, SFTTrainer

from fastmm.sft.collator import VisionDataCollator
from fastmm.unsloth_compat.names import look_up

__all__ = ["UnslothTrainer", "UnslothTrainingArguments", "UnslothVisionDataCollator", "VisionDataCollator"]

UnslothTrainer = SFTTrainer
UnslothTrainingArguments = SFTConfig
UnslothVisionDataCollator = VisionDataCollator


def __getattr__(name: str) -> object:
    return look_up(__name__, name)
