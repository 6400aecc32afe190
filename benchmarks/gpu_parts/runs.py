"""The tests' whole runs on this device: each way of tuning, in each precision, with tools and without."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch
from measure import DEVICE

from fastmm.kernels.layer_ops import Norm
from gpu_parts.checkpoints import tiny_checkpoint
from gpu_parts.context import Context, half_dtypes
from support import gpu_runs
from support.gpu_mode import gpu_mode

FAMILIES = ("qwen3_vl", "qwen3_5")
SANITIZED = gpu_runs.Case("a trained head", 4, tools=False)
# Only Triton's kernels are instrumented. All of cuBLAS's and PyTorch's would take many minutes.
SANITIZER_OPTIONS = ("--error-exitcode=1", "--report-api-errors=no", "--kernel-name=regex=^[a-z_]+_kernel$")


def run(context: Context) -> None:
    """The families and the dtypes take turns, so that each meets every way of tuning."""
    dtypes = half_dtypes()
    for number, case in enumerate(gpu_runs.CASES[:1] if context.small else gpu_runs.CASES):
        family, dtype = FAMILIES[number // 2 % 2], dtypes[number % len(dtypes)]
        what = f"three steps of tiny {family}, {case}, {str(dtype).removeprefix('torch.')}"
        with context.attempt(what):
            figure = _train(tiny_checkpoint(context, family), case, dtype, steps=3)
            context.add_verdict(what, "the model's own log-probs", "", figure, passed=True)


def under_sanitizer(context: Context) -> None:
    """With the allocator's cache off, a read past a tensor's end meets no neighbour. A capture needs that cache."""
    what = f"two steps of tiny {FAMILIES[1]}, {SANITIZED}"
    program = shutil.which("compute-sanitizer")
    if DEVICE == "cpu" or program is None:
        context.add_row(what, outcome="skipped: it needs a GPU and compute-sanitizer")
        return
    folder = tiny_checkpoint(context, FAMILIES[1])
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "FASTMM_RACE": "0"}
    modes = {
        "eager": f"{what}, without graphs or the allocator's cache",
        "graphs": f"{what}, with graphs",
        "planted": "a planted read past a tensor's end is found",
    }

    def check(mode: str) -> None:
        command = [program, *SANITIZER_OPTIONS, sys.executable, "-u", "-m", __name__, str(folder), mode]
        environment, benchmarks = os.environ | ({} if mode == "graphs" else uncached), Path(__file__).parents[1]
        done = subprocess.run(command, cwd=benchmarks, env=environment, stdout=subprocess.PIPE, text=True)
        print(done.stdout[-4000:], file=sys.stderr)
        summary = done.stdout.strip().rpartition("\n")[2].strip("= ")
        passed = "Invalid __global__ read" in done.stdout if mode == "planted" else done.returncode == 0
        context.add_verdict(modes[mode], "compute-sanitizer", "", summary, passed)

    with ThreadPoolExecutor() as pool:
        list(pool.map(check, modes))


def _read_past_the_end() -> None:
    """Give a norm too short a weight. If the sanitizer missed that, its silence on the runs would mean nothing."""
    from fastmm.kernels.layer_ops_triton import rms_norm

    rms_norm(torch.ones(1, 256, device=DEVICE), Norm(torch.ones(128, device=DEVICE), 0.0, 1e-6))
    torch.cuda.synchronize()


def _train(folder: Path, case: gpu_runs.Case, dtype: torch.dtype, steps: int, graphs: bool = True) -> str:
    with nullcontext() if DEVICE == "cuda" else gpu_mode(triton=False):
        watch = gpu_runs.run(folder, case, dtype, steps, graphs)
    return f"captures {watch.captures[:-1]}, replays {watch.replays[:-1]}, no kernel set aside"


if __name__ == "__main__":
    if sys.argv[2] == "planted":
        _read_past_the_end()
    else:
        print(_train(Path(sys.argv[1]), SANITIZED, half_dtypes()[0], steps=2, graphs=sys.argv[2] == "graphs"))
