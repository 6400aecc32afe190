"""Video: a step with one prefill for the group beside one for each row, and how `check` and frame sampling scale.

    python benchmarks/video.py [step] [check] [memory]

Stock TRL cannot train on video, so the peer is fastmm itself with a separate `Prompt` for each row. The model is
Qwen2.5-VL with random weights: 8 layers of width 512, a vocabulary of 32,000, and an encoder of 8 layers of width 256.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from measure import in_own_process, machine, peak_bytes, table
from timed_training import Stopwatch
from workloads import reward

from fastmm import FastModel, check
from fastmm.engine.engine import Engine, Scores, ScoringBatch
from fastmm.engine.prefill import host_cache
from fastmm.engine.types import Completion
from fastmm.prompts.media_loader import MediaLoader
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.prompts.settings import MediaSettings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import data, media, tiny_models

FRAME_PIXELS = 360 * 420
PAIRS = 4  # of timed steps


class PrefillPerRow(transformers.TrainerCallback):
    """In odd steps, gives the engine a copy of the prompt for each row, so that the rows share nothing."""

    def __init__(self, engine: Engine) -> None:
        self.prompt: Prompt | None = None  # the latest
        self._active = False
        self._copies: dict[tuple[int, ...], Prompt] = {}  # by the row's completion
        self._generate, self._score = engine.generate, engine.score
        vars(engine.prefix_tree).update(find=lambda prompts: None)  # or the copies would share their prefix
        vars(engine).update(generate=self.generate, score=self.score)

    def on_step_end(self, args: object, state: transformers.TrainerState, *_: object, **__: object) -> None:
        self._active = state.global_step % 2 == 1

    def generate(self, turns: Sequence[Continuation], *args: Any, **kwargs: Any) -> list[Completion]:
        prompts = [turn.prompt for turn in turns]
        self.prompt = prompts[0]
        if self._active:
            prompts = [replace(prompt, encoded={}) for prompt in prompts]
        completions = self._generate(prompts, *args, **kwargs)
        self._copies = {tuple(done.tokens): prompt for done, prompt in zip(completions, prompts, strict=True)}
        return completions

    def score(self, rows: ScoringBatch, keep: Collection[Prompt] = ()) -> Scores:
        if not self._active:
            return self._score(rows, keep)
        copies = [self._copies[tuple(tokens)] for tokens in rows.tokens.tolist()]
        return self._score(replace(rows, prompts=copies), ())


def build_model(folder: Path) -> None:
    tiny, processor = tiny_models.FAMILIES["qwen2_5_vl"]()
    settings = tiny.to_dict()
    settings["text_config"] |= {
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 8,
        "layer_types": None,
    }
    settings["text_config"] |= {"num_attention_heads": 8, "vocab_size": 32_000}
    settings["text_config"]["rope_parameters"]["mrope_section"] = [8, 12, 12]
    settings["vision_config"] |= {"hidden_size": 256, "intermediate_size": 768, "depth": 8, "num_heads": 4}
    settings["vision_config"] |= {"out_hidden_size": 512, "window_size": 112, "fullatt_block_indexes": [3, 7]}
    transformers.AutoModelForImageTextToText.from_config(type(tiny)(**settings)).save_pretrained(folder)
    processor.video_processor = transformers.Qwen2VLVideoProcessor()
    processor.save_pretrained(folder)


def train(model_folder: Path, films: list[str]) -> tuple[list[float], int]:
    """The seconds of each step after the first, and the prompt's tokens."""
    from trl import GRPOConfig, GRPOTrainer

    host_cache.LIMIT = 0  # or the rows would share the encoder's output after all
    model, processor = FastModel.from_pretrained(model_folder, dtype=torch.float32, load_in_4bit=False)
    model = FastModel.get_peft_model(model, finetune_vision_layers=False)
    args = GRPOConfig(
        str(model_folder / "out"),
        max_steps=len(films),
        num_generations=8,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        max_completion_length=32,
        generation_kwargs={"min_new_tokens": 32},
        video_max_pixels=FRAME_PIXELS,
        beta=0.04,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    rows = [{"prompt": [{"role": "user", "content": "What happens?"}], "video": film} for film in films]
    stopwatch = Stopwatch()
    trainer = GRPOTrainer(model, reward, args, rows, processing_class=processor, callbacks=[stopwatch])
    per_row = PrefillPerRow(trainer.fastmm.policy.engine)
    trainer.add_callback(per_row)
    trainer.train()
    assert trainer.fastmm.policy.path == "shared"
    assert per_row.prompt is not None and len(per_row.prompt.parts[0].medium.frames) == 16
    return stopwatch.step_seconds[1:], len(per_row.prompt)


def step(folder: Path) -> str:
    """The two ways take turns in one run, so that a machine whose speed drifts treats them alike."""
    seeds = range(1 + 2 * PAIRS)
    films = [media.write_video(folder / f"{seed}.mp4", media.frames(32, seed, (640, 360))) for seed in seeds]
    times, tokens = in_own_process(train, folder / "model", films)
    ways = {"once per row": times[::2], "once": times[1::2]}
    slow = statistics.median(ways["once per row"])
    lines = []
    for name, steps in ways.items():
        middle, spread = statistics.median(steps), f"{min(steps):.1f} to {max(steps):.1f} s"
        lines.append((name, tokens, f"{middle:.1f} s", spread, f"{slow / middle:.1f}x"))
    return table(("The prompt is prefilled", "Prompt tokens", "Step", "Range", "Speed"), lines)


def run_check(path: Path, model: Path) -> tuple[float, int]:
    """The seconds, and the peak bytes."""
    import datasets

    datasets.config.HF_DATASETS_CACHE = path.parent / "cache"
    check([{"problem": "Load what is loaded once."}], model)
    start = time.perf_counter()
    assert check(path, model).ok
    return time.perf_counter() - start, peak_bytes()


def check_scaling(folder: Path) -> str:
    data.picture(0, (384, 384)).save(folder / "a.jpg")
    media.write_video(folder / "a.mp4", media.frames(8, size=(224, 224)))
    kinds: list[dict[str, Any]] = [{"images": ["a.jpg", "a.jpg"]}, {"video": "a.mp4"}, {"image": "a.jpg"}, {}]
    lines = []
    for count in (300, 3000):
        rows = ({"problem": f"Question {number}", **row} for number, row in enumerate(islice(cycle(kinds), count)))
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        seconds, peak = in_own_process(run_check, folder / "rows.jsonl", folder / "model")
        lines.append((count, f"{seconds:.1f} s", f"{peak / 1e6:.0f} MB"))
    return table(("Rows checked", "Time", "Peak memory"), lines)


def sample(path: str) -> tuple[float, int, int]:
    """The seconds, the peak bytes, and how many of those sampling added."""
    processor = tiny_models.FAMILIES["qwen2_5_vl"]()[1]
    processor.video_processor = transformers.Qwen2VLVideoProcessor()
    loader = MediaLoader(processor, MediaSettings(video_max_frames=16, video_max_pixels=FRAME_PIXELS))
    loader.decode({"type": "video", "video": media.frames(2)})  # which loads the libraries
    before, start = peak_bytes(), time.perf_counter()
    assert len(np.asarray(loader.decode({"type": "video", "video": path}).array)) == 16
    return time.perf_counter() - start, peak_bytes(), peak_bytes() - before


def memory(folder: Path) -> str:
    """The hour is the minute's packets sixty times over, at 25 frames a second."""
    import av

    minute = media.write_video(folder / "minute.mp4", islice(cycle(media.frames(1, size=(640, 360))), 1500), fps=25)
    with av.open(minute) as source, av.open(folder / "hour.mp4", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for offset in range(60):
            source.seek(0)
            for packet in source.demux(video=0):
                if packet.pts is not None and packet.dts is not None:
                    shift = int(60 * offset / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    target.mux(packet)
    lines = []
    for name in ("minute", "hour"):
        seconds, peak, extra = in_own_process(sample, str(folder / f"{name}.mp4"))
        lines.append((name, f"{seconds:.2f} s", f"{peak / 1e6:.0f} MB", f"{extra / 1e6:.0f} MB"))
    return table(("16 frames from one", "Time", "Peak memory", "Of which for sampling"), lines)


def main() -> None:
    parts = {"step": step, "check": check_scaling, "memory": memory}
    with tempfile.TemporaryDirectory() as folder:
        in_own_process(build_model, Path(folder, "model"))
        print(machine())
        for name in sys.argv[1:] or parts:
            print(f"\n{parts[name](Path(folder))}")


if __name__ == "__main__":
    main()
