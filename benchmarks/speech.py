"""Speech rollouts beside the makers' batched generate, and memory as the frames grow.

    python benchmarks/speech.py PYTHON_THAT_HAS_QWEN_TTS

The checkpoint has random weights: a talker of 8 layers and a predictor of 2, both of width 512, with the published 16
codebooks of 2,048 codes. Neither side decodes the codes to sound.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from measure import in_own_process, machine, peak_bytes, reset_peak, seconds, table

ROWS, FRAMES = 8, 40


def prepared(folder: str, frames: int) -> tuple[Any, list[Any], Any]:
    from fastmm import FastModel
    from fastmm.engine.engine import Engine
    from fastmm.engine.generation.sampling_params import sampling_params
    from fastmm.prompts.utterance import SpeechPromptBuilder

    base, tokenizer = FastModel.from_pretrained(folder, dtype=torch.float32, load_in_4bit=False)
    prompt = SpeechPromptBuilder(tokenizer, base.config).utterance({"text": "Hello there", "speaker": "ada"}).encoded
    settings = {"top_k": 50, "temperature": 0.9, "repetition_penalty": 1.05}  # the makers' defaults
    sampling = sampling_params(base, {**settings, "max_new_tokens": frames, "min_new_tokens": frames})
    return Engine(FastModel.get_peft_model(base, use_gradient_checkpointing=True).train()), [prompt] * ROWS, sampling


def scheduler(folder: str) -> float:
    engine, prompts, sampling = prepared(folder, FRAMES)
    return seconds(lambda: engine.generate(prompts, sampling), 3)


def memory(folder: str, count: int) -> tuple[int, int]:
    """What sampling adds to the loaded model, and what the policy pass with its backward adds."""
    from fastmm.engine.engine import ScoringBatch

    engine, prompts, sampling = prepared(folder, count)

    def train(completions: list[Any]) -> None:
        frames = torch.tensor([done.frames for done in completions], device=engine.runner.device)
        rows = ScoringBatch(prompts, frames[:, :, 0], [frames.shape[1]] * ROWS, None, frames)
        engine.score(rows).logprobs.sum().backward()

    train(engine.generate(prompts, replace(sampling, max_new_tokens=16)))  # so that one-off work is done
    before = reset_peak()
    completions = engine.generate(prompts, sampling)
    sampled, before = peak_bytes() - before, reset_peak()
    train(completions)
    return sampled, peak_bytes() - before


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [os.path.abspath(sys.argv[1]), "-m", "support.makers", "time", folder, str(FRAMES)]
        theirs = float(subprocess.check_output(command, cwd=Path(__file__).parents[1] / "tests").split()[-1])
        ours = in_own_process(scheduler, folder)
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that the resident size follows what is allocated
        peaks = {count: in_own_process(memory, folder, count) for count in (100, 200, 400, 800)}
    times = [("qwen-tts generate", f"{theirs:.1f} s", "1.0x"), ("fastmm", f"{ours:.1f} s", f"{theirs / ours:.1f}x")]
    print(machine(), table((f"{ROWS} rollouts of {FRAMES} frames", "Time", "Speed"), times), sep="\n\n", end="\n\n")
    lines = ((count, *(f"{peak / 1e6:.0f} MB" for peak in both)) for count, both in peaks.items())
    print(table(("Frames", "Sampling", "Policy pass and backward"), lines))


if __name__ == "__main__":
    main()
