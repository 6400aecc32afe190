"""Loads a sound, however it is given, as mono float samples at the model's rate."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import av
import numpy as np

from fastmm.errors import RowError
from fastmm.media.images import as_array
from fastmm.media.sources import Source, describe, is_file, opened, reading

MIN_SECONDS = 0.1  # a shorter sound is padded with silence, or some encoders would make no token of it


@dataclass(frozen=True, eq=False)
class Sound:
    """Decoded audio, and what was cut or assumed in decoding it."""

    samples: np.ndarray  # mono float32
    rate: int
    seconds_cut: float = 0.0
    rate_assumed: bool = False

    @property
    def seconds(self) -> float:
        """The length of the samples."""
        return len(self.samples) / self.rate


def load_audio(source: Source, rate: int, max_seconds: float, start: float = 0.0, end: float | None = None) -> Sound:
    """Load the first `max_seconds` of the stretch from `start` to `end`. No more than that is decoded."""
    source = getattr(source, "_hf_encoded", source)  # what a `datasets` Audio column decodes to
    end = end or np.inf
    rate_assumed = False
    with reading("audio", source):
        if is_file(source):
            samples, length = _from_file(source, rate, start, min(max_seconds, end - start))
        else:
            channels, own_rate = _channels(source)
            rate_assumed = own_rate is None
            own_rate = own_rate or rate
            length = channels.shape[1] / own_rate
            samples = _mono(_frames(channels.mean(0), own_rate), rate, 0, max_seconds)
    seconds_cut = max(0.0, min(length, end) - start - max_seconds)
    missing = max(0, int(MIN_SECONDS * rate) - len(samples))
    return Sound(np.pad(samples, (0, missing)), rate, seconds_cut, rate_assumed)


def _from_file(source: Source, rate: int, start: float, seconds: float) -> tuple[np.ndarray, float]:
    """Return `seconds` of samples from `start` on, and the length in seconds that the file states."""
    with opened(source) as file, av.open(file, "r") as container:
        if not container.streams.audio:
            raise RowError(f"{describe(source)} has no sound. Use another file, or switch use_audio_in_video off.")
        stream = container.streams.audio[0]
        origin = (container.start_time or 0) / av.time_base
        if stream.duration and stream.time_base:
            length = float(stream.duration * stream.time_base)
        else:
            length = (container.duration or 0) / av.time_base

        seeks = start > 1  # to a second earlier, since a seek is not exact
        if seeks:
            container.seek(int((origin + start - 1) * av.time_base))
        frames = container.decode(stream)
        first = next(frames, None)
        if first is None:
            raise ValueError("it holds no samples")
        skip = start
        if seeks:
            skip -= (first.time or 0) - origin
        return _mono(chain([first], frames), rate, skip, seconds), length


def _mono(frames: Iterable[av.AudioFrame], rate: int, skip: float, seconds: float) -> np.ndarray:
    """Resample `frames` and average their channels. FFmpeg's own downmix of float samples is 3 dB louder."""
    resampler = av.AudioResampler("fltp", rate=rate)
    first = max(0, round(skip * rate))
    last = first + int(seconds * rate)
    pieces, count = [], 0
    for frame in chain(frames, [None]):
        for resampled in resampler.resample(frame):
            pieces.append(resampled.to_ndarray().mean(0))
            count += resampled.samples
        if count >= last:
            break
    if count <= first:
        raise ValueError("it holds no samples")
    return np.concatenate(pieces)[first:last]


def _channels(source: Source) -> tuple[np.ndarray, int | None]:
    """Return `(channels, samples)` in [-1, 1], and the rate if the source states it."""
    rate = None
    if isinstance(source, Mapping):
        source, rate = source.get("array"), source.get("sampling_rate") or source.get("sample_rate")
    elif _is_array_and_rate(source):
        source, rate = sorted(source, key=lambda item: isinstance(item, int))
    array = np.atleast_2d(as_array(source))
    if array.ndim > 2:
        raise ValueError(f"its shape is {array.shape}, and not channels x samples")
    if array.dtype.kind in "iu":  # Arrow and JSON widen 16-bit samples to 64 bits
        bits = 16 if array.dtype.itemsize == 8 else 8 * array.dtype.itemsize
        offset = int(array.dtype.kind == "u")  # unsigned samples have silence in the middle of their range
        array = array / 2 ** (bits - 1) - offset
    if array.shape[0] > array.shape[1]:
        array = array.T
    return array.astype(np.float32), rate


def _is_array_and_rate(source: Source) -> bool:
    """Return whether `source` is a pair of samples and their rate, in either order."""
    if not isinstance(source, (list, tuple)) or len(source) != 2:
        return False
    return isinstance(source[0], int) != isinstance(source[1], int)


def _frames(samples: np.ndarray, rate: int) -> Iterator[av.AudioFrame]:
    for start in range(0, len(samples), rate):
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None, start : start + rate]), "fltp", "mono")
        frame.sample_rate = rate
        yield frame
