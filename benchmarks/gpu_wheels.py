"""Collect the wheels that `gpu_check.py --wheels` needs on a GPU machine that has no network.

    python benchmarks/gpu_wheels.py FOLDER [--python 3.12] [--cuda 13.0] [--also REQUIREMENT ...]

The machine is x86-64 Linux with the packages in `ON_THE_MACHINE`. The folder gets every other dependency in
pyproject.toml, and theirs in turn. Its subfolder `unsloth` gets Unsloth and the TRL that it runs on, which only
Unsloth's side of a comparison imports.
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from importlib.metadata import PathDistribution
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
MAX_BYTES = 60 << 20  # with the checkout, under 64 MiB

# What a PyTorch image with transformers and the usual scientific packages has. Most of them are too large to carry.
ON_THE_MACHINE = {
    *("torch", "torchvision", "triton", "transformers", "peft", "accelerate", "huggingface-hub", "safetensors"),
    *("numpy", "scipy", "pandas", "pyarrow", "pillow", "psutil", "pytest", "hypothesis"),
    *("filelock", "fsspec", "httpx", "jinja2", "packaging", "pyyaml", "requests", "tqdm", "urllib3", "xxhash"),
    *("cloudpickle", "sympy", "typing-extensions"),
}
NOT_IMPORTED = {"docopt"}  # only num2words' command uses it, and it has no wheel
PINNED = ["datasets==4.8.4"]  # rehearsed with transformers 5.17 and its hub client
# Without their dependencies. The others that they list are on the machine or in the kit, or serve what the check does
# not use: vLLM, Unsloth's command, its text-only models (xformers), and other quantisations (torchao).
UNSLOTH = ["unsloth==2026.10.9", "unsloth_zoo==2026.12.13", "trl==1.15.0", "msgspec"]
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 36))]


def collect(requirements: list[str], folder: Path, python: str) -> None:
    """Download each requirement that the machine lacks, and then those of the wheel. The first for a name decides."""
    environment = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": "linux", "extra": ""}
    settled = ON_THE_MACHINE | NOT_IMPORTED
    pending = list(requirements)
    while pending:
        requirement = Requirement(pending.pop(0))
        name = canonicalize_name(requirement.name)
        if name in settled or (requirement.marker and not requirement.marker.evaluate(environment)):
            continue
        settled.add(name)
        wheel = download(f"{name}{requirement.specifier}", folder, python)
        pending += requirements_of(wheel)


def download(requirement: str, folder: Path, python: str) -> Path:
    before = set(folder.iterdir())
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--implementation=cp", f"--python-version={python}", f"--dest={folder}"]
    for platform in PLATFORMS:
        command.append(f"--platform={platform}")
    subprocess.run([*command, requirement], check=True)
    (wheel,) = set(folder.iterdir()) - before
    return wheel


def requirements_of(wheel: Path) -> list[str]:
    name, release, _ = wheel.name.split("-", 2)
    with zipfile.ZipFile(wheel) as archive:
        return PathDistribution(zipfile.Path(archive, f"{name}-{release}.dist-info/")).requires or []


def drop_other_builds(wheel: Path, cuda: str) -> None:
    """bitsandbytes has a library for each CUDA and ROCm release. Keep the machine's and the CPU's."""
    wanted = f"bitsandbytes/libbitsandbytes_cuda{cuda.replace('.', '')}.so"
    with zipfile.ZipFile(wheel) as archive:
        if wanted not in archive.namelist():
            sys.exit(f"{wheel.name} has no build for CUDA {cuda}. Give --cuda as the machine's torch.version.cuda.")
    keep_files(wheel, lambda name: name == wanted or name.endswith("_cpu.so") or not name.endswith(".so"))


def collect_unsloth(folder: Path, python: str) -> None:
    """Download Unsloth's packages. Most of its own wheel is `studio`, a web application, which is left out."""
    folder.mkdir()
    for requirement in UNSLOTH:
        download(requirement, folder, python)
    keep_files(next(folder.glob("unsloth-*.whl")), lambda name: not name.startswith("studio/"))


def keep_files(wheel: Path, is_wanted: Callable[[str], bool]) -> None:
    """Rewrite a wheel with only the files that `is_wanted` accepts."""
    with zipfile.ZipFile(wheel) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if is_wanted(name)}
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in kept.items():
            archive.writestr(name, content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the wheels that are there are replaced")
    parser.add_argument("--python", default="3.12", help="the machine's Python")
    parser.add_argument("--cuda", default="13.0", help="the machine's torch.version.cuda")
    parser.add_argument("--also", nargs="+", default=[], metavar="REQUIREMENT", help="such as liger-kernel")
    options = parser.parse_args()
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]

    (options.folder / "unsloth").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        fresh = Path(temporary)
        collect([*options.also, *PINNED, *dependencies], fresh, options.python)
        drop_other_builds(next(fresh.glob("bitsandbytes-*.whl")), options.cuda)
        collect_unsloth(fresh / "unsloth", options.python)
        for wheel in [*options.folder.glob("*.whl"), *options.folder.glob("unsloth/*.whl")]:
            wheel.unlink()
        size = 0
        for wheel in sorted(fresh.rglob("*.whl")):
            size += wheel.stat().st_size
            print(wheel.rename(options.folder / wheel.relative_to(fresh)))
    print(f"{size / 2**20:.1f} MiB")
    if size > MAX_BYTES:
        sys.exit(f"That is over {MAX_BYTES >> 20} MiB. Leave something out of --also.")


if __name__ == "__main__":
    main()
