"""Teach SmolVLM to say which digit is in the first or the second of two pictures, with GRPO.

The pictures are scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak, 1998).
"""

import random
import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from tqdm.auto import tqdm
from trl import GRPOConfig, GRPOTrainer

from fastmm import FastVisionModel

OUTPUT = Path("outputs/digits")
STEPS, HELD_OUT = 60, 30

digits = load_digits()


def make_rows(pool: range, count: int) -> list[dict[str, Any]]:
    rows = []
    for number in range(count):
        pair, asked = random.sample(pool, 2), number % 2
        question = f"Which digit is in the {('first', 'second')[asked]} image? Answer with one digit."
        pictures = [Image.fromarray(np.uint8(255 - digits.images[i] * 255 / 16)).resize((64, 64)) for i in pair]
        answer = str(digits.target[pair[asked]])
        rows.append({"prompt": [{"role": "user", "content": question}], "images": pictures, "answer": answer})
    return rows


def is_right(text: str, answer: str) -> bool:
    return re.findall(r"\d", text) == [answer]


def correct(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [float(is_right(reply[0]["content"], right)) for reply, right in zip(completions, answer, strict=True)]


def accuracy(model: Any, processor: Any, rows: list[dict[str, Any]]) -> float:
    FastVisionModel.for_inference(model)
    right = 0
    for row in tqdm(rows, desc="held-out rows"):
        content = [{"type": "image", "image": picture} for picture in row["images"]]
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": row["prompt"][0]["content"]}]}]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.device)
        reply = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        right += is_right(processor.decode(reply, skip_special_tokens=True), row["answer"])
    return right / len(rows)


random.seed(0)
train_rows, held_out = make_rows(range(1400), STEPS), make_rows(range(1400, len(digits.images)), HELD_OUT)

model, processor = FastVisionModel.from_pretrained(
    "HuggingFaceTB/SmolVLM-256M-Instruct", load_in_4bit=False, use_gradient_checkpointing=False
)
processor.image_processor.do_image_splitting = False
model = FastVisionModel.get_peft_model(model, r=16, finetune_vision_layers=False)
before = accuracy(model, processor, held_out)
print(f"Held-out accuracy before: {before:.0%}")

args = GRPOConfig(
    str(OUTPUT),
    max_steps=STEPS,
    num_generations=8,
    per_device_train_batch_size=8,
    max_completion_length=4,
    learning_rate=3e-4,
    logging_steps=10,
    save_strategy="no",
    report_to="none",
)
trainer = GRPOTrainer(
    model=model, processing_class=processor, reward_funcs=correct, args=args, train_dataset=train_rows
)
trainer.train()
trainer.save_model(str(OUTPUT / "adapter"))

logs = [log for log in trainer.state.log_history if "reward" in log]
plt.plot([log["step"] for log in logs], [log["reward"] for log in logs], marker="o")
plt.gca().set(
    xlabel="step", ylabel="mean training reward", ylim=(0, 1), title="Which digit is in the first/second image?"
)
plt.savefig(OUTPUT / "reward.png")

print(f"Held-out accuracy on {HELD_OUT} rows: {before:.0%} before, {accuracy(model, processor, held_out):.0%} after")
print(f"The adapter is in {OUTPUT / 'adapter'}, and the reward plot is {OUTPUT / 'reward.png'}")
