"""Video for Qwen's Omni processors, which weave a video's sound in among its frames."""

import copy
from collections.abc import Sequence
from typing import Any

from fastmm.errors import RowError
from fastmm.prompts.media_loader import Decoded


def process(processor: Any, text: str, parts: Sequence[Decoded], options: dict[str, Any]) -> dict[str, Any]:
    """Process rendered `text`. `options` already holds the images and the frames."""
    clips = [part.medium for part in parts if part["type"] == "video"]
    heard = {clip.sound is not None for clip in clips}
    if len(heard) > 1:
        raise RowError(
            "The model takes use_audio_in_video once for a whole prompt. Give all its videos the same value."
        )

    # The processor assumes one frame rate for all videos, and ignores their metadata.
    def with_true_rates(inputs: Any, *args: Any, **kwargs: Any) -> str:
        inputs["video_second_per_grid"] = [processor.video_processor.temporal_patch_size / clip.fps for clip in clips]
        return processor.replace_video_token(inputs, *args, **kwargs)

    timed = copy.copy(processor)
    timed.replace_video_token = with_true_rates
    if heard == {False}:
        return dict(timed(text=[text], **options))

    sounds = [part for part in parts if part["type"] != "image"]
    options = {
        **options,
        "audio": [(part.medium.sound if part["type"] == "video" else part.medium).samples for part in sounds],
    }
    numbers = iter(range(len(clips)))
    options["audio_from_video_indices"] = [next(numbers) if part["type"] == "video" else None for part in sounds]
    # The model needs the flag too, in every pass, to give sound and frames the same positions.
    return {**timed(text=[text], load_audio_from_video=True, **options), "use_audio_in_video": True}
