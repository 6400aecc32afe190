"""Loads a sound, however it is given, as mono float samples at the model's rate."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import av
import numpy as np

from fastmm.media.arrays import as_array
from fastmm.media.sources import Source, describe, is_file, opened_container, reading
from fastmm.utils.errors import RowError

MIN_SECONDS = 0.1  # a shorter sound is padded with silence, or some encoders would make no token of it
MAX_JITTER_SECONDS = 0.1  # a longer gap between the frames of a file is silence, and not a rounded timestamp
MAX_SAMPLE = 2.0**31  # the square of a much larger float is infinite in a spectrogram


@dataclass(frozen=True, eq=False)
class Sound:
    """Decoded audio, and what was cut or assumed in decoding it."""

    samples: np.ndarray  # mono float32
    rate: int
    seconds_cut: float = 0.0
    source_rate: int | None = None  # None if nothing stated it, so that it was taken to be `rate`

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate


def load_audio(
    source: Source,
    rate: int,
    max_seconds: float,
    start: float = 0.0,
    end: float | None = None,
    may_be_silent: bool = False,
    array_rate: int | None = None,
) -> Sound:
    """Load the first `max_seconds` of the span from `start` to `end`. No more than that is decoded.

    A span that lies beyond the sound is an error, unless it `may_be_silent`, as the end of a video may.
    `array_rate` is the rate of samples that do not state their own.
    """
    source = getattr(source, "_hf_encoded", source)  # what a `datasets` Audio column decodes to
    end = end or np.inf
    seconds = min(max_seconds, end - start)
    source_rate: int | None
    with reading("audio", source):
        if is_file(source):
            samples, length, source_rate = _from_file(source, rate, start, seconds)
        else:
            channels, stated_rate = _channels(source)
            source_rate = stated_rate or array_rate
            own_rate = source_rate or rate
            length = channels.shape[1] / own_rate
            span = channels[:, round(start * own_rate) :].mean(0)
            samples = _mono(_frames(span, own_rate), rate, 0, seconds)
        if not len(samples) and not may_be_silent:
            raise ValueError(f"it has nothing after {start:g} s")
        if not np.abs(samples).max(initial=0) <= MAX_SAMPLE:
            raise ValueError("it holds NaN, infinite or absurdly large samples")
    seconds_cut = max(0.0, min(length, end) - start - max_seconds)
    missing = max(0, int(MIN_SECONDS * rate) - len(samples))
    return Sound(np.pad(samples, (0, missing)), rate, seconds_cut, source_rate)


def _from_file(source: Source, rate: int, start: float, seconds: float) -> tuple[np.ndarray, float, int]:
    """Return `seconds` of samples from `start` on, the time at which the file says that they end, and its rate."""
    with opened_container(source) as container:
        if not container.streams.audio:
            raise RowError(f"{describe(source)} has no sound. Use another file, or switch use_audio_in_video off.")
        stream = container.streams.audio[0]
        origin = _origin(container)
        if stream.duration and stream.time_base:
            length = float(((stream.start_time or 0) + stream.duration) * stream.time_base) - origin
        else:
            length = (container.duration or 0) / av.time_base

        frames = container.decode(stream)
        first = next(frames, None)
        if first is None:
            raise ValueError("it holds no samples")
        frames = chain([first], frames)
        if start > 1 and first.time is not None:
            container.seek(int((origin + start - 1) * av.time_base))  # a second early, since a seek is not exact
            frames = container.decode(stream)
        return _mono(frames, rate, origin + start, seconds), length, first.sample_rate


def _origin(container: av.container.InputContainer) -> float:
    """Return the timestamp that counts as time 0. In a video it is the first frame's, wherever the sound starts."""
    for stream in container.streams.video[:1]:
        if stream.start_time is not None and not stream.disposition & av.stream.Disposition.attached_pic:
            return float(stream.start_time * (stream.time_base or 0))
    return (container.start_time or 0) / av.time_base


def _mono(frames: Iterable[av.AudioFrame], rate: int, start: float, seconds: float) -> np.ndarray:
    """Return up to `seconds` of `frames` from the time `start`, each at its own time and with silence in the gaps.

    Channels are averaged here, because FFmpeg's own downmix of float samples is 3 dB louder.
    """
    resampler = av.AudioResampler("fltp", rate=rate)
    wanted = int(seconds * rate)
    pieces = [np.zeros(0, np.float32)]
    position = None  # of the next sample, counted from `start`
    for frame in chain(frames, [None]):
        stated = round(-start * rate) if position is None else position
        if frame is not None and frame.time is not None:
            stated = round((frame.time - start) * rate)
        if position is None or stated - position > MAX_JITTER_SECONDS * rate:
            silence = min(stated, wanted) - max(0, position or 0)
            pieces.append(np.zeros(max(0, silence), np.float32))
            position = stated
        for resampled in resampler.resample(frame):
            pieces.append(resampled.to_ndarray().mean(0)[max(0, -position) :])
            position += resampled.samples
        if position >= wanted:
            break
    return np.concatenate(pieces)[:wanted]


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
    if rate is not None and not 1 <= rate < 2**31:
        raise ValueError(f"its sampling rate is {rate}")
    return array.astype(np.float32), rate and int(rate)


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
