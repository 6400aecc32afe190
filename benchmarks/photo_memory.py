"""The host memory that a prompt holds for each 12-megapixel photo, under Qwen's processor at 12 image tokens.

Run it as `PYTHONPATH=tests python benchmarks/photo_memory.py`.
"""

import io
import time

import psutil
from PIL import Image

from fastmm.prompts.builder import PromptBuilder
from support import tiny_models
from support.data import picture, user

PHOTOS = 8


def main() -> None:
    _, processor = tiny_models.FAMILIES["qwen2_5_vl"]()
    builder = PromptBuilder(processor)
    file = io.BytesIO()
    picture(0).resize((4000, 3000), Image.Resampling.BICUBIC).save(file, "JPEG")
    conversation = [user({"type": "image", "image": file.getvalue()}, "What is it?")]
    for _ in range(2):  # these load the libraries, and leave the allocator room for one whole photo
        builder.encode(conversation)

    before, started = psutil.Process().memory_info().rss, time.process_time()
    prompts = [builder.encode(conversation) for _ in range(PHOTOS)]
    seconds = (time.process_time() - started) / PHOTOS
    held = (psutil.Process().memory_info().rss - before) / PHOTOS
    tokens = int((prompts[0].ids == processor.image_token_id).sum())
    print(f"Each photo: {tokens} tokens, {held / 1e6:.1f} MB held, {seconds * 1000:.0f} ms of CPU")


if __name__ == "__main__":
    main()
