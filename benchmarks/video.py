"""Video: a step with the prompt read once beside once per row, and how `fastmm check` and frame sampling scale.

    python benchmarks/video.py [step] [check] [memory]

Stock TRL cannot train on video, so the peer is fastmm itself with a separate `Prompt` for each row. The model is
Qwen2.5-VL with random weights: 8 layers of width 512 and a vocabulary of 32,000, and a tower of 8 layers of width 256.
"""

import json
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import in_own_process, machine, peak_bytes, table
from step import Stopwatch, reward

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import data, media, tiny_models

PAIRS = 4


def build_model(folder: Path) -> None:
    import transformers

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
    """The seconds of each step after the first. Odd steps read the prompt once per row, and even ones once."""
    from trl import GRPOConfig, GRPOTrainer

    from fastmm import FastModel
    from fastmm.engine import host_cache
    from fastmm.patches.grpo.token_ids import PromptIds

    host_cache.LIMIT = 0  # or the rows would share the tower's output after all

    class TakingTurns(GRPOTrainer):
        def _tokenize_prompts(self, prompts: list[Any]) -> Any:
            ids, *rest = super()._tokenize_prompts(prompts)
            if self.state.global_step % 2:
                ids = [PromptIds(row, replace(row.prompt, encoded={})) for row in ids]
            return ids, *rest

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
        beta=0.04,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    rows = [{"prompt": [{"role": "user", "content": "What happens?"}], "video": film} for film in films]
    watch = Stopwatch()
    trainer = TakingTurns(model, reward, args, rows, processing_class=processor, callbacks=[watch])
    trainer.train()
    prompt = trainer.fastmm.rollout.prompts[0]
    assert trainer.fastmm.policy.path == "shared" and len(prompt.parts[0].medium.frames) == 16
    return np.diff(watch.per_token_inputs)[1:].tolist(), len(prompt)


def step(folder: Path) -> str:
    """The two ways take turns in one run, so that a machine whose speed drifts treats them alike."""
    seeds = range(1 + 2 * PAIRS)
    films = [media.write_video(folder / f"{seed}.mp4", media.frames(32, seed, (640, 360))) for seed in seeds]
    times, tokens = in_own_process(train, folder / "model", films)
    ways = {"once per row": times[::2], "once": times[1::2]}
    slow, lines = statistics.median(ways["once per row"]), []
    for name, steps in ways.items():
        middle, spread = statistics.median(steps), f"{min(steps):.1f} to {max(steps):.1f} s"
        lines.append((name, tokens, f"{middle:.1f} s", spread, f"{slow / middle:.1f}x"))
    return table(("The prompt is read", "Prompt tokens", "Step", "Range", "Speed"), lines)


def run_check(path: Path, model: Path) -> tuple[float, int]:
    import datasets

    from fastmm import check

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
    from fastmm.media.video import FrameSampling, load_video

    before, start = peak_bytes(), time.perf_counter()
    assert len(load_video(path, FrameSampling(fps=2, max_frames=16, max_pixels=360 * 420)).frames) == 16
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
        print(machine(), *(parts[name](Path(folder)) for name in sys.argv[1:] or parts), sep="\n\n")


if __name__ == "__main__":
    main()
