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

import torch
from measure import in_own_process, machine, median_seconds, peak_bytes, reset_peak, table

from fastmm import FastModel
from fastmm.engine.engine import Engine, ScoringBatch
from fastmm.engine.generation.sampling_params import SamplingParams, sampling_params
from fastmm.engine.types import Completion
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.utterance import SpeechPromptBuilder

ROWS, FRAMES = 8, 40
MAKERS_DEFAULTS = {"top_k": 50, "temperature": 0.9, "repetition_penalty": 1.05}


def load(folder: str, frames: int) -> tuple[Engine, list[Prompt], SamplingParams]:
    """An engine, one group's prompts, and the parameters that sample exactly `frames` frames."""
    base, tokenizer = FastModel.from_pretrained(folder, dtype=torch.float32, load_in_4bit=False)
    prompt = SpeechPromptBuilder(tokenizer, base.config).utterance({"text": "Hello there", "speaker": "ada"}).encoded
    params = sampling_params(base, {**MAKERS_DEFAULTS, "max_new_tokens": frames, "min_new_tokens": frames})
    model = FastModel.get_peft_model(base, use_gradient_checkpointing=True).train()
    return Engine(model), [prompt] * ROWS, params


def rollout_seconds(folder: str) -> float:
    engine, prompts, params = load(folder, FRAMES)
    return median_seconds(lambda: engine.generate(prompts, params), 3)


def extra_bytes(folder: str, frame_count: int) -> tuple[int, int]:
    """What sampling adds to the loaded model, and what the policy pass with its backward adds."""
    engine, prompts, params = load(folder, frame_count)

    def train(completions: list[Completion]) -> None:
        frames = torch.tensor([completion.frames for completion in completions], device=engine.runner.device)
        batch = ScoringBatch(prompts, frames[:, :, 0], [frames.shape[1]] * ROWS, None, frames)
        engine.score(batch).logprobs.sum().backward()

    train(engine.generate(prompts, replace(params, max_new_tokens=16)))  # so that one-off work is done
    before = reset_peak()
    completions = engine.generate(prompts, params)
    for_sampling = peak_bytes() - before
    before = reset_peak()
    train(completions)
    return for_sampling, peak_bytes() - before


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [os.path.abspath(sys.argv[1]), "-m", "support.makers", "time", folder, str(FRAMES)]
        theirs = float(subprocess.check_output(command, cwd=Path(__file__).parents[1] / "tests").split()[-1])
        ours = in_own_process(rollout_seconds, folder)
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that the resident size follows what is allocated
        lines = []
        for frame_count in (100, 200, 400, 800):
            sampling, training = in_own_process(extra_bytes, folder, frame_count)
            lines.append((frame_count, f"{sampling / 1e6:.0f} MB", f"{training / 1e6:.0f} MB"))
    times = [("qwen-tts generate", f"{theirs:.1f} s", "1.0x"), ("fastmm", f"{ours:.1f} s", f"{theirs / ours:.1f}x")]
    print(machine(), table((f"{ROWS} rollouts of {FRAMES} frames", "Time", "Speed"), times), sep="\n\n", end="\n\n")
    print(table(("Frames", "Sampling", "Policy pass and backward"), lines))


if __name__ == "__main__":
    main()
