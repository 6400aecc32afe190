"""`fastmm.evaluate` beside transformers' batched `generate`, on 64 rows of two images.

    python benchmarks/evaluation.py [N ...]

SmolVLM-256M in fp32 with LoRA, one tile of 384 px for each new image, and 32 tokens in a reply. Each side runs in its
own process, from the same adapter. transformers runs at the batch size that was fastest for each row, in a trial of one
batch of each size. fastmm's time includes its first-use check.
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loaders import SavedAdapter, load_fastmm, load_stock, save_adapter
from measure import in_own_process, machine, synchronize, table, time_once
from workloads import Workload, noise_rows

WORKLOAD = Workload()
ROWS = 64
LENGTH = {"min_new_tokens": WORKLOAD.new_tokens, "max_new_tokens": WORKLOAD.new_tokens}
SEQUENCES_TRIED = (8, 16, 32, 64)  # in a batch: its rows, times n


@dataclass
class EncoderMeter:
    """The images that went through the encoder, and the seconds that they took there."""

    images: int = 0
    seconds: float = 0.0

    def watch(self, model: Any) -> "EncoderMeter":
        encoder = model.get_base_model().model.vision_model
        encoder.register_forward_pre_hook(lambda *_: self._add(-1, 0))
        encoder.register_forward_hook(lambda _, __, output: self._add(1, len(output[0])))
        return self

    def _add(self, sign: int, images: int) -> None:
        synchronize()
        self.seconds += sign * time.perf_counter()
        self.images += images


def prepared(model: Any, processor: Any) -> tuple[Any, Any, list[dict[str, Any]]]:
    processor.image_processor.do_image_splitting = False
    processor.image_processor.size = processor.image_processor.max_image_size = {"longest_edge": WORKLOAD.image_side}
    processor.image_seq_len = 36
    random = np.random.default_rng(0)
    return model.eval(), processor, [{**noise_rows(WORKLOAD, random)[0], "answer": "yes"} for _ in range(ROWS)]


@torch.no_grad()
def generate_in_batches(model: Any, processor: Any, rows: Sequence[dict[str, Any]], n: int, batch: int) -> None:
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": n} if n > 1 else {"do_sample": False}
    for start in range(0, len(rows), batch):
        conversations = []
        for row in rows[start : start + batch]:
            pictures = [{"type": "image", "image": image} for image in row["images"]]
            content = [*pictures, {"type": "text", "text": row["prompt"][0]["content"]}]
            conversations.append([{"role": "user", "content": content}])
        inputs = processor.apply_chat_template(
            conversations, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs.to(model.device), **LENGTH, **sampling)
        processor.batch_decode(tokens[:, -WORKLOAD.new_tokens :])


def with_transformers(adapter: SavedAdapter, n: int) -> tuple[str, float, EncoderMeter]:
    model, processor, rows = prepared(*load_stock(WORKLOAD, adapter))
    generate = partial(generate_in_batches, model, processor, n=n)
    sizes = sorted({max(1, sequences // n) for sequences in SEQUENCES_TRIED})
    seconds_per_row = {size: time_once(partial(generate, rows[:size], batch=size)) / size for size in sizes}
    print(f"n={n}: seconds for a row, by batch size: {seconds_per_row}")
    best = min(sizes, key=seconds_per_row.__getitem__)
    encoder = EncoderMeter().watch(model)
    seconds = time_once(partial(generate, rows, batch=best))
    assert "fastmm" not in sys.modules, "only fastmm's side may import it"
    return f"transformers, {best} rows a batch", seconds, encoder


def with_fastmm(adapter: SavedAdapter, n: int) -> tuple[str, float, EncoderMeter]:
    import fastmm

    model, processor, rows = prepared(*load_fastmm(WORKLOAD, adapter))
    encoder = EncoderMeter().watch(model)
    evaluate = partial(fastmm.evaluate, model, processor, rows, fastmm.rewards.exact_match(), n)
    return "fastmm", time_once(partial(evaluate, temperature=float(n > 1), **LENGTH)), encoder


def main() -> None:
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        adapter = in_own_process(save_adapter, WORKLOAD, Path(folder))
        for n in map(int, sys.argv[1:] or (1, 8)):
            results = [in_own_process(side, adapter, n) for side in (with_transformers, with_fastmm)]
            for side, seconds, encoder in results:
                speed = results[0][1] / seconds
                lines.append((n, side, f"{seconds:.0f} s", f"{speed:.1f}x", encoder.images, f"{encoder.seconds:.0f} s"))
    print(machine(), table(("n", "Side", "Time", "Speed", "Images encoded", "In the encoder"), lines), sep="\n\n")


if __name__ == "__main__":
    main()
