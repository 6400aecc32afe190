"""Three steps on fixed completions, in one process or under torchrun.

python -m support.two_processes CHECKPOINT OUTPUT
"""

import os
import sys

import torch

from fastmm.engine.generation.sampler import Completion
from fastmm.notices import warn_once
from support.data import image_rows
from support.runs import load, make_trainer, nudge, trainable

# With two processes. In the first case the second process holds only text rows.
CASES = {"one holds only text": {"num_generations": 4}, "a group is split": {"num_generations": 8}}


def run(folder, processes, **case):
    model, processor = load(folder)
    nudge(model, 0)
    settings = {"max_steps": 3, "learning_rate": 0.1, "beta": 0.1, "use_cpu": True, **case}
    rows = image_rows(2, 0, 1, 0, 3, 0)[0]
    trainer = make_trainer(model, processor, rows, gradient_accumulation_steps=4 // processes, **settings)
    engine, own = trainer.fastmm.policy, trainer.fastmm.policy.generate

    def scripted(prompts, *args):
        own(prompts, *args)
        rows = enumerate(prompts, trainer.accelerator.process_index * len(prompts))
        return [Completion([len(prompt) % 200, 3 + at, 9][: 1 + at % 3], None) for at, prompt in rows]

    engine.generate = scripted
    before = trainable(model)
    trainer.train()
    assert engine.path == "shared" and trainer.accelerator.num_processes == processes
    return {name: weight - before[name] for name, weight in trainable(model).items()}


if __name__ == "__main__":
    sys.stderr = sys.stdout  # for the test to read
    rank = int(os.environ["RANK"])
    warn_once("A notice before they connect.")
    results = {name: run(sys.argv[1], 2, **case) for name, case in CASES.items()}
    warn_once("A notice from both.")
    warn_once(f"A notice on one topic, with the number {rank}.", "topic")
    if rank == 1:
        warn_once("A notice from the second.")
    torch.save(results, f"{sys.argv[2]}/{rank}.pt")
