"""Whole runs through the kernels and the graphs, on the stand-in for a T4."""

import pytest
import torch

from support import gpu_runs, tiny_models
from support.gpu_mode import gpu_mode
from support.gpu_runs import CASES, FULL, Case

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` runs these on a real GPU"),
]

# Each precision, tools, and the ways of tuning that `test_gpu_mode.py` does not have.
QUICK = [Case("DoRA", 8, False), Case("a trained head", 4, False), Case(FULL, 16, True)]
MAX_COMPILATIONS = 20


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """The interpreter's time goes by the layers."""
    return tiny_models.with_layers("qwen3_vl", 1, tmp_path_factory.mktemp("one-layer"))


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.release, id=str(case)) for case in CASES]
)
def test_no_kernel_is_set_aside_and_the_second_step_captures_nothing(one_layer, case):
    with gpu_mode() as device:
        watch = gpu_runs.run(one_layer, case, torch.float16)
    assert {"product_kernel", "split_kernel", "sample_kernel"} <= watch.kernels.keys()
    assert len(device.compilations) <= MAX_COMPILATIONS, "\n".join(sorted(map(str, device.compilations)))
