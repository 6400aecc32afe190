"""Everything that needs a GPU, in one table. docs/gpu-check.md describes the parts.

    python benchmarks/gpu_check.py [PART ...] [--small] [--output FILE] [--wheels FOLDER] [--minutes N]

It needs no network, since the models have random weights. Each part runs in a process of its own and writes its rows
as they come, so a part that fails, crashes or hangs does not stop the others.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

import psutil
from gpu_parts.context import FAILED, HEADER, Context, has_failures
from measure import DEVICE, machine, table

ROOT = Path(__file__).resolve().parents[1]

# Each part's function under `gpu_parts`. They are named by strings, because the processes that run stock TRL import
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
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--small", action="store_true", help="tiny models, which also run on a CPU")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check.md"), metavar="FILE")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="use the packages from `make gpu-wheels`")
    parser.add_argument("--minutes", type=float, default=9.5, metavar="N", help="stop a part after this long")
    options = parser.parse_args()
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"there is no part {part!r}. Choose from {', '.join(PARTS)}.")
    if DEVICE == "cpu" and not options.small:
        parser.error("no CUDA GPU is visible. --small (make gpu-check ARGS=--small) runs the same code on a CPU.")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheels. Run `make gpu-wheels` on a machine that has a network.")
    return options


def prepare_imports(site: Path, wheels: Path | None) -> None:
    """Let this process and its children import the checkout and the wheels, from the temporary folder `site`."""
    site.mkdir()
    if wheels:
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", str(site)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels.glob("*.whl")], check=True)
    # Links, because with the checkout on the path, transformers would take its kernels/ for the package of that name.
    (site / "fastmm").symlink_to(ROOT / "fastmm")
    (site / "support").symlink_to(ROOT / "tests" / "support")
    sys.path.insert(1, str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))


def start_table(output: Path, small: bool) -> None:
    lines = [f"{machine()}, triton {version('triton')}, bitsandbytes {version('bitsandbytes')}"]
    if small:
        lines.append("This is a rehearsal with tiny models. Its times and sizes say nothing about a GPU.")
    text = "\n\n".join([*lines, table(HEADER, [])])
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(f"{text}\n", encoding="utf-8")
    print(text, flush=True)


def run_part(context: Context) -> None:
    with context.attempt("the whole part"):
        resolve_name(f"gpu_parts.{PARTS[context.part]}")(context)


def run_part_in_own_process(context: Context, minutes: float) -> None:
    start = time.perf_counter()
    process = multiprocessing.get_context("spawn").Process(target=run_part, args=[context])
    process.start()
    process.join(60 * minutes)
    if process.is_alive():
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.join()
        context.add_row("the whole part", ours=f"stopped after {minutes:g} minutes (--minutes)", outcome=FAILED)
    elif process.exitcode:
        context.add_row("the whole part", ours=f"its process ended with code {process.exitcode}", outcome=FAILED)
    print(f"The part {context.part} took {time.perf_counter() - start:.0f} s.", file=sys.stderr)


def main() -> int:
    options = parse_arguments()
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        prepare_imports(Path(folder, "site"), options.wheels)
        start_table(options.output, options.small)
        for part in options.parts:
            context = Context(part, options.output, Path(folder, "checkpoints"), options.small)
            run_part_in_own_process(context, options.minutes)
    return int(has_failures(options.output))


if __name__ == "__main__":
    sys.exit(main())
