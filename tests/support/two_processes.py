"""Three steps on fixed completions, in one process or under torchrun. With two, the second holds only text rows.

python -m support.two_processes CHECKPOINT OUTPUT
"""

import os
import sys

import torch

from support import oracle
from support.data import image_rows
from support.runs import load, make_trainer, nudge, trainable


def rollout(prompts, trainer):
    ids = [oracle.encode(trainer.processing_class, prompt)["input_ids"][0].tolist() for prompt in prompts]
    completions = [[len(row) % 200, 3 + at % 4, 9][: 1 + at % 4] for at, row in enumerate(ids)]
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}


def run(folder, processes):
    model, processor = load(folder)
    nudge(model, 0)
    rows = image_rows(2, 0, 1, 0, 3, 0)[0]
    for row in rows[1::2]:
        row["prompt"][0]["content"] = [{"type": "text", "text": row["prompt"][0]["content"]}]
    settings = {"max_steps": 3, "learning_rate": 0.1, "beta": 0.1, "use_cpu": True}
    trainer = make_trainer(
        model, processor, rows, gradient_accumulation_steps=4 // processes, extra={"rollout_func": rollout}, **settings
    )
    before = trainable(model)
    trainer.train()
    assert trainer.fastmm.policy.path == "shared" and trainer.accelerator.num_processes == processes
    return {name: weight - before[name] for name, weight in trainable(model).items()}


if __name__ == "__main__":
    torch.save(run(sys.argv[1], 2), f"{sys.argv[2]}/{os.environ['RANK']}.pt")
