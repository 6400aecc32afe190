"""The stacks that fastmm is tested on, and the command that installs them and runs the tests there.

    PYTHONPATH=tests python -m support.stacks [--install-only] STACK ... [-- PYTEST ARGUMENTS]

A STACK is a name from `STACKS` (such as 0.26.2 or colab), or a group: ci, more, releases or users.
"""

import argparse
import os
import shlex
import site
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from filelock import FileLock

from support.processes import ROOT, VENV

FOLDER = VENV.with_name(f"{VENV.name}-stacks")
OWN_PYTHON = "own"  # the one that runs this


@dataclass(frozen=True)
class Libraries:
    """One virtual environment.

    With `python`, it stands alone, like a user's: `packages` are there first, and then fastmm is installed.
    Without, it takes torch and the test tools from the main environment, and `packages` hide that one's versions.
    """

    name: str
    packages: str
    python: str | None = None  # a version, or OWN_PYTHON


@dataclass(frozen=True)
class Stack:
    libraries: Libraries
    trl: str | None  # None is the release that pip chooses
    tests: str


def _older(transformers, peft, accelerate, datasets):
    packages = f"transformers=={transformers} peft=={peft} accelerate=={accelerate} datasets=={datasets}"
    # The main environment's `kernels` needs the newest hub client.
    return Libraries(f"transformers-{transformers}", f"{packages} kernels==0.10.5")


LATEST = Libraries("latest", "")
V4_53 = _older("4.53.2", "0.16.0", "1.9.0", "3.6.0")
V4_57 = _older("4.57.6", "0.18.1", "1.12.0", "4.3.0")
V5_0 = _older("5.0.0", "0.18.1", "1.12.0", "4.3.0")
V5_2 = _older("5.2.0", "0.18.1", "1.12.0", "4.7.0")
V5_5 = _older("5.5.4", "0.18.1", "1.13.0", "4.8.4")
V5_9 = _older("5.9.0", "0.19.1", "1.13.0", "4.8.4")
V5_15 = _older("5.15.1", "0.20.0", "1.14.0", "4.8.4")
V5_22 = _older("5.22.2", "0.21.2", "1.14.0", "4.8.4")
COLAB = Libraries(
    "colab",
    "torch==2.11.0 torchvision==0.26.0 triton==3.6.0 transformers==5.15.1 peft==0.20.0 accelerate==1.14.0 "
    "torchao==0.10.0 numpy==2.1.3 pillow==11.3.0",
    python="3.12",
)
# The interpreter of this torch's Triton, which stands in for a GPU, fails on NumPy 2.4.
KAGGLE = Libraries("kaggle", "torch==2.10.0 torchvision==0.25.0 peft==0.19.1 torchao==0.10.0 numpy<2.4", python="3.12")

# The last patch of each minor release of TRL, with the libraries of its time.
RELEASES = {
    release: libraries
    for libraries, releases in {
        V4_53: "0.20.0",
        V4_57: "0.21.0 0.22.2 0.23.1 0.24.0 0.25.1",
        V5_0: "0.26.2 0.27.2 0.28.0",
        V5_2: "0.29.1",
        V5_5: "1.0.0 1.1.0 1.2.0 1.3.0",
        V5_9: "1.4.0 1.5.1 1.6.0",
        V5_15: "1.7.1 1.8.0 1.9.2 1.10.0 1.11.0 1.12.0 1.13.0 1.14.2",
        V5_22: "1.15.0 1.16.0 1.17.1",
        LATEST: "1.20.0 1.21.0",
    }.items()
    for release in releases.split()
}

# The other releases that the declared bounds admit. The edits are only fitted to these.
EARLIER_PATCHES = [
    *("0.22.0", "0.22.1", "0.23.0", "0.25.0", "0.26.0", "0.26.1", "0.27.0", "0.27.1", "0.29.0"),
    *("1.5.0", "1.7.0", "1.9.0", "1.9.1", "1.14.0", "1.14.1"),
]

FEW_CASES = "tests/stacks -m every_release"
ALL_CASES = "tests/stacks tests/sft"
EVERY_FAMILY = "tests -m 'every_release or every_family'"

STACKS = {
    **{release: Stack(libraries, release, FEW_CASES) for release, libraries in RELEASES.items()},
    "0.20.0-bugs": Stack(V4_53, "0.20.0", "tests/stacks -m 'every_release or reported_bug'"),
    "0.20.0-all": Stack(V4_53, "0.20.0", ALL_CASES),
    "0.24.0-all": Stack(V4_57, "0.24.0", ALL_CASES),
    "1.14.2-speech": Stack(V5_15, "1.14.2", "tests/stacks tests/speech -m 'every_release or every_family'"),
    "colab-few": Stack(replace(COLAB, name="colab-few", python=OWN_PYTHON), None, FEW_CASES),
    "colab": Stack(COLAB, None, EVERY_FAMILY),
    "kaggle": Stack(KAGGLE, None, EVERY_FAMILY),
    # Not a notebook's runtime. In a notebook, its transformers cannot evaluate before it trains.
    "a40": Stack(V5_5, "1.0.0", f"{EVERY_FAMILY} --ignore tests/test_notebooks.py"),
    "python-3.10": Stack(Libraries("python-3.10", "", python="3.10"), None, EVERY_FAMILY),
    "python-3.12": Stack(Libraries("python-3.12", "", python="3.12"), None, EVERY_FAMILY),
}
GROUPS = {
    # The main environment has the newest release, and runs every test.
    "ci": ["colab-few", "0.20.0-bugs"],
    "more": ["0.20.0-all", "0.24.0-all", "1.14.2-speech"],
    "releases": list(RELEASES),
    "users": ["colab", "kaggle", "a40", "python-3.10", "python-3.12"],
}


def package_folder(name, release, is_compiled=False):
    """A folder that holds that release of a package, and nothing else."""
    folder = FOLDER / (f"{name}-{release}" + (f"-{sys.implementation.cache_tag}" if is_compiled else ""))
    with FileLock(f"{folder}.lock"):
        if not (folder / ".installed").exists():
            options = ["--no-deps", "--ignore-requires-python", "--upgrade", "--target", folder]
            _pip_install(sys.executable, *options, f"{name}=={release}")
            (folder / ".installed").touch()
    return folder


def interpreter(libraries):
    """The Python of that environment, which is installed again whenever what it should hold has changed."""
    if libraries is LATEST:
        return sys.executable
    folder = FOLDER / libraries.name
    python, stamp = folder / "bin/python", folder / ".installed"
    wanted = libraries.packages + ((ROOT / "pyproject.toml").read_text() if libraries.python else "")
    with FileLock(f"{folder}.lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            (_install_alone if libraries.python else _install_over_main)(libraries, folder, python)
            stamp.write_text(wanted)
    return python


def _install_alone(libraries, folder, python):
    if not python.exists():
        chosen = {**os.environ, "PYENV_VERSION": libraries.python}  # where pyenv provides the interpreters
        base = sys.executable if libraries.python == OWN_PYTHON else f"python{libraries.python}"
        subprocess.run([base, "-m", "venv", folder], check=True, env=chosen)
    if libraries.packages:
        _pip_install(python, *libraries.packages.split())
    _pip_install(python, "--editable", f"{ROOT}[test]")


def _install_over_main(libraries, folder, python):
    subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
    (own,) = folder.glob("lib/*/site-packages")
    (own / "main.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    _pip_install(python, "--no-warn-conflicts", *libraries.packages.split())


def _pip_install(python, *arguments):
    done = subprocess.run([python, "-m", "pip", "install", "--no-compile", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"pip could not install {arguments}:\n{done.stderr}")


def run(name, arguments, install_only):
    """Install one stack and test on it. Returns pytest's exit code."""
    stack = STACKS[name]
    python = interpreter(stack.libraries)
    search_path = [str(package_folder("trl", stack.trl))] if stack.trl else []
    if install_only:
        return 0
    variables = {"PYTHONPATH": os.pathsep.join([*search_path, str(ROOT)]), "OMP_NUM_THREADS": "1", "FASTMM_STACK": name}
    options = shlex.split("-q --tb=short --show-capture=no --disable-warnings -p no:cacheprovider")
    command = [python, "-m", "pytest", *options, *(arguments or shlex.split(stack.tests))]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    report = done.stdout + done.stderr if done.returncode else done.stdout.splitlines()[-1]
    print(f"{name}, on {stack.libraries.name}:\n{report}", flush=True)
    return done.returncode


def main():
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    for_pytest = sys.argv[len(own) + 2 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stacks", nargs="+", choices=[*GROUPS, *STACKS], metavar="STACK")
    parser.add_argument("--install-only", action="store_true")
    options = parser.parse_args(own)
    names = [name for given in options.stacks for name in GROUPS.get(given, [given])]
    with ThreadPoolExecutor(2) as pool:
        codes = list(pool.map(lambda name: run(name, for_pytest, options.install_only), names))
    failed = [name for name, code in zip(names, codes, strict=True) if code]
    if failed:
        sys.exit(f"Failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
