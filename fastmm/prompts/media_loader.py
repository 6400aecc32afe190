"""Decodes the media in a conversation's parts, at the sizes and rates that the processor and the settings ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from PIL import Image

from fastmm.errors import RowError
from fastmm.media.audio import Sound, load_audio
from fastmm.media.images import load_image, shrunk_size
from fastmm.media.sources import Source, describe, is_file
from fastmm.media.video import MAX_FRAMES, MIN_FRAMES, Clip, FrameSampling, load_video
from fastmm.modalities import MEDIA
from fastmm.prompts import processors
from fastmm.prompts.decoded import Decoded
from fastmm.prompts.messages import Conversation, Part, with_parts
from fastmm.stack import Processor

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
    """How video is sampled. These are also fields of `GRPOConfig`, and options of `fastmm check`."""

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


@dataclass(frozen=True)
class MediaLoader:
    """Turns sources into what one processor takes. It keeps no state, so threads may share it."""

    processor: Processor
    settings: MediaSettings = field(default_factory=MediaSettings)

    @property
    def kinds(self) -> list[str]:
        """The kinds of media that the processor takes."""
        return processors.media_kinds(self.processor)

    def conversation(self, conversation: Conversation) -> Conversation:
        """Return a copy in which each content is a list of parts, and each medium is decoded."""
        return [{**message, "content": self.parts(message["content"])} for message in with_parts(conversation)]

    def parts(self, parts: Sequence[Part]) -> list[Part]:
        """Return `parts` with each medium decoded, and the others as they are."""
        result: list[Part] = []
        for part in parts:
            if part["type"] in MEDIA:
                result.append(self.decode(part))
            else:
                result.append(part)
        return result

    def decode(self, part: Part) -> Decoded:
        """Decode one image, video or audio part, unless that has been done."""
        if isinstance(part, Decoded):
            return part
        kind = part["type"]
        processors.check_takes(self.processor, kind)
        if kind not in part:
            raise RowError(f"The prompt has a placeholder for {kind}, but nothing to fill it. Add a `{kind}s` column.")
        notes: dict[str, str] = {}
        unknown = sorted(part.keys() - {"type", kind} - _PART_KEYS[kind])
        if unknown:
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

        hears_video = processors.hears_video(self.processor)
        if not part.get("use_audio_in_video", settings.use_audio_in_video):
            if clip.has_sound_track and hears_video:
                notes["unheard"] = f"The sound of {describe(source)} is not used. use_audio_in_video=True adds it."
            return clip
        if not hears_video:
            raise RowError(
                f"{type(self.processor).__name__} cannot hear a video's sound. Set use_audio_in_video=False."
            )
        if not clip.has_sound_track:
            raise RowError(
                f"use_audio_in_video is on, but the video {describe(source)} has no sound track. Switch it off, "
                "either in GRPOConfig or for this video alone with {'type': 'video', 'use_audio_in_video': False, ...}."
            )
        return replace(clip, sound=self._sound(source, notes, sampling.start, sampling.start + clip.seconds))

    def _sound(self, source: Source, notes: dict[str, str], start: float = 0.0, end: float | None = None) -> Sound:
        window = processors.audio_window(self.processor)
        sound = load_audio(source, self.processor.feature_extractor.sampling_rate, window, start, end)
        if sound.seconds_cut >= 0.05:
            notes["audio cut"] = (
                f"The model hears at most {window:g} s of a sound, so the last {sound.seconds_cut:.1f} s "
                f"of {describe(source)} are cut. Split long recordings into several audios."
            )
        if sound.rate_assumed:
            notes["audio rate assumed"] = (
                f"An audio array has no rate, and is taken to be at {sound.rate} Hz. "
                "To state it, give {'array': ..., 'sampling_rate': ...}."
            )
        return sound


def _image(part: Part) -> Image.Image:
    image = load_image(part["image"])
    size = part.get("resized_width", image.width), part.get("resized_height", image.height)
    if "max_pixels" in part:
        size = shrunk_size(size, part["max_pixels"])
    if size == image.size:
        return image
    return image.resize(size, Image.Resampling.BICUBIC)
