"""The workloads of a GRPO step: their settings, their rows and their reward."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import PreTrainedTokenizerBase, ProcessorMixin

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase
Conversation: TypeAlias = list[dict[str, str]]

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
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
