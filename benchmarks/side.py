"""One side of a comparison of whole steps, in an interpreter of its own.

Unsloth must be imported before PyTorch and transformers, and may need another TRL. A process of `multiprocessing`
allows neither, so `run_in_own_process` runs this file as a script, and the job and its outcome travel in a file.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import turns

if TYPE_CHECKING:
    from loaders import SavedAdapter
    from phases import StepResult
    from profiles import WarmUp
    from workloads import Workload

CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FASTMM_CACHE_DIR", "UNSLOTH_MEGA_CACHE_DIR")


@dataclass(frozen=True)
class Job:
    """The arguments of `timed_training.train`, and the folder for what the side compiles."""

    side: str
    workload: Workload
    adapter: SavedAdapter
    steps: int  # after the first
    caches: Path
    profile: Path | None


@dataclass(frozen=True)
class Outcome:
    """What a side measured. The last two fields are empty for a peer."""

    result: StepResult
    versions: str
    had_cold_caches: bool
    warm_ups: list[WarmUp]  # up to the end of each step
    slow_notices: list[str]


def run_in_own_process(job: Job, packages: Path | None, timeout: float) -> Outcome:
    """Run a job, with `packages` first on the path. Whatever goes wrong there raises `ChildProcessError` here."""
    if timeout <= 0:
        raise ChildProcessError("the part had no time left for it (--minutes)")
    with tempfile.TemporaryDirectory() as folder:
        job_file, answer_file = Path(folder, "job"), Path(folder, "answer")
        job_file.write_bytes(pickle.dumps(job))
        environment = os.environ | {name: str(job.caches / name.lower()) for name in CACHES}
        environment["UNSLOTH_COMPILE_LOCATION"] = str(Path(folder, "unsloth_compiled_cache"))
        environment["UNSLOTH_DISABLE_STATISTICS"] = "1"
        if packages:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
        warmth = "warm" if job.caches.exists() else "cold"
        job.caches.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-u", __file__, job.side, warmth, str(job_file), str(answer_file)]
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment, cwd=folder, stdout=sys.stderr)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            kill_with_children(process.pid)
            process.wait()
            if not answer_file.exists():
                raise ChildProcessError(f"stopped after {timeout:.0f} s (--minutes)") from None
        print(f"The side {job.side} took {time.perf_counter() - start:.0f} s.", file=sys.stderr)
        if not answer_file.exists():
            raise ChildProcessError(f"its process ended with code {process.returncode}")
        answer = pickle.loads(answer_file.read_bytes())
    if isinstance(answer, str):
        raise ChildProcessError(answer)
    return Outcome(**answer)


def kill_with_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def run_here(side: str, had_cold_caches: bool, job_file: Path) -> Outcome:
    turns.share()
    if side == "unsloth":
        import_module("unsloth")
    from profiles import FastmmWatch
    from timed_training import train

    job = pickle.loads(job_file.read_bytes())
    watch = FastmmWatch()
    if side == "fastmm":
        watch.start()
    result = train(side, job.workload, job.adapter, job.steps, job.profile, [watch])
    packages = ["unsloth", "unsloth_zoo", "trl"] if side == "unsloth" else ["trl"]
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    return Outcome(result, versions, had_cold_caches, watch.warm_ups, watch.slow_notices)


def main(side: str, warmth: str, job_file: str, answer_file: str) -> None:
    answer: object
    try:
        answer = vars(run_here(side, warmth == "cold", Path(job_file)))  # the caller knows no class of `__main__`
    except Exception as error:  # noqa: BLE001 - the table reports whatever stops a side
        traceback.print_exception(error)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        answer = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}"
    Path(answer_file).write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
