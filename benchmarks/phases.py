"""The phases of a step: timing them in stock TRL, which logs none, and drawing them."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import transformers
from measure import synchronize

if TYPE_CHECKING:
    from trl import GRPOTrainer

PHASES = ("media", "encode", "rollout", "reward", "reference", "policy")


@dataclass(frozen=True)
class StepResult:
    """What one side measured on one workload. The averages are over the steps after the first."""

    first: float  # seconds
    later: list[float]  # seconds
    step: float  # their average
    peak: int  # bytes
    peak_reserved: int  # bytes
    phases: dict[str, float]  # seconds
    zero_variance_share: float  # of the groups
    tokens: float  # in a completion


class StockPhaseTimer(transformers.TrainerCallback):
    """Logs stock TRL's phases under fastmm's metric names. "encode" is the prefill: the first forward of `generate`."""

    def __init__(self, trainer: "GRPOTrainer") -> None:
        self._metrics = trainer._metrics
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._running = ["between steps"]
        self._prefill_start: float | None = None
        self._time(trainer, "training_step", lambda: "policy")
        self._time(trainer, "_generate_and_score_completions", lambda: "media")
        self._time(trainer.model, "generate", self._start_rollout)
        self._time(trainer, "_calculate_rewards", lambda: "reward")
        self._time(trainer, "_get_per_token_logps_and_entropies", _scoring_phase)
        trainer.model.get_output_embeddings().register_forward_hook(self._end_prefill)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        for name in PHASES:
            self._metrics["train"][f"seconds/{name}"].append(self._seconds.pop(name, 0))

    def _time(self, owner: object, method_name: str, phase_of_call: Callable[[], str]) -> None:
        """Wrap a method, so that its time goes to its phase, and not to the phase that called it."""
        method = getattr(owner, method_name)

        def timed(*args: object, **kwargs: object) -> object:
            self._running.append(phase_of_call())
            start = time.perf_counter()
            result = method(*args, **kwargs)
            phase = self._running.pop()
            self._move_time(start, source=self._running[-1], target=phase)
            return result

        setattr(owner, method_name, timed)

    def _start_rollout(self) -> str:
        self._prefill_start = time.perf_counter()
        return "rollout"

    def _end_prefill(self, *_: object) -> None:
        if self._running[-1] == "rollout" and self._prefill_start is not None:
            self._move_time(self._prefill_start, source="rollout", target="encode")
            self._prefill_start = None

    def _move_time(self, start: float, source: str, target: str) -> None:
        synchronize()
        spent = time.perf_counter() - start
        self._seconds[source] -= spent
        self._seconds[target] += spent


def _scoring_phase() -> str:
    return "policy" if torch.is_grad_enabled() else "reference"


def draw(results: Mapping[str, Mapping[str, StepResult]], machine: str, path: Path) -> None:
    """A stacked bar for each workload and side."""
    import matplotlib.pyplot as plt

    size = (8, 1 + 0.8 * len(results))
    figure, axes = plt.subplots(len(results), figsize=size, squeeze=False, sharex=True, layout="constrained")
    longest = 0.0
    for axis, (workload, sides) in zip(axes[:, 0], results.items(), strict=True):
        names = [side.replace("stock", "stock TRL") for side in sides]
        left = np.zeros(len(sides))
        for phase in PHASES:
            widths = [result.phases[phase] for result in sides.values()]
            bars = axis.barh(names, widths, left=left, label=phase)
            left = left + widths
        totals = [result.step for result in sides.values()]
        longest = max(longest, *totals)
        axis.bar_label(bars, [f"{total:.0f} s" for total in totals], padding=3)
        axis.set_ylabel(workload, rotation=0, ha="right", va="center", fontweight="bold")
        axis.invert_yaxis()
        axis.spines[["top", "right"]].set_visible(False)
    axis.set_xlim(0, 1.1 * longest)
    axis.set_xlabel(f"Seconds in one step ({machine.partition(';')[0]})")
    figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=len(PHASES), frameon=False)
    figure.savefig(path, dpi=110)
