import json

import pytest

from support.processes import python


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_kib"), [(75, 64), (86, 99), (90, 227)], ids=["T4", "A40", "H100"])
def test_every_kernel_compiles_within_shared_memory_and_without_spills(capability, shared_kib, tmp_path):
    output = python("-m", "support.compile_kernels", capability, TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path)
    kernels = json.loads(output)
    assert kernels
    for kernel in kernels:
        assert kernel["shared"] <= shared_kib * 1024 and kernel["spills"] == [0, 0], kernel
