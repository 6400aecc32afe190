"""Whole training runs at a published model's size, with the peak memory of each phase: on a GPU, or a hollow one."""

import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset
from PIL import Image

from fastmm import FastModel
from fastmm.engine.generation import scheduler
from fastmm.engine.generation.running_batch import RunningBatch
from fastmm.models.loading.source import Location, ModelSource
from fastmm.patches.offline.setup import read_rows_with_fastmm
from fastmm.training.memory.plan import plan
from fastmm.training.memory.shapes import Lengths, ModelSize, RunShape
from fastmm.utils import gpu, phases
from support import allocations
from support.gpu_mode import T4, scale_gradients
from support.shapes import QWEN3_5_2B, QWEN3_VL_8B, Shape, save_without_weights

PLAN_TOLERANCE = 0.15
AMPERE = gpu.Card("a stand-in for an A40", 8)
TOKENS_OF_A_PICTURE = 256  # at 512 px
TEMPLATE_TOKENS = 32  # room for the chat template, so that a prompt is no longer than asked
_PHASES = {
    phases.PREFILL: "sampling",
    phases.DECODE: "sampling",
    phases.REFERENCE: "reference",
    phases.POLICY: "policy",
    phases.BACKWARD: "policy",
    phases.OPTIMIZER: "optimizer",
}


@dataclass(frozen=True)
class Run:
    """A step has `prompts` groups, or in SFT and DPO that many times `group` rows."""

    shape: Shape
    card: float  # bytes
    prompt: int  # tokens, with those of the pictures
    completion: int
    pictures: int = 0
    group: int = 4
    prompts: int = 1
    batch: int = 4
    dtype: torch.dtype = torch.bfloat16
    method: str = "GRPO"
    loading: dict = field(default_factory=lambda: {"load_in_4bit": True})
    trains_encoder: bool = False
    settings: dict = field(default_factory=dict)
    steps: int = 2  # the optimizer has no states in the first

    @property
    def rows(self):
        return self.prompts * self.group

    def __str__(self):
        media = f" with {self.pictures} pictures" if self.pictures else ""
        sizes = f"{self.prompt} + {self.completion} tokens{media}, {self.rows} rows in batches of {self.batch}"
        return f"{self.method} of {self.shape.name}, {sizes}, {self.card / 1e9:g} GB"

    def config(self, folder):
        settings = {"per_device_train_batch_size": self.batch, "gradient_accumulation_steps": self.rows // self.batch}
        if self.method == "GRPO":
            settings |= {"num_generations": self.group, "max_completion_length": self.completion}
            settings["generation_kwargs"] = {"min_new_tokens": self.completion}
        else:
            settings["max_length"] = None
        on_gpu = torch.cuda.is_available()
        settings |= {"bf16": self.dtype == torch.bfloat16, "fp16": self.dtype == torch.float16, "use_cpu": not on_gpu}
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
        args = getattr(trl, f"{self.method}Config")(folder, max_steps=self.steps, **settings | quiet | self.settings)
        if self.method != "GRPO":
            read_rows_with_fastmm(args)  # as `fastmm train` does
        return args


def rows_of(tokens, gigabytes, dtype=torch.bfloat16):
    """Qwen3-VL-8B in 4 bits with G=4, on rows whose tokens are the text's, the pictures' or the completion's."""
    run = Run(QWEN3_VL_8B, gigabytes * 1e9, tokens - 512, 512, dtype=dtype, settings={"beta": 0.04})
    with_pictures = replace(run, pictures=run.prompt // (TOKENS_OF_A_PICTURE + 3))
    return {"text": run, "pictures": with_pictures, "completion": replace(run, prompt=512, completion=tokens - 512)}


# The settings of a user's report from an A40: a context of 55,000 tokens, of which 20,000 are the completion's.
A40_REPORT = Run(
    QWEN3_5_2B,
    48e9,
    35_000,
    20_000,
    pictures=2,
    batch=1,
    loading={"load_in_4bit": False},
    trains_encoder=True,
    settings={"beta": 0.04, "optim": "adamw_8bit", "loss_type": "vespo"},
)


def counted(run, folder):
    """Return each phase's peak on a hollow GPU, and under "host" the most that was offloaded."""
    if not Path(folder, "model.safetensors").exists():
        allocations.write_hollow_weights(save_without_weights(run.shape, folder), Path(folder))
    with allocations.hollow_gpu(run.card, T4 if run.dtype == torch.float16 else AMPERE) as counter:
        model, processor = load(run, folder)
        for tensor in (*model.parameters(), *model.buffers()):  # the loader maps some from their file
            counter.add(tensor)

        def take_peak():
            peak = counter.peak["device"]
            host.append(counter.peak["host"])
            counter.reset()
            return peak

        host = []
        peaks, _ = train(run, model, processor, take_peak)
    return {**peaks, "host": max(host)}


def planned(run, folder):
    """Return what the memory plan says of the same."""
    if not Path(folder, "config.json").exists():
        save_without_weights(run.shape, folder)
    model = ModelSize.of(ModelSource.find(Location(str(folder), {}), trust_remote_code=False))
    with tempfile.TemporaryDirectory() as output:
        shape = RunShape.of(run.config(output), run.loading, {"finetune_vision_layers": run.trains_encoder}, None)
    shape = replace(shape, is_first_step=run.steps == 1)
    media = run.pictures * TOKENS_OF_A_PICTURE
    found = plan(model, shape, Lengths(run.prompt - media, media, run.completion), run.card, run.dtype)
    return {**found.phases, "host": found.host}


def load(run, folder):
    length = run.prompt + run.completion + TEMPLATE_TOKENS
    model, processor = FastModel.from_pretrained(folder, max_seq_length=length, dtype=run.dtype, **run.loading)
    if not run.loading.get("full_finetuning"):
        model = FastModel.get_peft_model(model, r=16, finetune_vision_layers=run.trains_encoder)
    return model, processor


def train(run, model, processor, take_peak, skips_tokens=True):
    """Return each phase's peak, and the trainer. `take_peak` gives the most bytes since it was last called."""
    rewards = {"reward_funcs": _reward} if run.method == "GRPO" else {}
    peaks, running, own = Counter(), [None], phases.PhaseTracker.running

    @contextmanager
    def measured(tracker, phase):
        peaks[running[-1]] = max(peaks[running[-1]], take_peak())
        running.append(_PHASES.get(phase))
        with own(tracker, phase):
            yield
        peaks[running[-1]] = max(peaks[running[-1]], take_peak())
        running.pop()

    with tempfile.TemporaryDirectory() as folder:
        trainer = getattr(trl, f"{run.method}Trainer")(
            model=model, args=run.config(folder), train_dataset=_rows(run), processing_class=processor, **rewards
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if run.dtype == torch.float16 and not torch.cuda.is_available():
            scale_gradients(trainer)
        with patch.object(phases.PhaseTracker, "running", measured), _skipping_tokens(skips_tokens):
            trainer.train()
    assert trainer.fastmm.policy.path == "shared"
    del peaks[None]
    return dict(peaks), trainer


@contextmanager
def _skipping_tokens(is_on):
    """Decode one token in 256, and make the others up. The cache grows as it would, and a step's memory is the same."""
    random, decode = np.random.default_rng(0), RunningBatch.decode

    def decode_one(batch, steps):
        decode(batch, 1)
        tokens = random.integers(40, 100, (steps, len(batch.sequences))).tolist()
        return [[([token], -1.0, 1.0) for token in step] for step in tokens]

    with (
        patch.object(RunningBatch, "decode", decode_one if is_on else decode),
        patch.object(scheduler, "GPU_SYNC_INTERVAL", 256 if is_on else scheduler.GPU_SYNC_INTERVAL),
    ):
        yield


def _reward(completions, **_):
    return list(map(float, range(len(completions))))


def _rows(run):
    """The tests' tokenizer has a token for each letter."""
    random, rows = np.random.default_rng(0), []

    def letters(count):
        return "".join(random.choice(list("abcdefgh"), max(1, count)))

    for _ in range(run.steps * (run.prompts if run.method == "GRPO" else run.rows)):
        text = letters(
            run.prompt
            - TEMPLATE_TOKENS
            - run.pictures * (TOKENS_OF_A_PICTURE + (6 if run.shape.family == "gemma3" else 2))
        )
        rows.append({"prompt": [{"role": "user", "content": text}]})
        if run.pictures:
            colours = random.integers(0, 256, (run.pictures, 3)).tolist()
            rows[-1]["images"] = [Image.new("RGB", (512, 512), tuple(colour)) for colour in colours]
        for column in {"SFT": ["completion"], "DPO": ["chosen", "rejected"]}.get(run.method, []):
            rows[-1][column] = [{"role": "assistant", "content": letters(run.completion)}]
    return Dataset.from_list(rows)
