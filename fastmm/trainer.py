"""The collator, under the module name that notebooks import it from."""

from fastmm.sft.collator import VisionDataCollator

__all__ = ["UnslothVisionDataCollator", "VisionDataCollator"]

UnslothVisionDataCollator = VisionDataCollator
