import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
VENV = ROOT / os.environ.get("VENV", ".venv")  # the Makefile's; the other environments stand beside it


def start_python(*args, cwd=None, executable=sys.executable, **variables):
    """A variable set to None is removed from the environment."""
    search_path = [str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]  # which may hold a stack's TRL
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search_path)), **variables}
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
