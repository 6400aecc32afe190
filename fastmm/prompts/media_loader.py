"""Decoding the media in a conversation's parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from fastmm.errors import RowError
from fastmm.media.audio import Sound, load_audio
from fastmm.media.images import load_image, shrunk_size
from fastmm.media.sources import describe, is_file
from fastmm.media.video import MAX_FRAMES, MIN_FRAMES, Clip, FrameSampling, load_video
from fastmm.modalities import MEDIA
from fastmm.prompts.messages import Conversation, Part, with_parts
from fastmm.stack import V5

MAX_AUDIO_SECONDS = 3600.0  # for a model whose feature extractor has no window of its own
_PART_KEYS = {
    "image": {"max_pixels", "resized_height", "resized_width"},
    "video": {
        "fps",
        "nframes",
        "num_frames",
        "max_frames",
        "max_pixels",
        "video_start",
        "video_end",
        "use_audio_in_video",
    },
    "audio": {"sampling_rate"},
}


@dataclass(frozen=True)
class MediaSettings:
    """These are also fields of `GRPOConfig`, and options of `fastmm check`."""

    video_fps: float = field(default=2.0, metadata={"help": "Frames sampled per second of video."})
    video_max_frames: int = field(default=64, metadata={"help": "A longer video is sampled more sparsely."})
    video_max_pixels: int = field(default=360 * 420, metadata={"help": "Larger frames are scaled down to this area."})
    use_audio_in_video: bool = field(default=False, metadata={"help": "An Omni model hears each video's sound track."})

    def __post_init__(self) -> None:
        if not self.video_fps > 0 or not self.video_max_pixels > 0:
            raise ValueError(
                f"video_fps={self.video_fps} and video_max_pixels={self.video_max_pixels} must be above 0."
            )
        if not MIN_FRAMES <= self.video_max_frames <= MAX_FRAMES:
            raise ValueError(f"video_max_frames={self.video_max_frames} must be from {MIN_FRAMES} to {MAX_FRAMES}.")


class Decoded(dict[str, Any]):
    """A part as the row gave it, which also holds its decoded medium, and what the user should know about that."""

    def __init__(self, part: Part, medium: Any, notes: Mapping[str, str]) -> None:
        super().__init__(part)
        self.medium = medium  # a PIL image, a Clip or a Sound
        self.notes = notes  # topic -> message

    def __deepcopy__(self, memo: Any) -> "Decoded":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True)
class MediaLoader:
    """Turns sources into what one processor takes. It keeps no state, so threads may share it."""

    processor: Any
    settings: MediaSettings = field(default_factory=MediaSettings)

    @property
    def kinds(self) -> list[str]:
        parts = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
        return [kind for kind in MEDIA if getattr(self.processor, parts[kind], None) is not None]

    @property
    def hears_video(self) -> bool:
        return hasattr(self.processor, "replace_video_with_audio_token")

    def conversation(self, conversation: Conversation) -> Conversation:
        return [{**message, "content": self.parts(message["content"])} for message in with_parts(conversation)]

    def parts(self, parts: Sequence[Part]) -> list[Any]:
        return [self._part(part) if part["type"] in MEDIA and not isinstance(part, Decoded) else part for part in parts]

    def _part(self, part: Part) -> Decoded:
        kind, notes = part["type"], dict[str, str]()
        if kind not in self.kinds:
            raise RowError(
                f"The row holds {kind}, but {type(self.processor).__name__} takes only "
                f"{', '.join([*self.kinds, 'text'])}. Use a model that takes {kind}, or remove it from the row."
            )
        if kind != "image" and not V5 and not type(self.processor).__name__.startswith("Qwen2_5_VL"):
            raise RowError(f"On transformers 4, fastmm reads images, and Qwen2.5-VL's video. This {kind} needs 5.")
        if kind not in part:
            raise RowError(f"The prompt has a placeholder for {kind}, but nothing to fill it. Add a `{kind}s` column.")
        if unknown := sorted(part.keys() - {"type", kind} - _PART_KEYS[kind]):
            notes[f"unknown {kind} keys"] = f"{unknown} on {kind} parts have no effect. {sorted(_PART_KEYS[kind])} do."
        if kind == "image":
            return Decoded(part, _image(part), notes)
        if kind == "video":
            return Decoded(part, self._video(part, notes), notes)
        source = part["audio"]
        if "sampling_rate" in part and not is_file(source) and not isinstance(source, Mapping):
            source = {"array": source, "sampling_rate": part["sampling_rate"]}
        return Decoded(part, self._sound(source, notes), notes)

    def _video(self, part: Part, notes: dict[str, str]) -> Clip:
        source, settings = part["video"], self.settings
        sampling = FrameSampling(
            fps=part.get("fps", settings.video_fps),
            max_frames=part.get("max_frames", settings.video_max_frames),
            max_pixels=part.get("max_pixels", settings.video_max_pixels),
            num_frames=part.get("num_frames", part.get("nframes")),
            start=part.get("video_start", 0.0),
            end=part.get("video_end"),
        )
        if not (sampling.fps > 0 and sampling.max_pixels > 0 and (sampling.num_frames or 0) <= MAX_FRAMES):
            raise RowError(
                f"A video part needs fps and max_pixels above 0, and at most {MAX_FRAMES} frames: {sampling}."
            )
        clip = load_video(source, sampling)
        if sampling.num_frames is None and clip.seconds * sampling.fps > sampling.max_frames + 1:
            notes["long video"] = (
                f"The video {describe(source)} lasts {clip.seconds:.0f} s, so its {len(clip.frames)} frames are "
                f"{1 / clip.fps:.1f} s apart. video_max_frames sets that limit."
            )
        if (isinstance(source, (list, tuple)) or hasattr(source, "shape")) and "fps" not in part:
            notes["frame rate assumed"] = f"A video given as frames is taken to run at video_fps={sampling.fps:g}."

        if not part.get("use_audio_in_video", settings.use_audio_in_video):
            if clip.has_sound_track and self.hears_video:
                notes["unheard"] = f"The sound of {describe(source)} is not used. use_audio_in_video=True adds it."
            return clip
        if not self.hears_video:
            raise RowError(
                f"{type(self.processor).__name__} cannot hear a video's sound. Set use_audio_in_video=False."
            )
        if not clip.has_sound_track:
            raise RowError(
                f"use_audio_in_video is on, but the video {describe(source)} has no sound track. Switch it off, "
                "either in GRPOConfig or for this video alone with {'type': 'video', 'use_audio_in_video': False, ...}."
            )
        return replace(clip, sound=self._sound(source, notes, sampling.start, sampling.start + clip.seconds))

    def _sound(self, source: Any, notes: dict[str, str], start: float = 0.0, end: float | None = None) -> Sound:
        sound = load_audio(source, self.processor.feature_extractor.sampling_rate, self._audio_window, start, end)
        if sound.seconds_cut >= 0.05:
            notes["audio cut"] = (
                f"The model hears at most {self._audio_window:g} s of a sound, so the last {sound.seconds_cut:.1f} s "
                f"of {describe(source)} are cut. Split long recordings into several audios."
            )
        if sound.rate_assumed:
            notes["audio rate assumed"] = (
                f"An audio array has no rate, and is taken to be at {sound.rate} Hz. "
                "To state it, give {'array': ..., 'sampling_rate': ...}."
            )
        return sound

    @property
    def _audio_window(self) -> float:
        processor = self.processor
        if hasattr(processor, "audio_seq_length"):  # Gemma: a fixed number of tokens, each of 160 ms
            return min(30.0, 0.16 * processor.audio_seq_length)
        if getattr(processor, "audio_kwargs", {}).get("truncation") is False:
            return MAX_AUDIO_SECONDS
        return float(getattr(processor.feature_extractor, "chunk_length", MAX_AUDIO_SECONDS))


def _image(part: Part) -> Image.Image:
    image = load_image(part["image"])
    size = part.get("resized_width", image.width), part.get("resized_height", image.height)
    size = shrunk_size(size, part["max_pixels"]) if "max_pixels" in part else size
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)
