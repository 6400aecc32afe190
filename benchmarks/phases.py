"""The phases of a step: timing them in stock TRL, which logs none, and drawing them."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from measure import synchronize

PHASES = ("media", "encode", "rollout", "reward", "reference", "policy")


def time_stock_phases(trainer: Any) -> None:
    """Log them under fastmm's names. Encoding is the first forward of `generate`, which reads the prompts."""
    seconds: Counter[str] = Counter()
    running = ["between steps"]

    def timed(owner: Any, method: str, phase: Callable[[], str]) -> None:
        own = getattr(owner, method)

        def call(*args: Any, **kwargs: Any) -> Any:
            running.append(name := phase())
            start = time.perf_counter()
            result = own(*args, **kwargs)
            synchronize()
            running.pop()
            spent = time.perf_counter() - start
            seconds.update({name: spent})
            seconds.subtract({running[-1]: spent})
            return result

        setattr(owner, method, call)

    def first_token(*_: Any) -> None:
        if running[-1] == "rollout" and started:
            synchronize()
            spent = time.perf_counter() - started.pop()
            seconds.update(encode=spent, rollout=-spent)  # type: ignore[call-overload]

    def generating() -> str:
        started.append(time.perf_counter())
        return "rollout"

    class Log(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            for name in PHASES:
                trainer._metrics["train"][f"seconds/{name}"].append(seconds.pop(name, 0))

    started: list[float] = []
    timed(trainer, "training_step", lambda: "policy")
    timed(trainer, "_generate_and_score_completions", lambda: "media")
    timed(trainer.model, "generate", generating)
    timed(trainer, "_calculate_rewards", lambda: "reward")
    timed(trainer, "_get_per_token_logps_and_entropies", lambda: "policy" if torch.is_grad_enabled() else "reference")
    trainer.model.get_output_embeddings().register_forward_hook(first_token)
    trainer.add_callback(Log())


def draw(results: Mapping[str, Mapping[str, Any]], machine: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(
        len(results), figsize=(8, 1 + 0.8 * len(results)), squeeze=False, sharex=True, layout="constrained"
    )
    for axis, (workload, sides) in zip(axes[:, 0], results.items(), strict=True):
        names, left = [{"stock": "stock TRL"}.get(side, side) for side in sides], [0.0] * len(sides)
        for phase in PHASES:
            widths = [result["phases"][phase] for result in sides.values()]
            bars = axis.barh(names, widths, left=left, label=phase)
            left = [start + width for start, width in zip(left, widths, strict=True)]
        axis.bar_label(bars, [f"{result['step']:.0f} s" for result in sides.values()], padding=3)
        axis.set_ylabel(workload, rotation=0, ha="right", va="center", fontweight="bold")
        axis.set_xlim(0, 1.1 * max(result["step"] for found in results.values() for result in found.values()))
        axis.invert_yaxis()
        axis.spines[["top", "right"]].set_visible(False)
    axis.set_xlabel(f"Seconds in one step ({machine.partition(';')[0]})")
    figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=len(PHASES), frameon=False)
    figure.savefig(path, dpi=110)
