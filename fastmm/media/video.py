"""Loads chosen frames of a video, however it is given. One whole frame is held at a time."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeAlias

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image
from transformers.video_utils import VideoMetadata

from fastmm.media.audio import Sound
from fastmm.media.images import load_image
from fastmm.media.sizes import Size, TooLarge, checked
from fastmm.media.sources import Source, is_file, opened_container, reading

MIN_FRAMES, MAX_FRAMES = 2, 2048  # Qwen's vision encoders take frames in pairs
MAX_CLIP_PIXELS = 1 << 29  # in all the sampled frames of one video, which then take 1.5 GiB
SEEK_SECONDS = 5.0  # in a file without a key frame index, a longer gap is crossed by seeking
MAX_DRIFT_SECONDS = 0.5  # between a frame's own time and the one that its number and the average rate give


@dataclass(frozen=True)
class Footage:
    """The length, rate and frame size of a video, which are known before its frames are chosen."""

    frames: int
    fps: float
    size: Size
    is_file: bool  # and not a sequence of frames

    @property
    def seconds(self) -> float:
        return self.frames / self.fps

    def metadata(self, indices: Sequence[int] | None = None) -> VideoMetadata:
        """Return transformers' `VideoMetadata` for this video, with `indices` as its chosen frames."""
        metadata = VideoMetadata(
            total_num_frames=self.frames, fps=self.fps, duration=self.seconds, video_backend="pyav"
        )
        vars(metadata).update(frames_indices=indices and list(indices), width=self.size[0], height=self.size[1])
        return metadata


FrameResizer: TypeAlias = Callable[[np.ndarray], np.ndarray]  # of one (height, width, 3) frame
Plan: TypeAlias = Callable[[Footage], tuple[Sequence[int], FrameResizer]]  # -> ascending frame indices


@dataclass(frozen=True, eq=False)
class Clip:
    """The sampled frames of one video, and its sound if the model is to hear it."""

    frames: np.ndarray  # (frames, height, width, 3) uint8
    indices: tuple[int, ...]  # of each frame in the footage
    footage: Footage
    sound: Sound | None = None
    has_sound_track: bool = False
    is_sized: bool = False  # the frames have the size that the model sees, so the processor must not scale them
    token_side: int = 0  # the side of one token in pixels, or 0 if a frame's tokens do not depend on its area
    share: float = 1.0  # the share of its pixels that was kept to fit the token budget
    tokens_needed: int = 0  # the budget that would keep all of them, or 0 if all were kept

    @property
    def size(self) -> Size:
        return self.frames.shape[2], self.frames.shape[1]

    @property
    def pixels(self) -> int:
        """The area of one frame."""
        return math.prod(self.size)

    @property
    def times(self) -> tuple[float, ...]:
        """When each frame is on screen, in seconds from the start of the clip."""
        return tuple(index / self.footage.fps for index in self.indices)

    @property
    def fps(self) -> float:
        """The rate of sampling."""
        return len(self.frames) / self.footage.frames * self.footage.fps

    @property
    def summary(self) -> str:
        return f"{len(self.frames)} frames of {self.size[0]}x{self.size[1]}"


def is_frames(source: Source) -> bool:
    """Return whether a video is given as a sequence of frames, and not as a file."""
    return not is_file(getattr(source, "_hf_encoded", source))


def load_video(source: Source, plan: Plan, fps: float, start: float = 0.0, end: float | None = None) -> Clip:
    """Load the span from `start` to `end` of a file, or of a sequence of frames, which is taken to run at `fps`."""
    source = getattr(source, "_hf_encoded", source)  # what a `datasets` Video column decodes to
    with reading("video", source):
        if is_frames(source):
            return _from_frames(source, plan, fps, start, end)
        with opened_container(source) as container:
            if not container.streams.video:
                raise ValueError("it has no picture")
            return _from_file(container, plan, start, end)


def _frame_range(frames: int, fps: float, start: float, end: float | None) -> range:
    """Return the frames that begin from `start` on, and before `end`."""
    last = frames if end is None else min(frames, math.ceil(end * fps - 1e-6))
    span = range(math.ceil(start * fps - 1e-6), last)
    if not span:
        raise ValueError(f"it has nothing after {start:g} s")
    return span


def _from_frames(frames: Sequence[Source], plan: Plan, fps: float, start: float, end: float | None) -> Clip:
    span = _frame_range(len(frames), fps, start, end)
    footage = Footage(len(span), fps, load_image(frames[span[0]]).size, is_file=False)
    indices, resize = plan(footage)
    images = (load_image(frames[span[index]]) for index in indices)
    return Clip(_stacked(images, footage.size, resize, len(indices)), tuple(indices), footage)


def _from_file(container: av.container.InputContainer, plan: Plan, start: float, end: float | None) -> Clip:
    stream = container.streams.video[0]
    checked((stream.width, stream.height))
    times, fps = _frame_times(container, stream)
    span = _frame_range(len(times), fps, start, end)
    pixel_aspect = float(stream.sample_aspect_ratio or 1)
    first, decoded = _seek(container, stream, times[span[0]] + 1e-4)
    footage = Footage(len(span), fps, _to_image(first, pixel_aspect).size, is_file=True)
    indices, resize = plan(footage)
    chosen = _frames_at(container, stream, chain([first], decoded), [times[span[index]] for index in indices])
    frames = _stacked((_to_image(frame, pixel_aspect) for frame in chosen), footage.size, resize, len(indices))
    return Clip(frames, tuple(indices), footage, has_sound_track=bool(container.streams.audio))


def _frame_times(container: av.container.InputContainer, stream: av.VideoStream) -> tuple[list[float], float]:
    """Return the time of each frame, and their average rate. The packets are read, and nothing is decoded.

    Processors time a frame by its number. Where that would be far off, as in a screen recording, the times are those
    of a steady rate, and each stands for the frame that is then on screen.
    """
    times, picture_end, file_end = [], 0.0, 0.0
    for packet in container.demux():
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is None or packet.time_base is None or packet.is_discard:
            continue
        tick = float(packet.time_base)
        end = (stamp + (packet.duration or 0)) * tick
        file_end = max(file_end, end)
        if packet.stream_index == stream.index:
            times.append(stamp * tick)
            picture_end = max(picture_end, end)
    if not times:
        raise ValueError("it has no frames with times")
    times.sort()
    if file_end < (container.duration or 0) / av.time_base - MAX_DRIFT_SECONDS - (picture_end - times[-1]):
        raise ValueError(f"it ends at {file_end:.1f} s, before its stated length")

    fps = float(stream.average_rate or stream.guessed_rate or 30)
    seconds = max(picture_end - times[0], 1e-3)
    if abs(seconds * fps - len(times)) > 1.01:
        fps = len(times) / seconds
    steady = [times[0] + index / fps for index in range(len(times))]
    if max(abs(own - even) for own, even in zip(times, steady, strict=True)) <= MAX_DRIFT_SECONDS:
        return times, fps
    return [times[bisect_left(times, time + 1e-4) - 1] for time in steady], fps


def _to_image(frame: av.VideoFrame, pixel_aspect: float) -> Image.Image:
    """Return the frame upright, with square pixels."""
    size = checked((round(frame.width * pixel_aspect), frame.height))
    # PyAV's own scaler outlives the call, with threads that a forked process would wait on for ever.
    picture = Image.fromarray(VideoReformatter().reformat(frame, *size, "rgb24", threads=1).to_ndarray())
    return load_image(picture.rotate(frame.rotation, expand=True) if frame.rotation else picture)


def _time_of(frame: av.VideoFrame) -> float:
    if frame.time is None:
        raise ValueError("it has frames without times")
    return frame.time


def _frames_at(
    container: av.container.InputContainer, stream: av.VideoStream, frames: Iterator[av.VideoFrame], times: list[float]
) -> Iterator[av.VideoFrame]:
    """Yield the frame that is on screen at each of `times`, which ascend. `frames` begin before the first."""
    shown, following = next(frames), next(frames, None)
    for time in times:
        time += 1e-4  # a frame that starts at this very time counts, whatever the rounding
        if following is not None and _worth_seeking(stream, _time_of(following), time):
            shown, frames = _seek(container, stream, time)
            following = next(frames, None)
        while following is not None and _time_of(following) <= time:
            shown, following = following, next(frames, None)
        if following is None and time > _time_of(shown) + SEEK_SECONDS:
            raise ValueError(f"it ends at {shown.time:.1f} s, before its stated length")
        yield shown


def _worth_seeking(stream: av.VideoStream, now: float, time: float) -> bool:
    """Return whether a key frame lies between `now` and `time`."""
    tick, index = float(stream.time_base or 1), stream.index_entries
    if time <= now:
        return False
    if not len(index) or index[len(index) - 1].timestamp * tick < time:
        return time - now > SEEK_SECONDS
    key = index.search_timestamp(int(time / tick))
    return key >= 0 and index[key].timestamp * tick > now


def _seek(
    container: av.container.InputContainer, stream: av.VideoStream, time: float
) -> tuple[av.VideoFrame, Iterator[av.VideoFrame]]:
    """Return a frame at or before `time`, and those after it. Some containers land late, so this backs off."""
    tick, margin = float(stream.time_base or 1), 0.0
    while True:
        container.seek(max(0, int((time - margin) / tick)), stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first is not None and (_time_of(first) <= time or margin > time):
            return first, frames
        if margin > time:
            raise ValueError(f"it has no frame at {time:.1f} s")
        margin = max(1.0, 2 * margin)


def _stacked(images: Iterable[Image.Image], size: Size, resize: FrameResizer, count: int) -> np.ndarray:
    """Return `count` images as one array of resized frames. Any image of another `size` is scaled to it first."""
    frames = None
    for index, picture in enumerate(images):
        frame = resize(np.array(picture if picture.size == size else picture.resize(size, Image.Resampling.BICUBIC)))
        if frames is None:
            height, width, _ = frame.shape
            if count * width * height > MAX_CLIP_PIXELS:
                raise TooLarge(
                    f"{count} frames of {width} x {height} exceed the limit of {MAX_CLIP_PIXELS} pixels in all. "
                    "Take fewer frames, or lower their max_pixels."
                )
            frames = np.empty((count, *frame.shape), np.uint8)
        frames[index] = frame
    assert frames is not None
    return frames
