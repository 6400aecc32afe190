"""Whole training steps, fastmm beside stock TRL.

    python benchmarks/step.py [WORKLOAD ...] [--steps N] [--sides SIDE ...] [--chart FILE.png]

Each side runs in its own process, with the same weights, dtype, adapter, rows and forced completion length. Every
prompt is new and rewards differ within each group. The first step is reported apart, since it holds one-off work.
It includes building the trainer. Speeds are relative to the first side.

A WORKLOAD may also be `trainers`, for those of the trainers besides GRPO, or `sizes`, for their small and large ones.
`--sides release fastmm` looks for a regression against the latest release, which it takes from the git history.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from loaders import save_adapter
from measure import in_own_process, machine, table
from phases import StepResult, draw
from timed_training import train
from workloads import OTHER_TRAINERS, SMALL_AND_LARGE, WORKLOADS, Workload

SIDES = ("stock", "fastmm")
SETS = {"trainers": OTHER_TRAINERS, "sizes": SMALL_AND_LARGE}
EVERY_WORKLOAD = WORKLOADS | OTHER_TRAINERS | SMALL_AND_LARGE


def compare(workload: Workload, steps: int, sides: Sequence[str] = SIDES) -> dict[str, StepResult]:
    """Train each side for `1 + steps` steps, in a process of its own."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        adapter = in_own_process(save_adapter, workload, Path(folder))
        for side in sides:
            results[side] = in_own_process(train, side, workload, adapter, steps)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS)[:4], help=", ".join(EVERY_WORKLOAD))
    parser.add_argument("--steps", type=int, default=2, help="timed steps after the first")
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=(*SIDES, "release"))
    parser.add_argument("--chart", type=Path, help="draw the phases into this file")
    options = parser.parse_args()
    if options.chart and "release" in options.sides:
        parser.error("--chart compares fastmm with its peers. Leave out the side release, or the chart.")
    lines, results = [], {}
    for name in (name for given in options.workloads for name in SETS.get(given, [given])):
        results[name] = compare(EVERY_WORKLOAD[name], options.steps, options.sides)
        print(json.dumps({name: results[name]}, default=asdict), file=sys.stderr)
        baseline = results[name][options.sides[0]]
        for side, result in results[name].items():
            first = f"{result.first:.1f} s", f"{baseline.first / result.first:.1f}x"
            later = f"{result.step:.1f} s", f"{baseline.step / result.step:.1f}x"
            lines.append((name, side, *first, *later, f"{result.peak / 1e9:.2f} GB"))
    header = ("Workload", "Side", "First step", "Speed", "Later step", "Speed", "Peak memory")
    print(machine(), table(header, lines), sep="\n\n")
    if options.chart:
        draw(results, machine(), options.chart)


if __name__ == "__main__":
    main()
