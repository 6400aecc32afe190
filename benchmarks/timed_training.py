"""Training one side of a comparison on a workload, and timing its steps.

The side "release" runs an earlier commit of fastmm, so this file uses only fastmm's public names and its log.
"""

import logging
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import trainer_settings
import transformers
import turns
from loaders import LOADERS, SavedAdapter
from measure import DEVICE, cap_gpu_memory, peak_bytes, peak_reserved_bytes, synchronize
from phases import PHASES, StepResult, StockPhaseTimer
from profiles import StepProfiler
from workloads import Workload, make_rows, reward

RELEASE, RELEASE_TRL = "ed22be7", "1.20.0"  # the commit, and the newest TRL that it accepts
ROOT = Path(__file__).parents[1]


class Stopwatch(transformers.TrainerCallback):
    """Times each step from the end of the one before, so that loading the data counts, and the first from now.

    On a shared card, it waits to have the card alone before the last of `steps`, and keeps it from then on.
    """

    def __init__(self, steps: int = 0) -> None:
        self.step_seconds: list[float] = []
        self.peaks: list[tuple[int, int]] = []  # the bytes allocated and reserved, up to the end of each step
        self._steps = steps
        self._start = time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        synchronize()
        self.step_seconds.append(time.perf_counter() - self._start)
        self.peaks.append((peak_bytes(), peak_reserved_bytes()))
        if len(self.step_seconds) == self._steps - 1:
            turns.take()
        self._start = time.perf_counter()


class TokenCounter(transformers.TrainerCallback):
    """Counts the tokens that the model embeds in the latest step, and the fewest that a step of one prompt needs."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        self.read = self.least = 0
        model.get_input_embeddings().register_forward_pre_hook(self._count)

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self.read = self.least = 0

    def reward(self, completion_ids: list[list[int]], **columns: Any) -> list[float]:
        self.least += 2 * sum(map(len, completion_ids))  # once to sample, and once to score
        return reward(**columns)

    def _count(self, module: torch.nn.Module, args: tuple[torch.Tensor]) -> None:
        if not self.read:
            self.least += 2 * args[0].shape[1]  # the prompt
        self.read += args[0].numel()


class Notices(logging.Handler):
    """Collects fastmm's log messages from now on."""

    def __init__(self) -> None:
        super().__init__()
        self.text = ""
        logging.getLogger("fastmm").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.text += f"{record.getMessage()}\n"


def use_release(folder: Path) -> None:
    """Extract the release into a new folder, and have this process import it and its TRL."""
    sys.path.append(str(ROOT / "tests"))
    from support.stacks import package_folder

    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    sys.path[:0] = [str(folder), str(package_folder("trl", RELEASE_TRL))]
    print(f"The side release is {RELEASE}, on TRL {RELEASE_TRL}.")


def train(
    side: str,
    workload: Workload,
    adapter: SavedAdapter,
    steps: int,
    profile: Path | None = None,
    callbacks: Sequence[transformers.TrainerCallback] = (),
) -> StepResult:
    """Train one side for `1 + steps` steps. With `profile`, further untimed steps are profiled into that file."""
    if workload.memory_cap:
        cap_gpu_memory(workload.memory_cap)
    release_source = adapter.folder / "source"
    if side == "release":
        use_release(release_source)
    model, processor = LOADERS[side](workload, adapter)
    notices = Notices()
    if workload.images:
        processor.image_processor.do_image_splitting = False
    import trl
    from datasets import Dataset

    settings, arguments = trainer_settings.of(side, workload, model, processor)
    all_steps = 1 + steps + (StepProfiler.STEPS if profile else 0)
    args = getattr(trl, f"{workload.method}Config")(
        str(adapter.folder / side),
        max_steps=all_steps,
        bf16=workload.dtype == torch.bfloat16,
        fp16=workload.dtype == torch.float16,
        use_cpu=DEVICE == "cpu",
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        **settings,
    )
    data = Dataset.from_list(make_rows(workload, all_steps, processor))
    stopwatch = Stopwatch(1 + steps)
    # Only where it is reported, since its hook on the embeddings could break a peer's compiled graph.
    counter = TokenCounter(model) if workload.calls else None
    if trainer_settings.has_rewards(workload):
        arguments["reward_funcs"] = counter.reward if counter else reward
    trainer = getattr(trl, f"{workload.method}Trainer")(
        model=model,
        args=args,
        train_dataset=data,
        processing_class=processor,
        callbacks=[stopwatch, *filter(None, [counter]), *callbacks],
        **arguments,
    )
    if side == "stock" and trainer_settings.has_rewards(workload):
        trainer.add_callback(StockPhaseTimer(trainer))
    if profile:
        trainer.add_callback(StepProfiler(1 + steps, profile))
    trainer.train()

    is_ours = side in ("fastmm", "release")
    assert ("fastmm" in sys.modules) == is_ours, "only fastmm's side may import it"
    is_shared = "runs on the shared path" in notices.text and not re.search("fallback|run padded", notices.text)
    assert is_shared or not is_ours, "fastmm fell back to transformers"
    if side == "release":
        imported = Path(sys.modules["fastmm"].__file__ or "")
        assert imported.is_relative_to(release_source), f"{imported} was imported, and not the release"
    if side == "unsloth":
        assert type(trainer).__name__ == f"Unsloth{workload.method}Trainer", "Unsloth did not replace TRL's trainer"
    result = summarize(workload, stopwatch, trainer.state.log_history[: 1 + steps])
    if counter:
        excess = counter.read / counter.least
        print(f"{side}: {counter.read} tokens went through the model, {excess:.2f} times the least")
    return result


def summarize(workload: Workload, stopwatch: Stopwatch, logs: Sequence[Mapping[str, float]]) -> StepResult:
    """The figures of the steps that `logs` covers."""
    if not workload.natural:
        length = (1 + workload.calls) * workload.new_tokens
        for log in logs:
            assert log.get("completions/min_length", length) == length, "a completion ended early"
            assert log["grad_norm"] != 0, "a step had no gradient"
    first, *later = stopwatch.step_seconds[: len(logs)]
    peak, peak_reserved = stopwatch.peaks[len(logs) - 1]
    average = statistics.mean if workload.natural else statistics.median
    phases = {}
    timed_logs = logs[-1:] if turns.LOCK in os.environ else logs[1:]
    for name in PHASES:
        phases[name] = statistics.mean(log.get(f"seconds/{name}", 0) for log in timed_logs)
    return StepResult(
        first=first,
        later=later,
        step=average(later),
        peak=peak,
        peak_reserved=peak_reserved,
        phases=phases,
        zero_variance_share=statistics.mean(log.get("frac_reward_zero_std", 0) for log in logs[1:]),
        tokens=statistics.mean(log.get("completions/mean_length", 0) for log in logs[1:]),
    )
