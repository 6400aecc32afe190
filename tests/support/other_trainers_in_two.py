"""Two steps of each trainer besides GRPO, in one process or under torchrun.

python -m support.other_trainers_in_two CHECKPOINT OUTPUT
"""

import os
import sys

import torch

from fastmm.engine.types import Completion
from support.data import image_rows
from support.runs import load, nudge, trainable
from support.trainers import METHODS, answered, make_trainer


def run(method, folder, processes):
    """In SFT, DPO and KTO the second process holds only text, and the first has one picture in two batches."""
    model, processor = load(folder)
    nudge(model, 0)
    rows = image_rows(2, 1, 0, 0, 3, 1, 0, 0)[0]
    rows[4] = {**rows[4], "images": rows[0]["images"]}
    steps = (12 if method == "rloo" else 4) // processes
    settings = {"learning_rate": 0.1, "use_cpu": True, "gradient_accumulation_steps": steps}
    if method == "kto":  # its KL term is a mean over the processes, and so depends on their number
        settings["loss_type"] = "apo_zero_unpaired"
    trainer = make_trainer(method, model, processor, answered(method, rows), folder=folder, **settings)
    nudge(model, 1, size=0.02)
    engine, own = trainer.fastmm.policy.engine, trainer.fastmm.policy.engine.generate

    def scripted(prompts, *args):
        own(prompts, *args)
        places = enumerate(prompts, trainer.accelerator.process_index * len(prompts))
        return [Completion([len(prompt) % 200, 3 + at, 9][: 1 + at % 3], None) for at, prompt in places]

    engine.generate = scripted
    before = trainable(model)
    trainer.train()
    assert engine.path == "shared" and trainer.accelerator.num_processes == processes
    return {name: weight - before[name] for name, weight in trainable(model).items()}


if __name__ == "__main__":
    torch.save({method: run(method, sys.argv[1], 2) for method in METHODS}, f"{sys.argv[2]}/{os.environ['RANK']}.pt")
