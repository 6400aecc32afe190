"""Decodes the media in a conversation's parts, at the sizes and rates that the processor and the settings ask for."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from fastmm.data.options import OPTIONS, PartOptions, unknown_options
from fastmm.data.parts import Part
from fastmm.data.placement import Notes
from fastmm.media.audio import Sound, load_audio
from fastmm.media.sources import Source, describe
from fastmm.media.video import Clip
from fastmm.prompts import processors
from fastmm.prompts.decoded import Decoded
from fastmm.prompts.image_parts import decode_image
from fastmm.prompts.settings import MediaSettings
from fastmm.prompts.video_parts import decode_video
from fastmm.prompts.video_settings import VideoBounds
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor


@dataclass(frozen=True)
class MediaLoader:
    """Turns sources into what one processor takes. It keeps no state, so threads may share it."""

    processor: Processor
    settings: MediaSettings = field(default_factory=MediaSettings)
    video_tokens: float = math.inf  # the token budget of one video

    def decode(self, part: Part) -> Decoded:
        """Decode one image, video or audio part, unless that has been done."""
        if isinstance(part, Decoded):
            return part
        kind = part["type"]
        processors.check_takes(self.processor, kind)
        if kind not in part:
            raise RowError(f"The prompt has a placeholder for {kind}, but nothing to fill it. Add a `{kind}s` column.")
        notes: Notes = {}
        if unknown := unknown_options(part):
            message = f"{unknown} on {kind} parts have no effect. {sorted(OPTIONS[kind])} do."
            notes[f"unknown {kind} keys {unknown}"] = message
        if kind == "image":
            return decode_image(self.processor, part, notes)
        if kind == "video":
            return Decoded(part, self._video(part["video"], PartOptions.of(part), notes), notes)
        return Decoded(part, self._audio(part["audio"], PartOptions.of(part), notes), notes)

    def _video(self, source: Source, options: PartOptions, notes: Notes) -> Clip:
        has_own_size = bool(options.min_pixels or options.resized_width)
        bounds = VideoBounds(  # a part's options override the run's settings
            fps=options.fps or self.settings.video_fps,
            max_frames=options.max_frames or self.settings.video_max_frames,
            max_pixels=options.max_pixels or (None if has_own_size else self.settings.video_max_pixels),
            tokens=self.video_tokens,
            enlarges=not options.sizes,
        )
        clip = decode_video(self.processor, source, options, bounds, notes)
        hears_video = processors.hears_video(self.processor)
        uses_audio = options.use_audio_in_video
        if uses_audio is None:
            uses_audio = self.settings.use_audio_in_video
        if not uses_audio:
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
        end = options.video_start + clip.footage.seconds
        return replace(clip, sound=self._sound(source, notes, start=options.video_start, end=end, may_be_silent=True))

    def _audio(self, source: Source, options: PartOptions, notes: Notes) -> Sound:
        start, end = options.audio_start, options.audio_end
        sound = self._sound(source, notes, start=start, end=end, array_rate=options.sampling_rate)
        if options.sampling_rate not in (None, sound.source_rate):
            notes["audio rate differs"] = (
                f"The audio {describe(source)} has sampling_rate={options.sampling_rate}, but states a rate of "
                f"{sound.source_rate} Hz itself, which is used."
            )
        return sound

    def _sound(self, source: Source, notes: Notes, **arguments: Any) -> Sound:
        """Call `load_audio` with the processor's rate and window, and note what was cut or assumed."""
        window = processors.audio_window(self.processor)
        rate = processors.sampling_rate(self.processor)
        sound = load_audio(source, rate, window, **arguments)
        if sound.seconds_cut >= 0.05:
            notes["audio cut"] = (
                f"The model hears at most {window:g} s of a sound, so the last {sound.seconds_cut:.1f} s "
                f"of {describe(source)} are cut. Split long recordings into several audios."
            )
        if sound.source_rate is None:
            notes["audio rate assumed"] = (
                f"An audio array has no rate, and is taken to be at {sound.rate} Hz. "
                "To state it, give {'array': ..., 'sampling_rate': ...}."
            )
        return sound
