"""Teach SmolVLM to say which digit is in the first or the second of two pictures, with GRPO.

The pictures are scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak, 1998).
"""

import random
import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from peft import PeftModel
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from tqdm.auto import tqdm
from transformers import ProcessorMixin
from trl import GRPOConfig, GRPOTrainer

from fastmm import FastVisionModel

OUTPUT = Path("outputs/digits")
SEED = 0
STEPS, PROMPTS_PER_STEP, GROUP, HELD_OUT = 50, 4, 16, 60
TRAIN_PICTURES = 1400  # the others are held out
ANSWER_TOKENS = 2  # a space and a digit

digits = load_digits()


def picture(number: int) -> Image.Image:
    """With a white margin: the model can hardly read a digit that fills the frame."""
    ink = Image.fromarray(np.uint8(255 - digits.images[number] * 255 / 16))
    return ImageOps.expand(ink.resize((64, 64)), border=64, fill=255)


def make_row(pair: list[int], asked: int) -> dict[str, Any]:
    question = f"Which digit is in the {('first', 'second')[asked]} image? Answer with one digit."
    prompt = [{"role": "user", "content": question}]
    return {"prompt": prompt, "images": [picture(i) for i in pair], "answer": str(digits.target[pair[asked]])}


def is_right(text: str, answer: str) -> bool:
    return re.findall(r"\d", text) == [answer]


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """The reward: 1 for a reply that holds the right digit and no other."""
    return [float(is_right(reply[0]["content"], right)) for reply, right in zip(completions, answer, strict=True)]


def accuracy(model: PeftModel, processor: ProcessorMixin, rows: list[dict[str, Any]]) -> float:
    """The share of rows that greedy decoding gets right."""
    FastVisionModel.for_inference(model)
    right = 0
    for row in tqdm(rows, desc="held-out rows"):
        content = [{"type": "image", "image": picture} for picture in row["images"]]
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": row["prompt"][0]["content"]}]}]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.device)
        tokens = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)[0]
        right += is_right(processor.decode(tokens[inputs["input_ids"].shape[1] :]), row["answer"])
    return right / len(rows)


random.seed(SEED)
train_rows = []
for _ in range(STEPS * PROMPTS_PER_STEP // 2):
    # Each pair is asked both questions. The frozen vision encoder runs on it only the first time.
    pair = random.sample(range(TRAIN_PICTURES), 2)
    train_rows += [make_row(pair, asked=0), make_row(pair, asked=1)]
held_out = []
for number in range(HELD_OUT):
    pair = random.sample(range(TRAIN_PICTURES, len(digits.images)), 2)
    held_out.append(make_row(pair, asked=number % 2))

model, processor = FastVisionModel.from_pretrained(
    "HuggingFaceTB/SmolVLM-256M-Instruct", load_in_4bit=False, use_gradient_checkpointing=False
)
# Each picture is one tile of 384 px, which is 36 tokens.
processor.image_processor.do_image_splitting = False
processor.image_processor.size = processor.image_processor.max_image_size = {"longest_edge": 384}
processor.image_seq_len = 36
model = FastVisionModel.get_peft_model(model, r=16, finetune_vision_layers=False, random_state=SEED)
before = accuracy(model, processor, held_out)
print(f"Held-out accuracy before: {before:.0%}")

args = GRPOConfig(
    str(OUTPUT),
    max_steps=STEPS,
    # Large groups, several prompts in a step and a high temperature keep the policy from settling on wrong answers.
    num_generations=GROUP,
    per_device_train_batch_size=GROUP * PROMPTS_PER_STEP,
    temperature=1.5,
    max_completion_length=ANSWER_TOKENS,
    generation_kwargs={"min_new_tokens": ANSWER_TOKENS},
    learning_rate=3e-4,
    warmup_steps=4,
    seed=SEED,
    logging_steps=5,
    save_strategy="no",
    report_to="none",
)
trainer = GRPOTrainer(
    model=model, processing_class=processor, reward_funcs=correct, args=args, train_dataset=train_rows
)
trainer.train()
trainer.save_model(str(OUTPUT / "adapter"))

steps, rewards = [], []
for log in trainer.state.log_history:
    if "reward" in log:
        steps.append(log["step"])
        rewards.append(log["reward"])
plt.plot(steps, rewards, marker="o")
plt.gca().set(
    xlabel="step", ylabel="mean training reward", ylim=(0, 1), title="Which digit is in the first/second image?"
)
plt.savefig(OUTPUT / "reward.png")

after = accuracy(model, processor, held_out)
print(f"Held-out accuracy on {HELD_OUT} rows: {before:.0%} before, {after:.0%} after")
print(f"The adapter is in {OUTPUT / 'adapter'}, and the reward plot is {OUTPUT / 'reward.png'}")
