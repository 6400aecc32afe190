"""Decodes a video part: the frames that the model's own processor would choose, at the size that it would give them."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as transforms
from transformers import ProcessorMixin

from fastmm.data.options import PartOptions, as_keywords
from fastmm.data.placement import Notes
from fastmm.media.sizes import Bounds, Size, checked
from fastmm.media.sources import Source, describe
from fastmm.media.video import MAX_FRAMES, MIN_FRAMES, Clip, Footage, FrameResizer, load_video
from fastmm.prompts.video_settings import MIN_PAIR_TOKENS, VideoBounds, VideoSampling
from fastmm.utils.errors import RowError

_RESIZE_ONLY = {"do_sample_frames": False, "do_rescale": False, "do_normalize": False}
_LEAST_FRAMES = 4  # that Qwen's processors sample


def decode_video(
    processor: ProcessorMixin, source: Source, options: PartOptions, bounds: VideoBounds, notes: Notes
) -> Clip:
    """Load a video as the part's `options` ask, within `bounds`."""
    if bool(options.resized_width) != bool(options.resized_height):
        raise RowError("One video has only one of resized_width and resized_height. Give it both.")
    sampling = VideoSampling(processor, bounds)
    unbounded = VideoSampling(processor, replace(bounds, tokens=math.inf))

    def plan(footage: Footage) -> tuple[Sequence[int], FrameResizer]:
        indices = _frame_indices(sampling, options, footage)
        return indices, _resizer(sampling, _frame_size(sampling, options, footage, len(indices)))

    clip = load_video(source, plan, unbounded.fps, options.video_start, options.video_end)
    clip = replace(clip, token_side=sampling.token_side, is_sized=bool(sampling.token_side or sampling.has_one_size))
    count = len(_frame_indices(unbounded, options, clip.footage))
    size = _frame_size(unbounded, options, clip.footage, count) if sampling.token_side else clip.size
    notes.update(_unmet(source, clip.footage, count, options, unbounded))
    if (len(clip.frames), clip.size) == (count, size):
        return clip
    notes["video lowered"] = (
        f"The video {describe(source)} was lowered from {count} frames of {size[0]}x{size[1]} to {clip.summary}, to "
        f"fit the {bounds.tokens:.0f} tokens that a video has of the prompt's room. For more, raise max_seq_length."
    )
    share = len(clip.frames) * clip.pixels / (count * math.prod(size))
    return replace(clip, share=share, tokens_needed=unbounded.tokens_needed(count, size))


def lowered(clip: Clip, share: float) -> Clip:
    """Return the clip with about `share` of its tokens. Frames are shrunk, if that helps, before any are dropped."""
    side, count, size = clip.token_side, len(clip.frames), clip.size
    if side:
        tokens = clip.pixels / side**2
        floor = min(tokens, MIN_PAIR_TOKENS)
        wanted = share * tokens if share * tokens >= floor else math.sqrt(share * tokens * floor)
        wanted = min(wanted, share * tokens * count / MIN_FRAMES)
        width, height = (max(1, int(length / side * math.sqrt(wanted / tokens))) for length in size)
        size = (width * side, height * side)
    step = 2 if side else 1  # frames come in pairs
    kept = min(count, max(MIN_FRAMES, int(share * count * clip.pixels / math.prod(size)) // step * step))
    places = np.linspace(0, count - 1, kept).round().astype(int)
    frames = np.stack([_scaled(clip.frames[place], size, Image.Resampling.BICUBIC) for place in places])
    return replace(clip, frames=frames, indices=tuple(clip.indices[place] for place in places))


def _frame_indices(sampling: VideoSampling, options: PartOptions, footage: Footage) -> Sequence[int]:
    """Return the processor's choice, or evenly spaced frames where it has no setting for what is asked."""
    asked = options.nframes
    available = min(footage.frames, MAX_FRAMES)
    if asked:
        count = min(asked, available)
        count -= count % 2 if sampling.token_side and footage.is_file else 0
    elif footage.is_file:
        count = min(max(_LEAST_FRAMES, int(footage.seconds * sampling.fps)), available, sampling.max_frames) // 2 * 2
    else:  # a list of frames has been sampled already
        count = min(available, sampling.max_frames)
    count = max(MIN_FRAMES, count)

    chosen = _processors_choice(sampling, footage, asked and count) if footage.is_file else []
    least = MIN_FRAMES if sampling.token_side else 1
    if (len(chosen) == count) if asked else (least <= len(chosen) <= sampling.max_frames):
        return chosen
    if not asked and len(chosen) > sampling.max_frames:
        count = sampling.max_frames
    return [index * footage.frames // count for index in range(count)]


def _processors_choice(sampling: VideoSampling, footage: Footage, count: int | None) -> list[int]:
    """Return the frames that the processor samples, or none if it refuses, as for a video with too few."""
    videos = sampling.videos
    sample = getattr(videos, "sample_frames", None)
    if sample is None or "video" in inspect.signature(sample).parameters:  # an older release samples decoded frames
        return []
    options = {name: getattr(videos, name, None) for name in videos.valid_kwargs.__annotations__}
    if count:
        options.update(num_frames=count, fps=footage.fps if sampling.count_is_a_limit else None)
    try:
        return sorted(min(int(index), footage.frames - 1) for index in sample(metadata=footage.metadata(), **options))
    except (ValueError, TypeError, ZeroDivisionError):
        return []


def _frame_size(sampling: VideoSampling, options: PartOptions, footage: Footage, count: int) -> Size:
    """Return the size to scale the frames to. If their tokens depend on their area, it is the one the model sees."""
    size = checked(Bounds(options.min_pixels).scaled(options.resized(footage.size)))
    if not sampling.token_side:
        return Bounds(max_pixels=sampling.bounds.max_pixels).scaled(size)
    # Processing a tensor on the meta device gives the shape, and costs nothing.
    shape = torch.empty(count, 3, size[1], size[0], dtype=torch.uint8, device="meta")
    videos = sampling.for_frames(count)
    _, rows, columns = videos([shape], **_RESIZE_ONLY, input_data_format="channels_first")["video_grid_thw"][0].tolist()
    return columns * videos.patch_size, rows * videos.patch_size


def _resizer(sampling: VideoSampling, size: Size) -> FrameResizer:
    """Return a function that scales one frame exactly as the processor would, so no full-size frame is kept."""
    videos = sampling.videos
    if not sampling.has_one_size:
        return partial(_scaled, size=size, resample=videos.resample or Image.Resampling.BICUBIC)

    def processed(frame: np.ndarray) -> np.ndarray:
        video = torch.from_numpy(frame).permute(2, 0, 1)[None]
        output = videos([video], **_RESIZE_ONLY, input_data_format="channels_first", return_tensors="pt")
        return output[videos.model_input_names[0]][0, 0].permute(1, 2, 0).to(torch.uint8).numpy()

    return processed


def _scaled(frame: np.ndarray, size: Size, resample: int) -> np.ndarray:
    scaled = transforms.resize(torch.from_numpy(frame).permute(2, 0, 1), [size[1], size[0]], int(resample))
    return scaled.permute(1, 2, 0).numpy()


def _unmet(source: Source, footage: Footage, count: int, options: PartOptions, sampling: VideoSampling) -> Notes:
    """Return a note for each way in which the `count` frames that are taken differ from what was asked for."""
    notes: Notes = {}
    video, asked = f"The video {describe(source)}", options.nframes
    if not footage.is_file and options.fps is None:
        notes["frame rate assumed"] = f"A video given as frames is taken to run at video_fps={footage.fps:g}."
    if asked:
        if count != asked:
            notes["frame count"] = (
                f"{video} has nframes={asked}, but gives {count}: frames are taken in pairs, and no more than it has."
            )
        if options.max_frames or (options.fps and footage.is_file):
            notes["nframes decides"] = f"{video} has nframes, so its fps and max_frames have no effect."
    elif footage.seconds * sampling.fps > sampling.max_frames + 1:
        limit = "Its max_frames" if options.max_frames else "video_max_frames"
        notes["long video"] = (
            f"{video} lasts {footage.seconds:.0f} s, so its {count} frames are {footage.seconds / count:.1f} s apart. "
            f"{limit} sets that limit."
        )
    elif options.fps and footage.seconds * options.fps > count + 2:
        notes["frame rate"] = f"{video} has fps={options.fps:g}, but holds only {footage.fps:.3g} frames a second."

    given = f"{video} has {as_keywords(options.sizes) or 'video_max_pixels'}"
    most = sampling.most_frame_pixels(count)
    if sampling.has_one_size and (options.sizes or sampling.bounds.max_pixels):
        notes["frame size"] = (
            f"{given}, but this model scales all frames to one size, so that has no effect. For fewer tokens, take "
            "fewer frames."
        )
    elif max(options.min_pixels or 0, (options.resized_width or 0) * (options.resized_height or 0)) > most:
        notes["frame size"] = f"{given}, but the processor gives each of its frames at most {most} pixels."
    return notes
