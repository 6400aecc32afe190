"""A small project for `fastmm train` in several processes, and the command as a user starts it."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from safetensors.torch import load_file

from support.data import picture

REWARD = "def varied(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
_COMMON = "--model model --data rows.jsonl --load_in_16bit --target_modules v_proj --max_completion_length 2"
_PLAIN = "--lr_scheduler_type constant --warmup_steps 0 --disable_tqdm true"
_STEP = {
    "grpo": "--reward mine.py:varied --num_generations 2 --per_device_train_batch_size 2",
    "sft": "--method sft --per_device_train_batch_size 1",
}


def write_project(folder, model, rows=12):
    shutil.copytree(model, folder / "model")
    lines = []
    for number in range(rows):
        picture(number).save(folder / f"{number}.png")
        ask = [{"role": "user", "content": f"Is it {number}?"}]
        lines.append(json.dumps({"prompt": ask, "image": f"{number}.png", "answer": "yes" * (1 + number % 3)}))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    (folder / "mine.py").write_text(REWARD)
    return folder


def train_words(method, flags):
    return f"train {_COMMON} {_STEP[method]} {_PLAIN} {flags}".split()


def weights(folder):
    return load_file(Path(folder, "adapter_model.safetensors"))


class Started(psutil.Popen):
    """A command whose two streams go to one file."""

    def __init__(self, command, folder, log):
        self.log = log
        with log.open("w") as file:
            super().__init__(command, cwd=folder, stdout=file, stderr=subprocess.STDOUT)

    @property
    def printed(self):
        return self.log.read_text()

    def wait_for(self, file):
        deadline = time.monotonic() + 300
        while not file.exists():
            assert self.poll() is None and time.monotonic() < deadline, self.printed
            time.sleep(0.01)

    def workers(self):
        """The processes that it has launched, in their order."""
        launched = [child for child in self.children() if "RANK" in child.environ()]
        return sorted(launched, key=lambda child: child.environ()["RANK"])

    def finished(self, status=0):
        assert self.wait(600) == status, self.printed
        return self.printed


@contextmanager
def started(words, folder, launcher=(sys.executable,)):
    """`python -m fastmm WORDS`. Whatever is left of it is killed afterwards."""
    command = Started([*launcher, "-m", "fastmm", *words], folder, folder / f"printed-{time.time_ns()}.txt")
    try:
        yield command
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*command.children(recursive=True), command]:
                process.kill()


def printed_by(words, folder, status=0, **options):
    with started(words, folder, **options) as command:
        return command.finished(status)
