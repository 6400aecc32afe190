"""The training time until the demo's held-out accuracy reaches a target: stock TRL, fastmm, and dynamic sampling.

    python benchmarks/learning.py [--target 0.65]

Accuracy is measured every 5 steps, and that time is not counted. Stock TRL is extrapolated: it makes the same update
as fastmm, so its time is fastmm's number of steps, times one step of its own.
"""

import argparse
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from loaders import SavedAdapter, load_stock, save_adapter
from measure import DEVICE, in_own_process, machine, table, time_once
from timed_training import Stopwatch
from workloads import Workload

DEMO = Path(__file__).parents[1] / "examples" / "digits.py"
EVERY = 5


class Target(transformers.TrainerCallback):
    """Stops the run at the first measurement that reaches the target."""

    def __init__(self, measure: Any, target: float) -> None:
        self.accuracies: list[float] = []
        self.seconds = 0.0  # spent on measuring
        self._measure, self._target = measure, target

    def on_step_end(self, args: object, state: Any, control: Any, **_: object) -> None:
        if state.global_step % EVERY == 0:
            self.seconds += time_once(lambda: self.accuracies.append(self._measure()))
            control.should_training_stop |= self.accuracies[-1] >= self._target


def with_fastmm(target: float, dynamic: bool) -> tuple[int, float, list[float]]:
    """Return the steps, their seconds, and the accuracies on the way."""
    demo = runpy.run_path(str(DEMO))
    fastmm, (rows, held_out) = demo["fastmm"], demo["make_rows"]()
    model, processor = fastmm.FastModel.from_pretrained(
        demo["MODEL"], load_in_4bit=False, use_gradient_checkpointing=False
    )
    demo["use_small_tiles"](processor)
    model = fastmm.FastModel.get_peft_model(model, finetune_vision_layers=False, random_state=demo["SEED"])
    reward = fastmm.rewards.number()
    stop = Target(lambda: fastmm.evaluate(model, processor, held_out, reward, **demo["LENGTH"]).mean["number"], target)
    args = demo["GRPOConfig"](tempfile.mkdtemp(), dynamic_sample=dynamic, **demo["SETTINGS"])
    trainer = demo["GRPOTrainer"](model, reward, args, rows, processing_class=processor, callbacks=[stop])
    seconds = time_once(trainer.train)
    return trainer.state.global_step, seconds - stop.seconds, stop.accuracies


def demo_without_fastmm() -> tuple[list[dict[str, Any]], dict[str, Any], Any, torch.dtype]:
    """The demo's rows, settings, processor and dtype, for a process that must not import fastmm."""
    from fastmm.models.loading.hardware import choose_dtype

    demo = runpy.run_path(str(DEMO))
    processor = transformers.AutoProcessor.from_pretrained(demo["MODEL"], padding_side="left")
    demo["use_small_tiles"](processor)
    return demo["make_rows"]()[0], demo["SETTINGS"], processor, choose_dtype(None)


def stock_step(
    adapter: SavedAdapter, rows: list[dict[str, Any]], settings: dict[str, Any], processor: Any, dtype: torch.dtype
) -> float:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions: list[Any], answer: list[str], **_: object) -> list[float]:
        return [float(right in reply[0]["content"]) for reply, right in zip(completions, answer, strict=True)]

    batches = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 8}  # all 64 rows would not fit
    settings = {**settings, **batches, "max_steps": 1, "gradient_checkpointing": False}
    settings.update(bf16=dtype == torch.bfloat16, fp16=dtype == torch.float16, use_cpu=DEVICE == "cpu")
    model, _ = load_stock(Workload(dtype=dtype), adapter)
    trainer = GRPOTrainer(
        model, reward, GRPOConfig(tempfile.mkdtemp(), **settings), Dataset.from_list(rows), processing_class=processor
    )
    trainer.add_callback(stopwatch := Stopwatch())
    trainer.train()
    assert "fastmm" not in sys.modules
    return stopwatch.step_seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=float, default=0.65)
    target = parser.parse_args().target
    with tempfile.TemporaryDirectory() as folder:
        adapter = in_own_process(save_adapter, Workload(), Path(folder))
        step = in_own_process(stock_step, adapter, *in_own_process(demo_without_fastmm))
    lines: list[tuple[object, ...]] = []
    for name, dynamic in (("fastmm", False), ("fastmm, dynamic sampling", True)):
        steps, seconds, accuracies = in_own_process(with_fastmm, target, dynamic)
        if not dynamic:
            lines.append(("stock TRL, extrapolated", steps, f"{steps * step:.0f} s", f"{step:.0f} s a step"))
        reached = "" if accuracies[-1] >= target else ", not reached"
        lines.append((name, steps, f"{seconds:.0f} s{reached}", " ".join(f"{value:.0%}" for value in accuracies)))
    print(machine(), table(("Side", "Steps", f"Time to {target:.0%}", f"Every {EVERY} steps"), lines), sep="\n\n")


if __name__ == "__main__":
    main()
