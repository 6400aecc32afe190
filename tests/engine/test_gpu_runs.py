"""Whole runs through the kernels and the graphs, on the stand-in for a T4."""

import pytest
import torch

from support import gpu_runs
from support.gpu_mode import gpu_mode
from support.gpu_runs import CASES, FULL, Case

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` runs these on a real GPU"),
]

# Each way of tuning, each precision, and tools.
QUICK = [Case("LoRA", 4, True), Case("DoRA", 8, False), Case("a trained head", 4, False), Case(FULL, 16, False)]
MAX_COMPILATIONS = 20


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.release, id=str(case)) for case in CASES]
)
def test_no_kernel_is_set_aside_and_the_second_step_captures_nothing(checkpoint, case):
    with gpu_mode() as device:
        watch = gpu_runs.run(checkpoint("qwen3_vl"), case, torch.float16)
    assert {"product_kernel", "split_kernel", "sample_kernel"} <= watch.kernels.keys()
    assert len(device.compilations) <= MAX_COMPILATIONS, sorted(map(str, device.compilations))
