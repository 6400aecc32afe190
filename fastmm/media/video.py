"""Any way of giving a video, to a bounded number of evenly spaced frames with their true times."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image
from transformers.video_utils import VideoMetadata

from fastmm.media.audio import Sound
from fastmm.media.images import load_image, shrunk_size
from fastmm.media.sources import is_file, opened, reading

MIN_FRAMES, MAX_FRAMES = 2, 2048  # Qwen's towers take frames in pairs
MIN_PIXELS = 64 * 64
SEEK_SECONDS = 5.0  # without an index of key frames: a nearer frame is reached by decoding, and a farther by seeking


@dataclass(frozen=True)
class FrameSampling:
    fps: float
    max_frames: int
    max_pixels: int
    num_frames: int | None = None  # in place of `fps`
    start: float = 0.0
    end: float | None = None

    def count(self, seconds: float, available: float) -> int:
        wanted = self.num_frames or min(seconds * self.fps, self.max_frames)
        return max(MIN_FRAMES, 2 * min(round(wanted / 2), int(min(available, MAX_FRAMES) / 2)))


@dataclass(frozen=True, eq=False)
class Clip:
    frames: np.ndarray  # (frames, height, width, 3) uint8
    times: tuple[float, ...]  # each frame's own, in seconds from the start of the clip
    fps: float  # the rate of sampling
    seconds: float
    sound: Sound | None = None
    has_sound_track: bool = False
    shrunk: bool = False  # it was scaled down on purpose, so the processor must not scale it back up

    @property
    def pixels(self) -> int:
        return math.prod(self.frames.shape[1:3])

    def metadata(self) -> VideoMetadata:
        """Processors take times as frame numbers over a rate. Counting milliseconds keeps a variable rate true."""
        return VideoMetadata(
            total_num_frames=round(1000 * len(self.frames) / self.fps),
            fps=1000.0,
            duration=self.seconds,
            frames_indices=[round(1000 * time) for time in self.times],
            height=self.frames.shape[1],
            width=self.frames.shape[2],
        )

    def reduced(self, stride: int, max_pixels: float) -> "Clip":
        """Every `stride`-th frame, at no more than `max_pixels`."""
        stride = max(1, min(stride, len(self.frames) // MIN_FRAMES))
        frames = _stacked([Image.fromarray(frame) for frame in self.frames[::stride]], max(MIN_PIXELS, max_pixels))
        return replace(self, frames=frames, times=self.times[::stride], fps=self.fps / stride, shrunk=True)


def load_video(source: Any, sampling: FrameSampling) -> Clip:
    """A file is sampled at `sampling.fps`. Ready frames are taken to be at that rate already."""
    source = getattr(source, "_hf_encoded", source)  # what a `datasets` Video column decodes to
    with reading("video", source):
        if not is_file(source):
            return _from_frames(source, sampling)
        with opened(source) as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise ValueError("it has no picture")
            return _from_file(container, sampling)


def _from_frames(frames: Sequence[Any], sampling: FrameSampling) -> Clip:
    if not len(frames):
        raise ValueError("it has no frames")
    seconds, most = len(frames) / sampling.fps, min(sampling.num_frames or sampling.max_frames, MAX_FRAMES)
    count = max(MIN_FRAMES, min(len(frames), most))
    chosen = [index * len(frames) // count for index in range(count)]
    pictures, shrunk = [], False
    for picture in (load_image(frames[index]) for index in chosen):
        pictures.append(picture.resize(shrunk_size(picture.size, sampling.max_pixels), Image.Resampling.BICUBIC))
        shrunk |= pictures[-1].size != picture.size
    times = tuple(index / sampling.fps for index in chosen)
    return Clip(_stacked(pictures, sampling.max_pixels), times, count / seconds, seconds, shrunk=shrunk)


def _from_file(container: av.container.InputContainer, sampling: FrameSampling) -> Clip:
    stream = container.streams.video[0]
    if Image.MAX_IMAGE_PIXELS and stream.width * stream.height > 2 * Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError(f"Its frames exceed the limit of {2 * Image.MAX_IMAGE_PIXELS} pixels.")
    tick = float(stream.time_base or 0)
    origin = (stream.start_time or 0) * tick + sampling.start
    seconds = min(_duration(container, stream), sampling.end or math.inf) - sampling.start
    if seconds <= 0:
        raise ValueError(f"it has nothing after {sampling.start:g} s")
    count = sampling.count(seconds, seconds * float(stream.average_rate or stream.guessed_rate or 30) + 1e-3)

    pictures, times = [], []
    for frame in _frames_at(container, stream, [origin + index * seconds / count for index in range(count)]):
        width = frame.width * float(stream.sample_aspect_ratio or 1)
        size = shrunk_size((round(width), frame.height), sampling.max_pixels)
        # PyAV's own scaler outlives the call, with threads that a forked process would wait on for ever.
        scaled = VideoReformatter().reformat(frame, *size, "rgb24", interpolation="BICUBIC", threads=1)
        picture = Image.fromarray(scaled.to_ndarray())
        pictures.append(load_image(picture.rotate(frame.rotation, expand=True)))
        times.append(max(0.0, frame.time - origin))
    frames, shrunk = _stacked(pictures, sampling.max_pixels), stream.width * stream.height > sampling.max_pixels
    return Clip(frames, tuple(times), count / seconds, seconds, None, bool(container.streams.audio), shrunk)


def _duration(container: av.container.InputContainer, stream: av.VideoStream) -> float:
    tick = float(stream.time_base or 0)
    if stream.duration or container.duration:
        return stream.duration * tick if stream.duration else (container.duration or 0) / av.time_base
    # A recording that was never finalised states no length. Reading its packets decodes nothing.
    ends = (packet.pts + (packet.duration or 0) for packet in container.demux(stream) if packet.pts is not None)
    end = max(ends, default=0)
    container.seek(0)
    return (end - (stream.start_time or 0)) * tick


def _frames_at(
    container: av.container.InputContainer, stream: av.VideoStream, times: list[float]
) -> Iterator[av.VideoFrame]:
    """The frame that is on screen at each of `times`, which ascend. Two frames are held at once."""
    frames = container.decode(stream)
    shown, following = next(frames, None), next(frames, None)
    if shown is None or shown.time is None:
        raise ValueError("it has no frames with times")
    for time in times:
        time += 1e-4  # a frame that starts at this very time counts, whatever the rounding
        if following is not None and _worth_seeking(stream, following.time, time):
            shown, frames = _seek(container, stream, time)
            following = next(frames, None)
        while following is not None and following.time <= time:
            shown, following = following, next(frames, None)
        if following is None and time > shown.time + max(SEEK_SECONDS, float(shown.duration * (shown.time_base or 0))):
            raise ValueError(f"it ends at {shown.time:.1f} s, before its stated length")
        yield shown


def _worth_seeking(stream: av.VideoStream, now: float, time: float) -> bool:
    """Whether a key frame lies on the way."""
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
    """A frame at or before `time`, and those after it. Some containers land late, so back off until one is found."""
    tick, margin = float(stream.time_base or 1), 0.0
    while True:
        container.seek(max(0, int((time - margin) / tick)), stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first is not None and (first.time <= time or margin > time):
            return first, frames
        if margin > time:
            raise ValueError(f"it has no frame at {time:.1f} s")
        margin = 2 * margin or 1.0


def _stacked(pictures: Sequence[Image.Image], max_pixels: float) -> np.ndarray:
    size = shrunk_size(pictures[0].size, max_pixels)
    return np.stack([np.asarray(picture.resize(size, Image.Resampling.BICUBIC)) for picture in pictures])
