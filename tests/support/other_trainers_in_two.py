"""Two steps of each trainer besides GRPO, in one process or under torchrun.

python -m support.other_trainers_in_two CHECKPOINT OUTPUT
"""

import os
import sys

import torch

from support.data import image_rows
from support.runs import load, nudge
from support.trainers import METHODS, answered, make_trainer
from support.two_processes import train_on_scripted_completions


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
    return train_on_scripted_completions(trainer, model, processes)


if __name__ == "__main__":
    torch.save({method: run(method, sys.argv[1], 2) for method in METHODS}, f"{sys.argv[2]}/{os.environ['RANK']}.pt")
