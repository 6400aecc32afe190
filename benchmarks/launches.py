"""Launches and host waits for each decoded token, and graph captures in two steps, on the GPU's branches.

    python benchmarks/launches.py

It counts on a CPU that stands in for each card, with tiny models of the real architectures. A launch is one operator
that computes, or one Triton kernel. A layer's count is the difference between the graphs of two depths. At 2 rows the
Triton product has no rival, and at 64 it sits out, so each count is that of the path that runs. It exits with 1 if a
count is over its budget, if a decoding step waits for the host, or if the second training step captures again.
"""

import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")  # both are read on import
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import torch
import transformers
from measure import table

from fastmm import FastModel
from fastmm.engine.engine import Engine
from fastmm.engine.generation.cuda_graph import restoring
from fastmm.engine.generation.running_batch import RunningBatch, SampledToken
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.generation.scheduler import GPU_SYNC_INTERVAL
from fastmm.kernels.autotune import Kernel, Unsupported
from fastmm.prompts.prompt import Prompt
from fastmm.utils import gpu
from support import tiny_models
from support.gpu_mode import T4, StandIn, gpu_mode
from support.graphs import Graph
from support.runs import nudge

FEW, MANY = 2, 64  # rows
CARDS = {"T4": (T4, torch.float16), "A40 and H100": (gpu.Card("a stand-in for an A40", 8), torch.bfloat16)}
SHORT = 2  # tokens. The long rollout has one more interval between waits.


@dataclass(frozen=True)
class Case:
    """A kind of layer, and the launches that it may take for one token of a few rows."""

    name: str
    family: str
    four_bit: bool
    budget: int


CASES = (
    Case("Qwen3-VL, 16-bit", "qwen3_vl", False, 16),
    Case("Qwen3-VL, 4-bit", "qwen3_vl", True, 16),
    Case("Qwen3.5's linear attention, 16-bit", "qwen3_5", False, 15),
    Case("Qwen3.5's linear attention, 4-bit", "qwen3_5", True, 15),
)


@dataclass(frozen=True)
class Counts:
    """What one model's decoding takes."""

    launches: dict[int, int]  # for each token, by the number of rows
    waits: float
    later_captures: int  # after the first training step
    has_graphs: bool  # a step that waits cannot be captured


def first_that_covers(kernel: Kernel, *args: object) -> object:
    """Run the candidate that autotuning prefers, without the check, which would have to run it in the interpreter."""
    for candidate in kernel.candidates.values():
        with suppress(Unsupported):
            return candidate(*args)
    return kernel.reference(*args)


def launches_in_a_step(engine: Engine, rows: int, device: StandIn) -> int:
    counts = []

    def record(batch: RunningBatch, steps: int) -> list[list[SampledToken]]:
        with restoring(batch._graph_step().state), patch.object(Kernel, "_dispatch", first_that_covers):
            with device.watching(Graph()) as work:  # as in a capture, which runs no kernel
                batch.step()
            counts.append(work.launches.total())
        return decode(batch, steps)

    decode = RunningBatch.decode
    engine.scheduler.release()
    with patch.object(RunningBatch, "decode", record), patch.object(engine.scheduler, "uses_graphs", False):
        engine.generate([Prompt(torch.arange(4))] * rows, SamplingParams(SHORT, (), 0))
    engine.scheduler.release()
    return counts[0]


def count(checkpoint: Path, four_bit: bool, dtype: torch.dtype, device: StandIn) -> Counts:
    base, _ = FastModel.from_pretrained(checkpoint, dtype=dtype, load_in_4bit=four_bit)
    model = FastModel.get_peft_model(base, r=4)
    engine = Engine(model)

    def training_step(number: int, tokens: int) -> int:
        """Change the weights, sample for a new prompt, and return the host's waits."""
        nudge(model, number)
        with device.watching() as work:
            engine.generate([Prompt(torch.arange(4) + number)] * FEW, SamplingParams(tokens, (), 0))
        return len(work.waits)

    with torch.autocast("cpu", dtype):  # as the trainer samples
        launches = {rows: launches_in_a_step(engine, rows, device) for rows in (FEW, MANY)}
        training_step(1, SHORT)
        captures = device.captures
        waits = training_step(2, SHORT + GPU_SYNC_INTERVAL) - training_step(3, SHORT)
    has_graphs = engine.scheduler.batch is not None and engine.scheduler.batch.graphs.enabled
    return Counts(launches, waits / GPU_SYNC_INTERVAL, device.captures - captures, has_graphs)


def main() -> int:
    lines, faults = [], []
    transformers.logging.disable_progress_bar()
    # The product takes a small stack at any number of rows. Here, as in a real model, only LoRA's A may count as one.
    with tempfile.TemporaryDirectory() as scratch, patch("fastmm.kernels.product_triton.FEW_PROGRAMS", 3):
        os.environ["FASTMM_CACHE_DIR"] = scratch
        for case in CASES:
            depths = (2, 3) if case.family == "qwen3_5" else (1, 2)
            folders = [
                tiny_models.with_layers(case.family, layers, Path(scratch, f"{case.family}-{layers}"))
                for layers in depths
            ]
            per_layer = []
            for name, (card, dtype) in CARDS.items():
                with gpu_mode(triton=False, card=card) as device:
                    shallow, deep = (count(folder, case.four_bit, dtype, device) for folder in folders)
                few, many = (deep.launches[rows] - shallow.launches[rows] for rows in (FEW, MANY))
                per_layer += [few, many]
                if few > case.budget:
                    faults.append(f"{case.name}, {name}: {few} launches are over the budget of {case.budget}.")
                if deep.waits > 1 / GPU_SYNC_INTERVAL or not deep.has_graphs:
                    faults.append(f"{case.name}, {name}: a decoding step waits for the host, or has no graph.")
                if deep.later_captures:
                    faults.append(f"{case.name}, {name}: a later step captured again.")
            lines.append((case.name, *per_layer, case.budget))
    columns = [f"{name}, {rows} rows" for name in CARDS for rows in (FEW, MANY)]
    print(table(("One token in one layer", *columns, f"Budget at {FEW}"), lines), *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
