import json
import os
import re
from pathlib import Path

import pytest

import fastmm.kernels.autotune
from support.processes import ROOT, python
from support.stacks import package_folder

OLDEST_TRITON = "3.2.0"  # which comes with torch 2.6
release = pytest.mark.release


@pytest.mark.slow
@pytest.mark.every_family
@pytest.mark.parametrize(
    ("capability", "dtype", "shared_kib", "triton"),
    [
        pytest.param(75, "float16", 64, None, id="T4"),
        pytest.param(75, "float16", 64, OLDEST_TRITON, id="T4 on the oldest Triton"),
        pytest.param(75, "float32", 64, None, id="T4 in fp32", marks=release),
        pytest.param(86, "bfloat16", 99, None, id="A40", marks=release),
        pytest.param(86, "bfloat16", 99, OLDEST_TRITON, id="A40 on the oldest Triton", marks=release),
        pytest.param(90, "bfloat16", 227, None, id="H100", marks=release),
    ],
)
def test_every_kernel_compiles_within_shared_memory_and_without_spills(capability, dtype, shared_kib, triton, tmp_path):
    variables = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": tmp_path}
    if triton:
        assert '"torch>=2.6"' in (ROOT / "pyproject.toml").read_text()
        variables["PYTHONPATH"] = os.pathsep.join(
            map(str, [package_folder("triton", triton, is_compiled=True), ROOT / "tests"])
        )
    kernels = json.loads(python("-m", "support.compile_kernels", capability, dtype, **variables))
    sources = "".join(path.read_text() for path in Path(fastmm.kernels.autotune.__file__).parent.glob("*_triton.py"))
    expected = set(re.findall(r"^def (\w+_kernel)", sources, re.MULTILINE))
    assert {kernel["kernel"] for kernel in kernels} == expected - ({"product_kernel"} if dtype == "float32" else set())
    for kernel in kernels:
        assert kernel["shared"] <= shared_kib * 1024 and kernel["is_lane_by_lane"], kernel
        # The oldest need only build them. For an A40, it spills one register of the product's example.
        assert not kernel["spills"] or (triton, capability) == (OLDEST_TRITON, 86), kernel
