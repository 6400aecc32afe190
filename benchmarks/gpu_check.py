"""Everything that needs a GPU, in one table. docs/gpu-check.md describes the parts.

    python benchmarks/gpu_check.py [PART ...] [--small] [--output FILE] [--wheels FOLDER] [--keep FOLDER] ...

It needs no network, since the models have random weights. Each part runs in a process of its own and writes its rows
as they come, so a part that fails, crashes or hangs does not stop the others.
"""

import argparse
import hashlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import cache_from_source
from pathlib import Path
from pkgutil import resolve_name
from typing import cast

import torch
import turns
from filelock import FileLock
from gpu_parts.context import FAILED, HEADER, PEERS, Context, StepOptions, has_failures
from measure import DEVICE, machine, table
from side import kill_with_children

ROOT = Path(__file__).resolve().parents[1]

# Each part's function under `gpu_parts`. They are named by strings, because the processes that run a peer import
# this file too, and must not import fastmm.
PARTS = {
    "kernel-tests": "kernel_tests:run",
    "layers": "layers:run",
    "logprobs": "logprobs:run",
    "update": "update:run",
    "graphs": "decoding:compare_graphs",
    "decode": "decoding:time_tokens",
    "t4": "steps:run_t4",
    "a40": "steps:run_a40",
    "2b": "steps:run_2b",
    "sft": "steps:run_sft",
    "dpo": "steps:run_dpo",
    "lengths": "long_rows:time_lengths",
    "long": "long_rows:run_long",
    "two-cards": "two_cards:run",
    "runs": "runs:run",
    "sanitizer": "runs:under_sanitizer",
    "command": "command:run",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--small", action="store_true", help="tiny models, which also run on a CPU")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check.md"), metavar="FILE")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="use the packages from `make gpu-wheels`")
    parser.add_argument("--minutes", type=float, default=9.5, metavar="N", help="stop a part after this long")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="share packages, checkpoints and caches there")
    parser.add_argument("--together", action="store_true", help="run all at once on a large card, and time in turns")
    steps = parser.add_argument_group("t4, a40, 2b, sft and dpo")
    steps.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS, help="may be empty")
    steps.add_argument("--without-fastmm", action="store_true", help="run only the peers")
    steps.add_argument("--steps", type=int, default=3, metavar="N", help="on each side, with the first")
    steps.add_argument("--dtype", choices=["float16", "bfloat16"], help="run only the cases in this dtype")
    steps.add_argument("--profile", type=Path, metavar="FOLDER", help="profile two more steps of fastmm's side")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error(f"--steps is {options.steps}. Give 2 or more, since the first step is reported apart.")
    if options.without_fastmm and not options.peers:
        parser.error("--without-fastmm and an empty --peers leave nothing to run. Name a peer.")
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"there is no part {part!r}. Choose from {', '.join(PARTS)}.")
    if DEVICE == "cpu" and not options.small:
        parser.error("no CUDA GPU is visible. --small (make gpu-check ARGS=--small) runs the same code on a CPU.")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheels. Run `make gpu-wheels` on a machine that has a network.")
    return options


def cache_bytecode(folder: Path) -> None:
    """Keep the child processes' bytecode in `folder` if the machine's packages have none and cannot be given any."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if not Path(cache_from_source(torch.__file__)).exists():
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")


def unpack(wheels: Path, folder: Path) -> Path | None:
    """Return a subfolder of `folder` with those wheels installed in it, or None if there are none."""
    files = sorted(wheels.glob("*.whl"))
    if not files:
        return None
    listing = [(file.name, file.stat().st_size) for file in files]
    site = folder / f"packages-{hashlib.sha256(repr(listing).encode()).hexdigest()[:12]}"
    with FileLock(f"{site}.lock"):
        if not site.exists():
            draft = Path(f"{site}.partial")
            shutil.rmtree(draft, ignore_errors=True)
            options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", str(draft)]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, *files], check=True)
            draft.rename(site)
            subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", site])  # on every core, unlike pip
    return site


def prepare_imports(links: Path, packages: Path | None) -> None:
    """Let this process and its children import the checkout, through the new folder `links`, and `packages`."""
    links.mkdir()
    # Links, because with the checkout on the path, transformers would take its kernels/ for the package of that name.
    (links / "fastmm").symlink_to(ROOT / "fastmm")
    (links / "support").symlink_to(ROOT / "tests" / "support")
    folders = [str(folder) for folder in (links, packages) if folder]
    sys.path[1:1] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def step_options(options: argparse.Namespace, folder: Path) -> StepOptions:
    sides = tuple(options.peers if options.without_fastmm else ["fastmm", *options.peers])
    times_steps = any(PARTS[part].startswith("steps:") for part in options.parts)
    needs_unsloth = options.wheels and times_steps and "unsloth" in sides
    return StepOptions(
        sides=sides,
        steps=options.steps,
        together=options.together,
        dtype=getattr(torch, options.dtype) if options.dtype else None,
        profiles=options.profile.resolve() if options.profile else None,
        unsloth_packages=unpack(options.wheels / "unsloth", folder) if needs_unsloth else None,
    )


def start_table(output: Path, small: bool) -> None:
    lines = [f"{machine()}, triton {version('triton')}, bitsandbytes {version('bitsandbytes')}"]
    if small:
        lines.append("This is a rehearsal with tiny models. Its times and sizes say nothing about a GPU.")
    text = "\n\n".join([*lines, table(HEADER, [])])
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(f"{text}\n", encoding="utf-8")
    print(text, flush=True)


def run_part(context: Context) -> None:
    turns.share()
    if DEVICE == "cpu" and context.part == "command":  # which must be known before Triton is imported
        os.environ["TRITON_INTERPRET"] = "1"
    with context.attempt("the whole part"):
        resolve_name(f"gpu_parts.{PARTS[context.part]}")(context)


def run_part_in_own_process(context: Context, minutes: float) -> None:
    start = time.perf_counter()
    process = multiprocessing.get_context("spawn").Process(target=run_part, args=[context])
    process.start()
    process.join(60 * minutes)
    if process.is_alive():
        kill_with_children(cast(int, process.pid))
        process.join()
        context.add_row("the whole part", ours=f"stopped after {minutes:g} minutes (--minutes)", outcome=FAILED)
    elif process.exitcode:
        context.add_row("the whole part", ours=f"its process ended with code {process.exitcode}", outcome=FAILED)
    print(f"The part {context.part} took {time.perf_counter() - start:.0f} s.", file=sys.stderr)


def main() -> int:
    options = parse_arguments()
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        cache_bytecode(folder)
        prepare_imports(Path(temporary, "site"), unpack(options.wheels, folder) if options.wheels else None)
        steps = step_options(options, folder)
        start_table(options.output, options.small)
        if options.together:
            os.environ[turns.LOCK] = str(folder / "card.lock")

        def run(part: str) -> None:
            deadline, is_shared = time.time() + 60 * options.minutes, bool(options.keep) or options.together
            context = Context(part, options.output, folder, options.small, is_shared, deadline, steps)
            run_part_in_own_process(context, options.minutes)

        with ThreadPoolExecutor(len(options.parts) if options.together else 1) as pool:
            list(pool.map(run, options.parts))
    return int(has_failures(options.output))


if __name__ == "__main__":
    sys.exit(main())
