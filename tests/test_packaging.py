import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.processes import ROOT, python

TRAIN = """
import sys, fastmm, fastmm.kernels.logprobs, fastmm.patches.online.edits
from support.data import image_rows
from support.runs import one_step
assert all(module.__file__.startswith(sys.prefix) for module in (fastmm, fastmm.kernels.logprobs, fastmm.patches))
one_step(sys.argv[1], *image_rows(2)).assert_exact()
"""


def test_the_kernels_folder_cannot_shadow_the_package_that_transformers_imports():
    assert (ROOT / "kernels").is_dir() and not (ROOT / "kernels/__init__.py").exists()


@pytest.mark.parametrize(
    ("name", "version"), [("torch", "2.6.0+cu124"), ("torchvision", "0.21.0"), ("triton", "3.2.0")]
)
def test_a_runtimes_own_torch_satisfies_the_requirements(name, version):
    (wanted,) = [found for found in map(Requirement, requires("fastmm-trl")) if found.name == name]
    assert version in wanted.specifier and "99" in wanted.specifier


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_package_installs_and_trains_outside_the_checkout(checkpoint, tmp_path, source):
    clone, environment = tmp_path / "clone", tmp_path / "environment"
    ignored = shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, clone, symlinks=True, ignore=ignored)
    if source == "wheel":
        python("-m", "build", "--outdir", tmp_path, clone, cwd=tmp_path)  # through an sdist
        (target,) = tmp_path.glob("*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(target).namelist()} == {
            "fastmm",
            "fastmm_trl",
        }
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            subprocess.run([*git, *command], cwd=clone, check=True, capture_output=True)
        target = f"git+{clone.as_uri()}"

    # The new environment borrows this one's libraries, but not its editable install, whose .pth file is not read.
    python("-m", "venv", environment)
    own = environment / Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
    executable = environment / "bin/python"
    python("-m", "pip", "install", "--no-deps", target, executable=executable, cwd=tmp_path)
    (own / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(clone)
    python("-c", TRAIN, checkpoint("llava"), executable=executable, cwd=tmp_path)
