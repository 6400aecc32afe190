"""The test suite's tests of the kernels and of pools of graphs, on this device."""

import subprocess
import sys
from pathlib import Path

from gpu_parts.context import Context

TESTS = Path(__file__).parents[2] / "tests"
FILES = ("kernels", "utils/test_gpu.py")


def run(context: Context) -> None:
    # Each shape in a property test is a compilation on a GPU, so those and the ahead-of-time tests are left to CI.
    selection = ["-m", "not slow and not hypothesis"]
    if context.small:
        selection += ["-k", "first_use_check_accepts"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *FILES, *selection]
    done = subprocess.run(command, cwd=TESTS, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout, file=sys.stderr)
    summary = done.stdout.strip().rpartition("\n")[2]
    context.add_verdict("kernel tests", "PyTorch and bitsandbytes", "", summary, passed=done.returncode == 0)
