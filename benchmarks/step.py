"""Whole GRPO steps, fastmm beside stock TRL.

    python benchmarks/step.py [WORKLOAD ...] [--steps N] [--chart FILE.png]

Each side runs in its own process, with the same weights, dtype, adapter, rows and forced completion length. Every
prompt is new and rewards differ within each group. The first step is reported apart, since it holds one-off work.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from measure import in_own_process, machine, peak_bytes, synchronize, table
from phases import PHASES, draw, time_stock_phases
from PIL import Image, ImageOps

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    model: str = SMOLVLM
    images: int = 2
    group: int = 8
    batch: int = 2
    new_tokens: int = 32
    beta: float = 0.04
    train_encoder: bool = False
    four_bit: bool = False
    dtype: torch.dtype = torch.float32
    prompt_tokens: int = 0  # of text, for a workload without images
    natural: bool = False  # rows stop by themselves, rewards may be equal, and each row comes twice


WORKLOADS = {
    "perception": Workload(),
    "tower": Workload(group=4, batch=1, train_encoder=True),
    "reasoning": Workload(images=1, new_tokens=256, beta=0.0),
    "text": Workload(SMOLLM, images=0, prompt_tokens=500, new_tokens=128, beta=0.0),
    "perception-4bit": Workload(four_bit=True),
    "natural": Workload(images=1, beta=0.0, natural=True),
}


class Stopwatch(transformers.TrainerCallback):
    """From the end of one optimizer step to the end of the next, so that loading the data counts."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def mark(self, *args: Any, **kwargs: Any) -> None:
        synchronize()
        self.marks.append(time.perf_counter())

    on_train_begin = on_step_end = mark


def rows(workload: Workload, count: int, processor: Any) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    if workload.natural:
        return [digit_row(number) for number in range((count + 1) // 2)]
    if not workload.images:
        return [{"prompt": text_prompt(workload.prompt_tokens, processor, random)} for _ in range(count)]
    return [
        {
            "prompt": [{"role": "user", "content": "Describe what differs between the pictures."}],
            "images": [
                Image.fromarray(random.integers(0, 256, (384, 384, 3), np.uint8)) for _ in range(workload.images)
            ],
        }
        for _ in range(count)
    ]


def text_prompt(tokens: int, tokenizer: Any, random: np.random.Generator) -> list[dict[str, str]]:
    """Of exactly that many tokens, with the chat template. Each word is one."""
    frame = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Go on:"}], add_generation_prompt=True, tokenize=False
    )
    words = random.choice([" the", " cat", " dog", " ran", " and", " sat"], tokens - len(tokenizer(frame)["input_ids"]))
    return [{"role": "user", "content": "Go on:" + "".join(words)}]


def digit_row(number: int) -> dict[str, Any]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    ink = Image.fromarray(np.uint8(255 - digits.images[number] * 255 / 16))
    picture = ImageOps.expand(ink.resize((64, 64)), border=64, fill=255).convert("RGB")
    question = [{"role": "user", "content": "Which digit is this?"}]
    return {"prompt": question, "images": [picture], "answer": str(digits.target[number])}


def reward(completions: list[Any], answer: list[str] | None = None, **_: Any) -> list[float]:
    if answer is None:
        return [float(row) for row in range(len(completions))]
    return [float(right in reply[0]["content"]) for reply, right in zip(completions, answer, strict=True)]


def make_adapter(workload: Workload, folder: Path) -> dict[str, Any] | None:
    """Saves the adapter that both sides load, and returns the quantisation that both use."""
    from fastmm import FastModel

    model, _ = FastModel.from_pretrained(workload.model, dtype=workload.dtype, load_in_4bit=workload.four_bit)
    FastModel.get_peft_model(model, r=16, finetune_vision_layers=workload.train_encoder).save_pretrained(folder)
    return model.config.quantization_config.to_dict() if workload.four_bit else None


def load_fastmm(workload: Workload, adapter: Path, quantization: dict[str, Any] | None) -> tuple[Any, Any]:
    from fastmm import FastModel

    return FastModel.from_pretrained(adapter, dtype=workload.dtype, load_in_4bit=workload.four_bit)


def load_stock(workload: Workload, adapter: Path, quantization: dict[str, Any] | None) -> tuple[Any, Any]:
    from peft import PeftModel

    options = {"quantization_config": transformers.BitsAndBytesConfig.from_dict(quantization)} if quantization else {}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    auto = transformers.AutoModelForImageTextToText if workload.images else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(workload.model, dtype=workload.dtype, device_map=device, **options)
    for module in model.modules():
        vars(module)["support_avx512bf16_for_cpu"] = False  # or, on such a CPU, its 4-bit gradients would be wrong
    processor = transformers.AutoProcessor.from_pretrained(workload.model, padding_side="left")
    return PeftModel.from_pretrained(model, adapter, is_trainable=True), processor


def compare(workload: Workload, steps: int, sides: Sequence[str] = ("stock", "fastmm")) -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        quantization = in_own_process(make_adapter, workload, Path(folder))
        return {side: in_own_process(train, side, workload, Path(folder), quantization, steps) for side in sides}


def train(
    side: str, workload: Workload, adapter: Path, quantization: dict[str, Any] | None, steps: int
) -> dict[str, Any]:
    model, processor = {"fastmm": load_fastmm, "stock": load_stock}[side](workload, adapter, quantization)
    if workload.images:
        processor.image_processor.do_image_splitting = False
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    args = GRPOConfig(
        str(adapter / side),
        max_steps=1 + steps,
        num_generations=workload.group,
        per_device_train_batch_size=workload.batch,
        gradient_accumulation_steps=workload.group // workload.batch,
        max_completion_length=workload.new_tokens,
        generation_kwargs={} if workload.natural else {"min_new_tokens": workload.new_tokens},
        beta=workload.beta,
        bf16=workload.dtype == torch.bfloat16,
        fp16=workload.dtype == torch.float16,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        report_to="none",
        save_strategy="no",
    )
    watch = Stopwatch()
    data = Dataset.from_list(rows(workload, 1 + steps, processor))
    trainer = GRPOTrainer(model, reward, args, data, processing_class=processor, callbacks=[watch])
    if side == "stock":
        time_stock_phases(trainer)
    trainer.train()

    assert ("fastmm" in sys.modules) == (side == "fastmm")
    assert side == "stock" or trainer.fastmm.policy.path == "shared"
    logs = trainer.state.log_history[:-1]
    forced = (log["completions/min_length"] == workload.new_tokens and log["grad_norm"] != 0 for log in logs)
    assert workload.natural or all(forced)
    first, *later = np.diff(watch.marks).tolist()
    return {
        "first": first,
        "step": statistics.mean(later) if workload.natural else statistics.median(later),
        "peak": peak_bytes(),
        "phases": {name: statistics.mean(log.get(f"seconds/{name}", 0) for log in logs[1:]) for name in PHASES},
        "flat groups": statistics.mean(log["frac_reward_zero_std"] for log in logs[1:]),
        "tokens": statistics.mean(log["completions/mean_length"] for log in logs[1:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS)[:-1], help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, help="timed steps after the first")
    parser.add_argument("--sides", nargs="+", default=["stock", "fastmm"], choices=["stock", "fastmm"])
    parser.add_argument("--chart", type=Path, help="draw the phases into this file")
    options = parser.parse_args()
    lines, results = [], {}
    for name in options.workloads:
        found = results[name] = compare(WORKLOADS[name], options.steps, options.sides)
        print(json.dumps({name: found}), file=sys.stderr)
        for side, result in found.items():
            speed = found[options.sides[0]]["step"] / result["step"]
            figures = (
                f"{result['step']:.1f} s",
                f"{speed:.1f}x",
                f"{result['first']:.1f} s",
                f"{result['peak'] / 1e9:.2f} GB",
            )
            lines.append((name, side, *figures))
    print(machine(), table(("Workload", "Side", "Step", "Speed", "First step", "Peak memory"), lines), sep="\n\n")
    if options.chart:
        draw(results, machine(), options.chart)


if __name__ == "__main__":
    main()
