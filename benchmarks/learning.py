"""The training time until the demo's held-out accuracy reaches a target, for GRPO and for distillation with a hint.

    python benchmarks/learning.py [--target 0.65] [--steps 20] [--seeds 0 1 2] [--sides grpo hint dynamic stock]

A seed sets the adapter, the order of the rows and the sampling. Every side trains on four rows in a step, and
distillation has TRL's defaults but for the demo's learning rate. Accuracy is measured every 5 steps on a second copy of
the model, and that time is not counted. Stock TRL is extrapolated: it makes GRPO's update, so its time is that side's
number of steps, times one step of its own.
"""

import argparse
import runpy
import sys
import tempfile
from functools import partial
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
HINT = "The answer is {answer}."
SIDES = {"grpo": "GRPO", "hint": "distillation with a hint", "dynamic": "GRPO with dynamic sampling"}

Result = tuple[int, float, list[float]]  # the steps, their seconds, and the accuracies on the way


class Target(transformers.TrainerCallback):
    """Stops the run at the first measurement that reaches the target, or gives up after `steps`."""

    def __init__(self, measure: Any, target: float, steps: int) -> None:
        self.accuracies: list[float] = []
        self.seconds = 0.0  # spent on measuring
        self._measure, self._target, self._steps = measure, target, steps

    def on_step_end(self, args: object, state: Any, control: Any, **_: object) -> None:
        if state.global_step % EVERY == 0:
            self.seconds += time_once(lambda: self.accuracies.append(self._measure()))
            control.should_training_stop |= self.accuracies[-1] >= self._target or state.global_step >= self._steps


def with_fastmm(target: float, steps: int, runs: list[tuple[str, int]]) -> list[Result]:
    """Train each side from each seed, on a newly loaded model, so that no picture is encoded before its run."""
    demo = runpy.run_path(str(DEMO))
    fastmm, (rows, held_out) = demo["fastmm"], demo["make_rows"]()
    reward = fastmm.rewards.number()

    def load(seed: int) -> tuple[Any, Any]:
        options = {"load_in_4bit": False, "use_gradient_checkpointing": False}
        model, processor = fastmm.FastModel.from_pretrained(demo["MODEL"], **options)
        demo["use_small_tiles"](processor)
        return fastmm.FastModel.get_peft_model(model, finetune_vision_layers=False, random_state=seed), processor

    judge, judges_processor = load(0)  # which keeps the held-out pictures encoded

    def accuracy(model: Any) -> float:
        judge.load_state_dict({name: own for name, own in model.named_parameters() if own.requires_grad}, strict=False)
        return fastmm.evaluate(judge, judges_processor, held_out, reward, **demo["LENGTH"]).mean["number"]

    results = []
    for side, seed in runs:
        model, processor = load(seed)
        stop = Target(partial(accuracy, model), target, steps)
        trainer = _trainer(demo, side, seed, model=model, train_dataset=rows, processing_class=processor)
        trainer.add_callback(stop)
        seconds = time_once(trainer.train)
        results.append((trainer.state.global_step, seconds - stop.seconds, stop.accuracies))
        print(side, seed, results[-1])
    return results


def _trainer(demo: dict[str, Any], side: str, seed: int, **arguments: Any) -> transformers.Trainer:
    import trl

    settings = {**demo["SETTINGS"], "seed": seed}
    if side != "hint":
        args = trl.GRPOConfig(tempfile.mkdtemp(), dynamic_sample=side == "dynamic", **settings)
        return trl.GRPOTrainer(reward_funcs=demo["fastmm"].rewards.number(), args=args, **arguments)
    del settings["num_generations"], settings["temperature"]
    settings["per_device_train_batch_size"] = demo["PROMPTS_PER_STEP"]
    args = trl.DistillationConfig(tempfile.mkdtemp(), teacher_hint=HINT, **settings)
    return trl.DistillationTrainer(args=args, **arguments)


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
    parser.add_argument("--steps", type=int, default=20, help="after which a run gives up, of the demo's 50")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", default=["grpo", "hint"], choices=[*SIDES, "stock"])
    options = parser.parse_args()
    if "stock" in options.sides and "grpo" not in options.sides:
        parser.error("The side stock is extrapolated from grpo. Name both.")
    runs = [(side, seed) for seed in options.seeds for side in options.sides if side in SIDES]
    results = dict(zip(runs, in_own_process(with_fastmm, options.target, options.steps, runs), strict=True))
    lines: list[tuple[object, ...]] = []
    for (side, seed), (steps, seconds, accuracies) in sorted(results.items()):
        time = f"{seconds:.0f} s" + ("" if accuracies[-1] >= options.target else ", not reached")
        lines.append((SIDES[side], seed, steps, time, " ".join(f"{value:.0%}" for value in accuracies)))
    if "stock" in options.sides:
        with tempfile.TemporaryDirectory() as folder:
            adapter = in_own_process(save_adapter, Workload(), Path(folder))
            step = in_own_process(stock_step, adapter, *in_own_process(demo_without_fastmm))
        seed = options.seeds[0]
        steps = results["grpo", seed][0]
        lines.append(("stock TRL's GRPO, extrapolated", seed, steps, f"{steps * step:.0f} s", f"{step:.0f} s a step"))
    header = ("Side", "Seed", "Steps", f"Time to {options.target:.0%}", f"Every {EVERY} steps")
    print(machine(), table(header, lines), sep="\n\n")


if __name__ == "__main__":
    main()
