"""Whole GRPO steps, fastmm beside stock TRL.

    python benchmarks/step.py [WORKLOAD ...] [--steps N] [--chart FILE.png]

Each side runs in its own process, with the same weights, dtype, adapter, rows and forced completion length. Every
prompt is new and rewards differ within each group. The first step is reported apart, since it holds one-off work.
It includes building the trainer. The side "release" is fastmm's latest release, from this repository's history.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
import transformers
import turns
from measure import DEVICE, cap_gpu_memory, in_own_process, machine, peak_bytes, peak_reserved_bytes, synchronize, table
from phases import PHASES, StepResult, StockPhaseTimer, draw
from PIL import Image, ImageOps
from profiles import StepProfiler
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from zoom_tool import Zoom, force_calls, let_stock_run

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase
Conversation: TypeAlias = list[dict[str, str]]

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDES = ("stock", "fastmm")
RANK = 16
RELEASE = "ed22be7"
QUESTIONS = (
    "Describe what differs between the pictures.",
    "Which colour is the most common?",
    "Is it day?",
    "How many?",
)


@dataclass(frozen=True)
class Workload:
    """The model, the rows and the settings of one benchmark."""

    model: str = SMOLVLM
    images: int = 2
    image_side: int = 384
    group: int = 8
    batch: int = 2
    new_tokens: int = 32
    beta: float = 0.04
    train_encoder: bool = False
    four_bit: bool = False
    dtype: torch.dtype = torch.float32
    prompt_tokens: int = 0  # of text, for a workload without images
    questions: int = 1  # the prompts of a step, which have the same images
    calls: int = 0  # of a tool that returns a crop, in each row. `new_tokens` is then for each turn.
    natural: bool = False  # rows stop by themselves, rewards may be equal, and each row comes twice
    settings: Mapping[str, Any] = field(default_factory=dict)  # further arguments of GRPOConfig
    memory_cap: int | None = None  # bytes of GPU memory


WORKLOADS = {
    "perception": Workload(),
    "tower": Workload(group=4, batch=1, train_encoder=True),
    "reasoning": Workload(images=1, new_tokens=256, beta=0.0),
    "text": Workload(SMOLLM, images=0, prompt_tokens=500, new_tokens=128, beta=0.0),
    "zoom": Workload(calls=2, beta=0.0),
    "questions": Workload(images=1, questions=4, group=4, new_tokens=16, train_encoder=True),
    "questions-frozen": Workload(images=1, questions=4, group=4, new_tokens=16),
    "perception-4bit": Workload(four_bit=True),
    "natural": Workload(images=1, beta=0.0, natural=True),
}


@dataclass(frozen=True)
class SavedAdapter:
    """What every side loads: an adapter, and the quantisation of the model under it."""

    folder: Path
    targets: list[str]  # the full names of the layers that it adapts
    quantization: dict[str, Any] | None


class Stopwatch(transformers.TrainerCallback):
    """Times each step from the end of the one before, so that loading the data counts, and the first from now.

    On a shared card, it waits to have the card alone before the last of `steps`, and keeps it from then on.
    """

    def __init__(self, steps: int = 0) -> None:
        self.step_seconds: list[float] = []
        self.peaks: list[tuple[int, int]] = []  # the bytes allocated and reserved, up to the end of each step
        self._steps = steps
        self._start = time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        synchronize()
        self.step_seconds.append(time.perf_counter() - self._start)
        self.peaks.append((peak_bytes(), peak_reserved_bytes()))
        if len(self.step_seconds) == self._steps - 1:
            turns.take()
        self._start = time.perf_counter()


class TokenCounter(transformers.TrainerCallback):
    """Counts the tokens that the model embeds in the latest step, and the fewest that a step of one prompt needs."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        self.read = self.least = 0
        model.get_input_embeddings().register_forward_pre_hook(self._count)

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self.read = self.least = 0

    def reward(self, completion_ids: list[list[int]], **columns: Any) -> list[float]:
        self.least += 2 * sum(map(len, completion_ids))  # once to sample, and once to score
        return reward(**columns)

    def _count(self, module: torch.nn.Module, args: tuple[torch.Tensor]) -> None:
        if not self.read:
            self.least += 2 * args[0].shape[1]  # the prompt
        self.read += args[0].numel()


def make_rows(workload: Workload, count: int, processor: Processor) -> list[dict[str, Any]]:
    if workload.natural:
        return [digit_row(number) for number in range((count + 1) // 2)]
    random = np.random.default_rng(0)
    rows = []
    for _ in range(count):
        if workload.images:
            rows += noise_rows(workload, random)
        else:
            rows.append({"prompt": text_prompt(workload.prompt_tokens, processor, random)})
    return rows


def noise_rows(workload: Workload, random: np.random.Generator) -> list[dict[str, Any]]:
    shape = (workload.image_side, workload.image_side, 3)
    images = [Image.fromarray(random.integers(0, 256, shape, np.uint8)) for _ in range(workload.images)]
    questions = QUESTIONS[: workload.questions]
    return [{"prompt": [{"role": "user", "content": question}], "images": images} for question in questions]


def text_prompt(tokens: int, tokenizer: PreTrainedTokenizerBase, random: np.random.Generator) -> Conversation:
    """A prompt of exactly that many tokens, with the chat template. Each word is one token."""
    start = "Go on:"
    templated = tokenizer.apply_chat_template(
        [{"role": "user", "content": start}], add_generation_prompt=True, tokenize=False
    )
    missing = tokens - len(tokenizer(templated)["input_ids"])
    words = random.choice([" the", " cat", " dog", " ran", " and", " sat"], missing)
    return [{"role": "user", "content": start + "".join(words)}]


def digit_row(number: int) -> dict[str, Any]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    ink = Image.fromarray(np.uint8(255 - digits.images[number] * 255 / 16))
    picture = ImageOps.expand(ink.resize((64, 64)), border=64, fill=255).convert("RGB")
    question = [{"role": "user", "content": "Which digit is this?"}]
    return {"prompt": question, "images": [picture], "answer": str(digits.target[number])}


def reward(completions: list[Conversation], answer: list[str] | None = None, **_: object) -> list[float]:
    """Whether the reply holds the answer. Rows without an answer all get different rewards."""
    if answer is None:
        return list(map(float, range(len(completions))))
    return [float(right in reply[0]["content"]) for reply, right in zip(completions, answer, strict=True)]


def save_adapter(workload: Workload, folder: Path) -> SavedAdapter:
    """Save a new adapter on the layers that fastmm chooses. The model's own weights are not read."""
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer

    from fastmm import FastModel
    from fastmm.models.loading.quantization import choose_quantization
    from fastmm.models.loading.source import Location, ModelSource

    checkpoint = ModelSource.find(Location(workload.model, {}), trust_remote_code=False)
    model = FastModel.get_peft_model(checkpoint.skeleton(), r=RANK, finetune_vision_layers=workload.train_encoder)
    torch.manual_seed(0)
    targets = []
    for name, layer in model.get_base_model().named_modules():
        if isinstance(layer, LoraLayer):
            layer.lora_A.to_empty(device="cpu")
            layer.lora_B.to_empty(device="cpu")
            layer.reset_lora_parameters("default", init_lora_weights=True)
            targets.append(name)
    PeftModel.save_pretrained(model, folder, save_embedding_layers=False)  # fastmm's own method needs a loaded model
    quantization = choose_quantization(checkpoint, None, 4 if workload.four_bit else None, workload.dtype)
    return SavedAdapter(folder, targets, quantization.to_dict() if quantization else None)


def load_fastmm(workload: Workload, adapter: SavedAdapter) -> tuple[torch.nn.Module, Processor]:
    from fastmm import FastModel

    return FastModel.from_pretrained(adapter.folder, dtype=workload.dtype, load_in_4bit=workload.four_bit)


def load_stock(workload: Workload, adapter: SavedAdapter) -> tuple[torch.nn.Module, Processor]:
    from peft import PeftModel

    options = {"dtype": workload.dtype, "device_map": DEVICE}
    if adapter.quantization:
        options["quantization_config"] = transformers.BitsAndBytesConfig.from_dict(adapter.quantization)
    auto_class = transformers.AutoModelForImageTextToText if workload.images else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(workload.model, **options)
    for module in model.modules():
        vars(module)["support_avx512bf16_for_cpu"] = False  # or, on such a CPU, its 4-bit gradients would be wrong
    processor = transformers.AutoProcessor.from_pretrained(workload.model, padding_side="left")
    sys.modules["torchao"] = None  # type: ignore[assignment]  # hidden: PEFT refuses to add LoRA beside Colab's old one
    return PeftModel.from_pretrained(model, adapter.folder, is_trainable=True), processor


def load_unsloth(workload: Workload, adapter: SavedAdapter) -> tuple[torch.nn.Module, Processor]:
    """Load as Unsloth's vision notebooks do. The process must have imported unsloth before transformers."""
    from peft import load_peft_weights, set_peft_model_state_dict
    from peft.tuners.lora import LoraLayer
    from unsloth import FastVisionModel

    model, processor = FastVisionModel.from_pretrained(
        workload.model, dtype=workload.dtype, load_in_4bit=workload.four_bit, use_gradient_checkpointing="unsloth"
    )
    if adapter.quantization:
        check_quantized_layers(model, adapter.quantization["llm_int8_skip_modules"])
    model = FastVisionModel.get_peft_model(
        model, r=RANK, lora_alpha=RANK, target_modules=adapter.targets, use_gradient_checkpointing="unsloth"
    )
    adapted = {name for name, layer in model.get_base_model().named_modules() if isinstance(layer, LoraLayer)}
    assert adapted == set(adapter.targets), f"LoRA differs from fastmm's in {sorted(adapted ^ set(adapter.targets))}"
    set_peft_model_state_dict(model, load_peft_weights(str(adapter.folder), device="cpu"))
    return model, processor


def check_quantized_layers(model: torch.nn.Module, skipped: Sequence[str]) -> None:
    """Assert that the 4-bit layers are exactly the linear layers outside the modules that fastmm skips."""
    from bitsandbytes.nn import Linear4bit

    prefixes = tuple(f"{name}." for name in skipped)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            is_skipped = f"{name}.".startswith(prefixes)
            assert isinstance(layer, Linear4bit) != is_skipped, f"{name} is not quantised as on fastmm's side"


LOADERS = {"fastmm": load_fastmm, "release": load_fastmm, "stock": load_stock, "unsloth": load_unsloth}


def compare(workload: Workload, steps: int, sides: Sequence[str] = SIDES) -> dict[str, StepResult]:
    """Train each side for `1 + steps` steps, in a process of its own."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        adapter = in_own_process(save_adapter, workload, Path(folder))
        for side in sides:
            results[side] = in_own_process(train, side, workload, adapter, steps)
    return results


def check_out(commit: str, folder: Path) -> str:
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return str(folder)


def train(
    side: str,
    workload: Workload,
    adapter: SavedAdapter,
    steps: int,
    profile: Path | None = None,
    callbacks: Sequence[transformers.TrainerCallback] = (),
) -> StepResult:
    """Train one side for `1 + steps` steps. With `profile`, further untimed steps are profiled into that file."""
    if workload.memory_cap:
        cap_gpu_memory(workload.memory_cap)
    release_source = adapter.folder / "source"
    if side == "release":
        sys.path.insert(0, check_out(RELEASE, release_source))
    model, processor = LOADERS[side](workload, adapter)
    if workload.images:
        processor.image_processor.do_image_splitting = False
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    settings: dict[str, Any] = {"max_completion_length": workload.new_tokens, **workload.settings}
    generation: dict[str, Any] = {} if workload.natural else {"min_new_tokens": workload.new_tokens}
    if side == "unsloth":  # its TRL lets random weights sample these, which scoring would then take for an image
        generation["suppress_tokens"] = [processor.image_token_id, processor.video_token_id]
    all_steps = 1 + steps + (StepProfiler.STEPS if profile else 0)
    environment = {}
    if workload.calls:
        force_calls(processor, workload.images)
        if side == "stock":
            let_stock_run(model, processor, workload.group)
        environment["environment_factory"] = Zoom
        generation["max_new_tokens"] = workload.new_tokens
        settings.update(max_completion_length=512, max_tool_calling_iterations=workload.calls)
    args = GRPOConfig(
        str(adapter.folder / side),
        max_steps=all_steps,
        num_generations=workload.group,
        per_device_train_batch_size=workload.batch,
        gradient_accumulation_steps=workload.questions * workload.group // workload.batch,
        shuffle_dataset=workload.questions == 1,
        generation_kwargs=generation,
        beta=workload.beta,
        bf16=workload.dtype == torch.bfloat16,
        fp16=workload.dtype == torch.float16,
        use_cpu=DEVICE == "cpu",
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        **settings,
    )
    data = Dataset.from_list(make_rows(workload, all_steps, processor))
    stopwatch = Stopwatch(1 + steps)
    # Only where it is reported, since its hook on the embeddings could break a peer's compiled graph.
    counter = TokenCounter(model) if workload.calls else None
    trainer = GRPOTrainer(
        model=model,
        reward_funcs=counter.reward if counter else reward,
        args=args,
        train_dataset=data,
        processing_class=processor,
        callbacks=[stopwatch, *filter(None, [counter]), *callbacks],
        **environment,
    )
    if side == "stock":
        trainer.add_callback(StockPhaseTimer(trainer))
    if profile:
        trainer.add_callback(StepProfiler(1 + steps, profile))
    trainer.train()

    is_ours = side in ("fastmm", "release")
    assert ("fastmm" in sys.modules) == is_ours, "only fastmm's side may import it"
    assert not is_ours or trainer.fastmm.policy.path == "shared", "fastmm fell back to transformers"
    if side == "release":
        imported = Path(sys.modules["fastmm"].__file__ or "")
        assert imported.is_relative_to(release_source), f"{imported} was imported, and not the release"
    if side == "unsloth":
        assert type(trainer).__name__ == "UnslothGRPOTrainer", "Unsloth did not replace TRL's trainer"
    result = summarize(workload, stopwatch, trainer.state.log_history[: 1 + steps])
    if counter:
        print(
            f"{side}: {counter.read} tokens went through the model, {counter.read / counter.least:.2f} times the least"
        )
    return result


def summarize(workload: Workload, stopwatch: Stopwatch, logs: Sequence[Mapping[str, float]]) -> StepResult:
    """The figures of the steps that `logs` covers."""
    if not workload.natural:
        for log in logs:
            assert log["completions/min_length"] == (1 + workload.calls) * workload.new_tokens, (
                "a completion ended early"
            )
            assert log["grad_norm"] != 0, "a step had no gradient"
    first, *later = stopwatch.step_seconds[: len(logs)]
    peak, peak_reserved = stopwatch.peaks[len(logs) - 1]
    average = statistics.mean if workload.natural else statistics.median
    phases = {}
    timed_logs = logs[-1:] if turns.LOCK in os.environ else logs[1:]
    for name in PHASES:
        phases[name] = statistics.mean(log.get(f"seconds/{name}", 0) for log in timed_logs)
    return StepResult(
        first=first,
        later=later,
        step=average(later),
        peak=peak,
        peak_reserved=peak_reserved,
        phases=phases,
        zero_variance_share=statistics.mean(log["frac_reward_zero_std"] for log in logs[1:]),
        tokens=statistics.mean(log["completions/mean_length"] for log in logs[1:]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS)[:4], help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, help="timed steps after the first")
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=(*SIDES, "release"))
    parser.add_argument("--chart", type=Path, help="draw the phases into this file")
    options = parser.parse_args()
    lines, results = [], {}
    for name in options.workloads:
        results[name] = compare(WORKLOADS[name], options.steps, options.sides)
        print(json.dumps({name: results[name]}, default=asdict), file=sys.stderr)
        baseline = results[name][options.sides[0]]
        for side, result in results[name].items():
            first = f"{result.first:.1f} s", f"{baseline.first / result.first:.1f}x"
            later = f"{result.step:.1f} s", f"{baseline.step / result.step:.1f}x"
            lines.append((name, side, *first, *later, f"{result.peak / 1e9:.2f} GB"))
    header = ("Workload", "Side", "First step", "Speed", "Later step", "Speed", "Peak memory")
    print(machine(), table(header, lines), sep="\n\n")
    if options.chart:
        draw(results, machine(), options.chart)


if __name__ == "__main__":
    main()
