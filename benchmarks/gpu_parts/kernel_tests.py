"""The test suite's tests of the kernels and of pools of graphs, on this device."""

import subprocess
import sys
from pathlib import Path

from gpu_parts.context import Context

TESTS = Path(__file__).parents[2] / "tests"
FILES = ("kernels", "utils/test_gpu.py", "utils/test_offload.py")


def run(context: Context) -> None:
    # Each shape in a property test is a compilation on a GPU, so those and the ahead-of-time tests are left to CI.
    selection = ["-m", "not slow and not hypothesis"]
    if context.small:
        selection += ["-k", "first_use_check_accepts"]
    run_tests(context, "kernel tests", "PyTorch and bitsandbytes", [*FILES, *selection])


def run_tests(context: Context, what: str, against: str, arguments: list[str]) -> None:
    """Run pytest in a process of its own, and write its last line to the table."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=TESTS, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout, file=sys.stderr)
    summary = done.stdout.strip().rpartition("\n")[2]
    context.add_verdict(what, against, "", summary, passed=done.returncode == 0)
