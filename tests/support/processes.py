import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start_python(*args, cwd=None, executable=sys.executable, **variables):
    """A variable set to None is removed from the environment."""
    merged = {**os.environ, "PYTHONPATH": ROOT / "tests", **variables}
    environment = {name: str(value) for name, value in merged.items() if value is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([executable, *map(str, args)], cwd=cwd, env=environment, **pipes)


def output_of(process):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.terminate()  # which a launcher passes on to its workers
    assert process.returncode == 0, output[-2000:] + errors[-6000:]
    return output


def python(*args, **options):
    return output_of(start_python(*args, **options))
