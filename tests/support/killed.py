"""A run in two processes, of which one is killed."""

import ctypes
import os
import signal
import time

from transformers import TrainerCallback

from fastmm.patches.trainer.recovery import peers
from support.data import image_rows
from support.runs import load, make_trainer, trainable


class Kill(TrainerCallback):
    """Kills the process `victim` in the third step, or while that step's checkpoint is written."""

    def __init__(self, victim, other):
        self.victim, self.other = victim, other

    def on_substep_end(self, args, state, *_, **__):
        if state.global_step == 2 and self.other != "saves":
            self.strike()

    def resume_from(self, checkpoint):
        pass

    def write_to(self, checkpoint):
        if checkpoint.name == "checkpoint-3" and self.other == "saves":
            self.strike()

    def strike(self):
        if int(os.environ["RANK"]) == self.victim:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.other == "is busy":  # as in a long generation, where no collective would tell it
            time.sleep(600)
        if self.other == "is stuck":  # as in a collective over NCCL, where Python handles no signal
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.CDLL(None).sleep(600)


def train(folder, output, kill=None, resume=None, is_far=False):
    """Four steps. With `is_far`, each process takes the other for one on another machine."""
    if is_far:
        peers.socket.gethostname = lambda: f"machine {os.environ['RANK']}"
    if is_far or (kill and kill.other == "is stuck"):
        peers.SILENCE_SECONDS, peers.DEADLINE_SECONDS = 4, 12
    settings = {"max_steps": 4, "learning_rate": 0.1, "max_completion_length": 2, "optim": "adamw_torch"}
    settings |= {"save_strategy": "steps", "save_steps": 1, "use_cpu": True, "output_dir": str(output)}
    model, processor = load(folder, target_modules=["v_proj"])
    extra = {"callbacks": [kill] if kill else []}
    trainer = make_trainer(model, processor, image_rows(1, 0)[0], extra=extra, **settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainable(model)
