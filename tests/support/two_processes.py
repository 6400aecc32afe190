"""Three steps on fixed completions, in one process or under torchrun. There, a run is also stopped and resumed.

python -m support.two_processes CHECKPOINT OUTPUT
"""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from fastmm.engine.types import Completion
from fastmm.report import run_log
from fastmm.utils.logging import warn_once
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
    return train_on_scripted_completions(trainer, model, processes)


def train_on_scripted_completions(trainer, model, processes):
    """Return the change in the weights. Each row's completion is the same, whichever process samples it."""
    engine, own = trainer.fastmm.policy.engine, trainer.fastmm.policy.engine.generate

    def scripted(prompts, *args):
        own(prompts, *args)
        rows = enumerate(prompts, trainer.accelerator.process_index * len(prompts))
        return [Completion([len(prompt) % 200, 3 + at, 9][: 1 + at % 3], None) for at, prompt in rows]

    engine.generate = scripted
    before = trainable(model)
    trainer.train()
    assert engine.path == "shared" and trainer.accelerator.num_processes == processes
    return {name: weight - before[name] for name, weight in trainable(model).items()}


def resample(folder):
    """Groups that lie in both processes are replaced in both, and logged whole."""

    def reward(number, **_):  # only the rows from 2 on tell their completions apart
        return [float(row >= 2 and place % 2) for place, row in enumerate(number)]

    settings = {"dynamic_sample": True, "max_resample_times": 5, "log_completions": True, "num_completions_to_print": 0}
    settings |= {"num_generations": 4, "gradient_accumulation_steps": 1, "max_steps": 2, "use_cpu": True}
    trainer = make_trainer(*load(folder), image_rows(1, 0, 1, 0)[0], extra={"reward_funcs": reward}, **settings)
    trainer.train()
    assert [log["dynamic_sample/replaced_groups"] for log in trainer.state.log_history[:2]] == [1, 1]
    if trainer.args.process_index == 0:
        for entry in run_log.read(Path(trainer.args.output_dir)):
            (group,) = entry.groups
            assert group["row"] >= 2 and group["rewards"] == {"reward": [0, 1, 0, 1]} and all(group["advantages"])
    return trainable(trainer.model)


class StopButton(TrainerCallback):
    def on_substep_end(self, args, state, *_, **__):
        if state.global_step == 3:
            if args.process_index == 0:  # so that the other process is the one that saves
                torch.distributed.barrier()
            signal.raise_signal(signal.SIGINT)


def stop_and_resume(folder, output):
    """Partway through a rollout, and with each process's own random numbers."""

    def trainer(name, *callbacks):
        settings = {"max_steps": 5, "num_iterations": 2, "learning_rate": 0.1, "max_completion_length": 2}
        settings |= {"save_strategy": "steps", "save_steps": 2, "use_cpu": True, "output_dir": f"{output}/{name}"}
        model, processor = load(folder, use_gradient_checkpointing=False, target_modules=["v_proj"])
        return make_trainer(model, processor, image_rows(1, 0)[0], extra={"callbacks": list(callbacks)}, **settings)

    whole = trainer("whole")
    whole.train()
    stopped = trainer("stopped", StopButton)
    with pytest.raises(KeyboardInterrupt):
        stopped.train()
    if stopped.args.process_index == 1:
        torch.distributed.barrier()
    torch.distributed.barrier()
    resumed = trainer("stopped")
    resumed.train(resume_from_checkpoint=True)
    assert len(resumed.reward_funcs[0].seen) == 4  # one rollout, for the fifth step
    torch.testing.assert_close(trainable(resumed.model), trainable(whole.model), rtol=0, atol=0)


if __name__ == "__main__":
    sys.stderr = sys.stdout  # for the test to read
    rank = int(os.environ["RANK"])
    warn_once("A notice before they connect.")
    results = {name: run(sys.argv[1], 2, **case) for name, case in CASES.items()}
    results["resampled"] = resample(sys.argv[1])
    warn_once("A notice from both.")
    warn_once(f"A notice on one topic, with the number {rank}.", "topic")
    if rank == 1:
        warn_once("A notice from the second.")
    torch.save(results, f"{sys.argv[2]}/{rank}.pt")
    stop_and_resume(*sys.argv[1:])
