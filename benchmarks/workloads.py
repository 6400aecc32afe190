"""The workloads of a training step: their settings, their rows and their reward."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import PreTrainedTokenizerBase, ProcessorMixin

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase
Conversation: TypeAlias = list[dict[str, str]]

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    method: str = "GRPO"  # the start of the names of TRL's trainer and config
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
    rows: int = 1  # in a step, with pictures of their own. Each is asked all the `questions`
    answer_tokens: tuple[int, int] = (10, 400)  # the given answers of a step are spread evenly over this range
    teacher: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # further arguments of the config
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

_ONE_IMAGE = Workload(images=1)
_RLOO = replace(_ONE_IMAGE, method="RLOO", beta=0.05)
_DPO = replace(_ONE_IMAGE, method="DPO", rows=4, answer_tokens=(16, 64))
_DISTILLATION = replace(_ONE_IMAGE, method="Distillation", rows=4, batch=4, new_tokens=64, teacher=SMOLVLM2)
_SFT = replace(_ONE_IMAGE, method="SFT", rows=8, batch=4)
_SHORT_TEXT: dict[str, Any] = {"model": SMOLLM, "images": 0, "prompt_tokens": 40}
OTHER_TRAINERS = {
    "rloo": _RLOO,
    "dpo": _DPO,
    "distillation": _DISTILLATION,
    "distillation-same-encoder": replace(_DISTILLATION, teacher=SMOLVLM),
    "sft": _SFT,
    "sft-questions": replace(_SFT, rows=2, questions=4),
    "kto": replace(_DPO, method="KTO"),
}
SMALL_AND_LARGE = {
    "rloo-small": replace(_RLOO, **_SHORT_TEXT, rows=4, group=2, batch=8, new_tokens=8),
    "rloo-large": replace(_RLOO, images=3, group=2, new_tokens=256),
    "dpo-small": replace(_DPO, **_SHORT_TEXT, rows=8, batch=8, answer_tokens=(2, 12)),
    "dpo-large": replace(_DPO, images=3, rows=1, batch=1, answer_tokens=(400, 700)),
    "distillation-small": replace(_DISTILLATION, **_SHORT_TEXT, rows=8, batch=8, new_tokens=8, teacher=SMOLLM),
    "distillation-large": replace(_DISTILLATION, images=3, rows=1, batch=1, new_tokens=192),
    "sft-small": replace(_SFT, rows=2, batch=2, answer_tokens=(2, 4)),
    "sft-large": replace(_SFT, images=2, rows=2, batch=2, answer_tokens=(400, 1200)),
}


def make_rows(workload: Workload, count: int, processor: Processor) -> list[dict[str, Any]]:
    """The rows of `count` steps."""
    if workload.natural:
        return [digit_row(number) for number in range((count + 1) // 2)]
    random = np.random.default_rng(0)
    rows = []
    for _ in range(count):
        of_step: list[dict[str, Any]] = []
        for _ in range(workload.rows):
            if workload.images:
                of_step += noise_rows(workload, random)
            else:
                of_step.append({"prompt": text_prompt(workload.prompt_tokens, processor, random)})
        rows += with_answers(workload, of_step, random)
    return rows


def with_answers(workload: Workload, rows: list[dict[str, Any]], random: np.random.Generator) -> list[dict[str, Any]]:
    """Give a step's rows the completions that their method is trained on."""
    columns = {"SFT": ["completion"], "KTO": ["completion"], "DPO": ["chosen", "rejected"]}.get(workload.method, [])
    if not columns:
        return rows
    lengths = random.permutation(np.linspace(*workload.answer_tokens, len(rows) * len(columns), dtype=int))
    answers = ([{"role": "assistant", "content": words(length, random).lstrip()}] for length in lengths)
    labels = [{"label": number % 2 == 0} if workload.method == "KTO" else {} for number in range(len(rows))]
    return [
        {**row, **label, **{name: next(answers) for name in columns}} for row, label in zip(rows, labels, strict=True)
    ]


def words(count: int, random: np.random.Generator) -> str:
    """Text in which each word is one token."""
    return "".join(random.choice([" the", " cat", " dog", " ran", " and", " sat"], count))


def noise_rows(workload: Workload, random: np.random.Generator) -> list[dict[str, Any]]:
    shape = (workload.image_side, workload.image_side, 3)
    images = [Image.fromarray(random.integers(0, 256, shape, np.uint8)) for _ in range(workload.images)]
    questions = QUESTIONS[: workload.questions]
    return [{"prompt": [{"role": "user", "content": question}], "images": images} for question in questions]


def text_prompt(tokens: int, tokenizer: PreTrainedTokenizerBase, random: np.random.Generator) -> Conversation:
    """A prompt of exactly that many tokens, with the chat template."""
    start = "Go on:"
    templated = tokenizer.apply_chat_template(
        [{"role": "user", "content": start}], add_generation_prompt=True, tokenize=False
    )
    missing = tokens - len(tokenizer(templated)["input_ids"])
    return [{"role": "user", "content": start + words(missing, random)}]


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
