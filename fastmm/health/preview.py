"""A picture of what the model is given, drawn from its input tensors and not from the files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fastmm.prompts.prompt import Prompt

WIDTH, GAP, CAPTION = 1600, 8, 22


def draw(rows: Sequence[tuple[int, Prompt]], processor: Any, path: Path) -> None:
    """Each picture at its true size, in lines. Sounds appear as their spectrograms."""
    texts, pictures, top, right = [], [], GAP, 480
    for number, prompt in rows:
        texts.append(((GAP, top), f"Row {number}: {prompt.summary}"))
        left, top, height = GAP, top + CAPTION, 0
        for label, picture in model_pictures(prompt, processor):
            if left > GAP and left + picture.width > WIDTH:
                left, top, height = GAP, top + height + GAP, 0
            texts.append(((left, top), label))
            pictures.append((picture, (left, top + CAPTION)))
            left, height = left + max(picture.width, 8 * len(label)) + GAP, max(height, picture.height + CAPTION)
            right = max(right, left)
        top += height + 3 * GAP
    sheet = Image.new("RGB", (right, top), "#dddddd")
    for picture, corner in pictures:
        sheet.paste(picture, corner)
    for corner, text in texts:
        ImageDraw.Draw(sheet).text(corner, text, "black", ImageFont.load_default(14))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def model_pictures(prompt: Prompt, processor: Any) -> Iterator[tuple[str, Image.Image]]:
    media = prompt.media
    times = [time for part in prompt.parts if part["type"] == "video" for time in part.medium.times]
    for name, grids in (("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")):
        if name not in media:
            continue
        is_video = name.endswith("videos") or not any(part["type"] == "image" for part in prompt.parts)
        maker = processor.video_processor if is_video else processor.image_processor
        values = media[name]
        if grids in media and values.ndim == 2:
            counts = [len(part.medium.frames) for part in prompt.parts if part["type"] == "video"] if is_video else None
            planes = list(_unpatched(values, media[grids], maker, counts))
        elif values.ndim >= 4 and values.shape[-3] == 3:
            planes = [plane for plane in values.flatten(0, -4) if plane.any()]  # all zero is padding
        else:
            raise ValueError(
                f"--preview cannot draw this model's {name}, of shape {tuple(values.shape)}. Leave it out."
            )
        for index, plane in enumerate(planes):
            size = f"{plane.shape[2]}x{plane.shape[1]}"
            yield f"{times[index]:.1f} s, {size}" if is_video else size, _picture(plane, maker)
    if "input_features" in media:
        yield from _spectrograms(media)


def _unpatched(values: Tensor, grids: Tensor, maker: Any, counts: Sequence[int] | None) -> Iterator[Tensor]:
    """Qwen's flat patches, back to `(3, height, width)` frames. An image is stored as a pair of equal frames."""
    patch, merge, pair = maker.patch_size, maker.merge_size, maker.temporal_patch_size
    for index, (flat, (t, h, w)) in enumerate(zip(values.split(grids.prod(1).tolist()), grids.tolist(), strict=True)):
        blocks = flat.view(t, h // merge, w // merge, merge, merge, 3, pair, patch, patch)
        frames = blocks.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(t * pair, 3, h * patch, w * patch)
        yield from frames[: 1 if counts is None else counts[index]]


def _picture(plane: Tensor, maker: Any) -> Image.Image:
    pixels = plane.permute(1, 2, 0).float()
    if maker.do_normalize:
        pixels = pixels * torch.tensor(maker.image_std) + torch.tensor(maker.image_mean)
    if maker.do_rescale:
        pixels = pixels / maker.rescale_factor
    return Image.fromarray(pixels.round().clamp(0, 255).byte().numpy())


def _spectrograms(media: Any) -> Iterator[tuple[str, Image.Image]]:
    whisper = "input_features_mask" not in media  # Whisper's features are bands x time, and Gemma's time x bands
    masks = media.get("feature_attention_mask" if whisper else "input_features_mask")
    for index, features in enumerate(media["input_features"]):
        bands = (features if whisper else features.T)[:, : None if masks is None else int(masks[index].sum())].flip(0)
        levels = 255 * (bands - bands.min()) / (bands.max() - bands.min()).clamp(min=1e-6)
        picture = Image.fromarray(levels.byte().numpy()).convert("RGB")
        yield f"sound, {bands.shape[1] / 100:.1f} s", picture.resize((min(picture.width, WIDTH - 2 * GAP), 128))
