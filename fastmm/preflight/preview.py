"""`--preview`: a picture of the model's inputs, drawn from the processed tensors and not from the files."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from transformers import BaseImageProcessor, ProcessorMixin

from fastmm.prompts.decoded import clips_of
from fastmm.prompts.prompt import Prompt

# In pixels.
MIN_WIDTH, MAX_WIDTH = 480, 1600
GAP = 8
CAPTION_HEIGHT = 22
CHARACTER_WIDTH = 8
SPECTROGRAM_HEIGHT = 128

FEATURES_PER_SECOND = 100
_GRID_OF = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}


def draw(rows: Sequence[tuple[int, Prompt]], processor: ProcessorMixin, path: Path) -> None:
    """Draw each numbered row's pictures at their true size, in lines. Sounds appear as their spectrograms."""
    captions, pictures = [], []
    top, width = GAP, MIN_WIDTH
    for number, prompt in rows:
        captions.append((f"Row {number}: {prompt.summary}", (GAP, top)))
        top += CAPTION_HEIGHT
        left, line_height = GAP, 0
        for label, picture in model_pictures(prompt, processor):
            if left > GAP and left + picture.width > MAX_WIDTH:
                top += line_height + GAP
                left, line_height = GAP, 0
            captions.append((label, (left, top)))
            pictures.append((picture, (left, top + CAPTION_HEIGHT)))
            left += max(picture.width, CHARACTER_WIDTH * len(label)) + GAP
            line_height = max(line_height, picture.height + CAPTION_HEIGHT)
            width = max(width, left)
        top += line_height + 3 * GAP

    sheet = Image.new("RGB", (width, top), "#dddddd")
    for picture, corner in pictures:
        sheet.paste(picture, corner)
    for text, corner in captions:
        ImageDraw.Draw(sheet).text(corner, text, "black", ImageFont.load_default(14))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def model_pictures(prompt: Prompt, processor: ProcessorMixin) -> Iterator[tuple[str, Image.Image]]:
    """Each image, video frame and spectrogram in the prompt's tensors, with a label."""
    has_images = any(part["type"] == "image" for part in prompt.parts)
    for name in _GRID_OF:
        if name not in prompt.media:
            continue
        if name == "pixel_values" and has_images:
            for frame in _frames(prompt.media, name, processor.image_processor, frame_counts=None):
                picture = _to_picture(frame, processor.image_processor)
                yield f"{picture.width}x{picture.height}", picture
        else:  # SmolVLM keeps its video in pixel_values
            yield from _video_frames(prompt, name, processor.video_processor)
    if "input_features" in prompt.media:
        yield from _spectrograms(prompt.media)


def _video_frames(prompt: Prompt, name: str, processor: BaseImageProcessor) -> Iterator[tuple[str, Image.Image]]:
    times = [time for clip in clips_of(prompt.parts) for time in clip.times]
    frame_counts = [len(clip.frames) for clip in clips_of(prompt.parts)]
    for index, frame in enumerate(_frames(prompt.media, name, processor, frame_counts)):
        picture = _to_picture(frame, processor)
        yield f"{times[index]:.1f} s, {picture.width}x{picture.height}", picture


def _frames(
    media: Mapping[str, Tensor], name: str, processor: BaseImageProcessor, frame_counts: Sequence[int] | None
) -> list[Tensor]:
    """`media[name]` as (3, height, width) tensors. `frame_counts` has each video's, and is None for images."""
    values = media[name]
    if _GRID_OF[name] in media and values.ndim == 2:
        grids = media[_GRID_OF[name]]
        return list(_unpatchify(values, grids, processor, frame_counts or [1] * len(grids)))
    if values.ndim >= 4 and values.shape[-3] == 3:
        return [frame for frame in values.flatten(0, -4) if frame.any()]  # all zero is padding
    raise ValueError(f"--preview cannot draw this model's {name}, of shape {tuple(values.shape)}. Leave it out.")


def _unpatchify(
    values: Tensor, grids: Tensor, processor: BaseImageProcessor, frame_counts: Sequence[int]
) -> Iterator[Tensor]:
    """The frames in Qwen's flattened patches, without the last frame's repeat that pads a video to whole pairs."""
    patch, merge, pair = processor.patch_size, processor.merge_size, processor.temporal_patch_size
    patches_by_medium = values.split(grids.prod(1).tolist())
    for patches, (t, h, w), count in zip(patches_by_medium, grids.tolist(), frame_counts, strict=True):
        blocks = patches.view(t, h // merge, w // merge, merge, merge, 3, pair, patch, patch)
        frames = blocks.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(t * pair, 3, h * patch, w * patch)
        yield from frames[:count]


def _to_picture(frame: Tensor, processor: BaseImageProcessor) -> Image.Image:
    """Undo the processor's normalisation."""
    pixels = frame.permute(1, 2, 0).float()
    if processor.do_normalize:
        pixels = pixels * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)
    if processor.do_rescale:
        pixels = pixels / processor.rescale_factor
    return Image.fromarray(pixels.round().clamp(0, 255).byte().numpy())


def _spectrograms(media: Mapping[str, Tensor]) -> Iterator[tuple[str, Image.Image]]:
    sounds = media["input_features"]  # Whisper's are (sounds, bands, time)
    masks = media.get("feature_attention_mask")
    if "input_features_mask" in media:  # Gemma's are (sounds, time, bands)
        sounds = sounds.mT
        masks = media["input_features_mask"]
    for index, bands in enumerate(sounds):
        if masks is not None:
            bands = bands[:, : int(masks[index].sum())]
        levels = 255 * (bands - bands.min()) / (bands.max() - bands.min()).clamp(min=1e-6)
        picture = Image.fromarray(levels.flip(0).byte().numpy()).convert("RGB")
        size = (min(picture.width, MAX_WIDTH - 2 * GAP), SPECTROGRAM_HEIGHT)
        yield f"sound, {picture.width / FEATURES_PER_SECOND:.1f} s", picture.resize(size)
