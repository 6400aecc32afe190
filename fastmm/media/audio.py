"""Any way of giving a sound, to mono float samples at the model's rate."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import av
import numpy as np

from fastmm.errors import RowError
from fastmm.media.images import as_array
from fastmm.media.sources import describe, is_file, opened, reading

MIN_SECONDS = 0.1  # a shorter sound is padded with silence, or some encoders would make no token of it


@dataclass(frozen=True, eq=False)
class Sound:
    samples: np.ndarray  # mono float32
    rate: int
    seconds_cut: float = 0.0
    rate_assumed: bool = False

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate


def load_audio(source: Any, rate: int, max_seconds: float, start: float = 0.0, end: float | None = None) -> Sound:
    """The first `max_seconds` of the stretch from `start` to `end`. No more than that is decoded."""
    source = getattr(source, "_hf_encoded", source)  # what a `datasets` Audio column decodes to
    given = None
    with reading("audio", source):
        if is_file(source):
            with opened(source) as file, av.open(file, "r") as container:
                if not container.streams.audio:
                    raise RowError(
                        f"{describe(source)} has no sound. Use another file, or switch use_audio_in_video off."
                    )
                stream, origin = container.streams.audio[0], (container.start_time or 0) / av.time_base
                length = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else None
                length = length or (container.duration or 0) / av.time_base
                if start > 1:
                    container.seek(int((origin + start - 1) * av.time_base))
                frames = container.decode(stream)
                first = next(frames, None)
                if first is None:
                    raise ValueError("it holds no samples")
                skip = start - ((first.time or 0) - origin) if start > 1 else start
                samples = _mono(chain([first], frames), rate, skip, min(max_seconds, (end or np.inf) - start))
        else:
            channels, given = _channels(source)
            length = channels.shape[1] / (given or rate)
            samples = _mono(_frames(channels.mean(0), given or rate), rate, 0, max_seconds)
    cut = max(0.0, min(length, end or np.inf) - start - max_seconds)
    samples = np.pad(samples, (0, max(0, int(MIN_SECONDS * rate) - len(samples))))
    return Sound(samples, rate, cut, rate_assumed=not is_file(source) and given is None)


def _mono(frames: Iterable[av.AudioFrame], rate: int, skip: float, seconds: float) -> np.ndarray:
    """Channels are averaged here: FFmpeg's own downmix of float samples is 3 dB louder."""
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


def _channels(source: Any) -> tuple[np.ndarray, int | None]:
    """`(channels, samples)` in [-1, 1], and the rate if the source states it."""
    rate = None
    if isinstance(source, Mapping):
        source, rate = source.get("array"), source.get("sampling_rate") or source.get("sample_rate")
    elif is_array_and_rate(source):
        source, rate = sorted(source, key=lambda item: isinstance(item, int))
    array = np.atleast_2d(as_array(source))
    if array.ndim > 2:
        raise ValueError(f"its shape is {array.shape}, and not channels x samples")
    if array.dtype.kind in "iu":  # Arrow and JSON widen 16-bit samples to 64 bits
        bits = 16 if array.dtype.itemsize == 8 else 8 * array.dtype.itemsize
        array = array / 2 ** (bits - 1) - (array.dtype.kind == "u")
    return (array.T if array.shape[0] > array.shape[1] else array).astype(np.float32), rate


def is_array_and_rate(source: Any) -> bool:
    return isinstance(source, (list, tuple)) and len(source) == 2 and sum(isinstance(x, int) for x in source) == 1


def _frames(samples: np.ndarray, rate: int) -> Iterator[av.AudioFrame]:
    for start in range(0, len(samples), rate):
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None, start : start + rate]), "fltp", "mono")
        frame.sample_rate = rate
        yield frame
