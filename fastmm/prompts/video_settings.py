"""Expresses a run's video settings and token budget as settings of the checkpoint's own video processor.

That processor then chooses the same frames and sizes in training and, after an export, in plain transformers.
"""

import copy
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import ProcessorMixin
from transformers.video_processing_utils import BaseVideoProcessor

from fastmm.media.video import MIN_FRAMES
from fastmm.prompts.image_sizing import Settings, apply_settings, area_settings, as_json, copy_with

DEFAULT_FPS, DEFAULT_MAX_FRAMES = 2.0, 64  # for a checkpoint that states none
MIN_PAIR_TOKENS = 64  # under a budget, a pair of frames shrinks to this before frames are dropped
TIMESTAMP_TOKENS = 12  # of the text that some families write before each frame, or pair of frames

_ORIGINAL = "fastmm_video_original"  # an attribute: the replaced settings, which a run on an export restores
# By the name of the video processor's class, less "VideoProcessor".
_AREA_OF_A_FRAME = ("Qwen2VL",)  # `size` bounds each frame
_AREA_OF_A_VIDEO = ("Qwen3VL", "Glm4v", "Glm46V")  # `size` bounds all frames together
_ONE_SIZE = ("SmolVLM", "InternVL", "LlavaOnevision", "LlavaNextVideo", "VideoLlava")
# Two constants of Qwen's video processors.
_FILL_SHARE = 0.9  # frames fill this share of `max_video_tokens`
_MIN_AREA_MARGIN = 1.05  # the bound on a frame's area stays this factor above `shortest_edge`


@dataclass(frozen=True)
class VideoBounds:
    """The limits on one video. None means the checkpoint's own setting."""

    fps: float | None = None
    max_frames: int | None = None
    max_pixels: int | None = None  # of a frame
    tokens: float = math.inf  # of the whole video
    enlarges: bool = True  # small frames may be scaled up to the checkpoint's least size


class VideoSampling:
    """A copy of the checkpoint's video processor that keeps to `bounds`, as far as it has settings for them."""

    def __init__(self, processor: ProcessorMixin, bounds: VideoBounds) -> None:
        self.bounds = bounds
        self.videos: BaseVideoProcessor = copy.copy(processor.video_processor)
        apply_settings(self.videos, getattr(self.videos, _ORIGINAL, {}))
        setattr(self.videos, _ORIGINAL, {})
        family = type(self.videos).__name__.partition("VideoProcessor")[0]
        self.has_one_size = family in _ONE_SIZE
        self.count_is_a_limit = family == "SmolVLM"  # for the others, `num_frames` is what every video gets
        self._bounds_whole_video = family in _AREA_OF_A_VIDEO
        self.token_side = 0  # the side of one token in pixels, or 0 if a frame's tokens do not depend on its area
        self._most_pixels = math.inf  # as the checkpoint's `size` states it
        self._frame_tokens = 0.0  # the fewest tokens that a frame can take, or 0 if unknown
        self._timestamp_share = 0.0  # the share of those that is the frame's timestamp
        self.unstated: set[str] = set()  # the bounds that the processor has no setting for

        if family in (*_AREA_OF_A_FRAME, *_AREA_OF_A_VIDEO):
            self.token_side = self.videos.patch_size * self.videos.merge_size
            self._bound_area(default_options(processor, "videos_kwargs"))
        elif family == "SmolVLM":
            self._frame_tokens = processor.image_seq_len + TIMESTAMP_TOKENS
        if bounds.max_pixels and not self.token_side and not self.has_one_size:
            self.unstated.add("max_pixels")
        self._bound_frames()

    def for_frames(self, count: int) -> BaseVideoProcessor:
        """Return the video processor for a video of `count` frames, with the bounds that depend on that number."""
        if not self.token_side or hasattr(self.videos, "cap_pixels_per_frame"):
            return self.videos
        least, most = self.videos.size["shortest_edge"], self.videos.size["longest_edge"]
        if self._bounds_whole_video:
            most = min(most, count * (self.bounds.max_pixels or math.inf))
        else:
            most = min(most, max(least, self._pixels_in_budget() / count))
        return copy_with(self.videos, **area_settings(self.videos, min(least, most), most))

    def most_frame_pixels(self, count: int) -> float:
        """Return the most pixels that the checkpoint lets the model see of each of `count` frames."""
        return self._most_pixels // count if self._bounds_whole_video else self._most_pixels

    def tokens_needed(self, count: int, size: tuple[int, int]) -> int:
        """Return a budget under which `count` frames of `size` would not be lowered."""
        frame_tokens = self._frame_tokens
        if self.token_side:
            cells = math.prod(side // self.token_side + 1 for side in size)  # each side may have been rounded down
            frame_tokens = max(frame_tokens, cells / 2 / (1 - self._timestamp_share))
        return math.ceil((count + 1) * frame_tokens)

    def _bound_area(self, call_defaults: Mapping[str, Any]) -> None:
        """Set the bounds on the frames' area. An Omni processor's `call_defaults` override its saved `size`."""
        bounds, videos, token = self.bounds, self.videos, self.token_side**2
        given = {**vars(videos), **call_defaults}
        size = call_defaults.get("size") or videos.size
        own_least = given.get("min_pixels") or size["shortest_edge"]
        own_most = self._most_pixels = given.get("max_pixels") or size["longest_edge"]
        frame_most = min(own_most, bounds.max_pixels or math.inf)
        least = own_least if bounds.enlarges and own_least * _MIN_AREA_MARGIN <= frame_most else min(own_least, token)

        pair_tokens = max(1, min(MIN_PAIR_TOKENS, frame_most / token))
        if self._bounds_whole_video:
            self._frame_tokens = (pair_tokens + TIMESTAMP_TOKENS) / 2
            self._timestamp_share = TIMESTAMP_TOKENS / (pair_tokens + TIMESTAMP_TOKENS)
            most = min(own_most, max(MIN_FRAMES * token, self._pixels_in_budget()))
            cap, is_capped = max(1, frame_most // token), bool(bounds.max_pixels)
        else:
            self._frame_tokens = max(pair_tokens, least * _MIN_AREA_MARGIN / token) / 2
            most = frame_most
            cap, is_capped = bounds.tokens / _FILL_SHARE, bounds.tokens < math.inf

        self._set(area_settings(videos, min(least, most), most))
        if (least, most) != (own_least, own_most) and call_defaults.keys() & {"size", "max_pixels"}:
            self.unstated.add("max_pixels")
        if not hasattr(videos, "cap_pixels_per_frame"):
            if is_capped:
                self.unstated.add("max_pixels")
        elif is_capped:
            own_cap = videos.max_video_tokens if videos.cap_pixels_per_frame else math.inf
            self._set({"cap_pixels_per_frame": True, "max_video_tokens": int(min(cap, own_cap))})
        else:
            self._set({"cap_pixels_per_frame": bool(videos.cap_pixels_per_frame)})

    def _pixels_in_budget(self) -> float:
        """Return the pixels in all frames that the token budget allows. Two frames share each token."""
        return self.bounds.tokens * (1 - self._timestamp_share) * 2 * self.token_side**2

    def _bound_frames(self) -> None:
        """Set the sampling rate and the most frames."""
        bounds, videos = self.bounds, self.videos
        own_fps, own_count = getattr(videos, "fps", None), getattr(videos, "num_frames", None) or 0
        limit_name = "num_frames" if self.count_is_a_limit else "max_frames"
        has_fixed_count = bool(own_count) and not own_fps and not self.count_is_a_limit
        own_most = getattr(videos, limit_name, None)
        if not self._frame_tokens:  # nothing says what a frame costs
            own_most = own_count if has_fixed_count else min(own_most or math.inf, DEFAULT_MAX_FRAMES)
        in_budget = bounds.tokens / self._frame_tokens if self._frame_tokens else math.inf
        most = int(max(MIN_FRAMES, min(bounds.max_frames or own_most or DEFAULT_MAX_FRAMES, in_budget)))
        self.max_frames = most - most % 2 if self.token_side else most
        self.fps = bounds.fps or own_fps or DEFAULT_FPS

        self._set({"do_sample_frames": True})
        if has_fixed_count and not bounds.fps:
            self._set({"num_frames": min(own_count, self.max_frames)})
            return
        self._set({"fps": self.fps, **({"num_frames": None} if has_fixed_count else {})})
        if self.count_is_a_limit or hasattr(videos, "max_frames"):
            self._set({limit_name: self.max_frames})
        else:
            self.unstated.add("max_frames")
        if getattr(videos, "video_sampling", None):  # SmolVLM reads these over its other settings when it is loaded
            self._set({"video_sampling": {**videos.video_sampling, "fps": self.fps, "max_frames": self.max_frames}})

    def _set(self, settings: Settings) -> None:
        for name in settings:
            getattr(self.videos, _ORIGINAL).setdefault(name, as_json(getattr(self.videos, name, None)))
        apply_settings(self.videos, settings)


def default_options(processor: ProcessorMixin, group: str) -> Mapping[str, Any]:
    """Return one group of the options that a processor passes to its components, such as "videos_kwargs".

    Newer processors hold them as an attribute. Older ones hold them in a class that stands beside their own.
    """
    if getattr(processor, group, None):
        return getattr(processor, group)
    for owner in type(processor).__mro__:
        options_class = vars(sys.modules[owner.__module__]).get(f"{owner.__name__}Kwargs")
        if options_class is not None:
            return getattr(options_class, "_defaults", {}).get(group, {})
    return {}
