import gc
import logging
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

os.environ["FASTMM_CACHE_DIR"] = os.environ.get("FASTMM_CACHE_DIR") or tempfile.mkdtemp(prefix="fastmm-tests-")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from fastmm.utils import gpu
from fastmm.utils.logging import _said, logger
from support.processes import VENV, python

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C ignored
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is the folder of a tiny random model, built on first use."""
    from support import more_models, tiny_models

    root = tmp_path_factory.mktemp("checkpoints")
    tiny_models.FAMILIES.update(more_models.FAMILIES)

    def folder(family):
        if not tiny_models.available(family):
            pytest.skip(f"this transformers lacks {family}")
        if not (root / family).exists():
            tiny_models.build(family, root / family)
        return str(root / family)

    return folder


@pytest.fixture(scope="module", autouse=True)
def collections_skip_the_libraries():
    """Every `train()` collects garbage, and a walk over the libraries' objects can take as long as a tiny step."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_mixed_precision_from_earlier_tests():
    """transformers 4 keeps the choice in the environment, where it is the default of all later arguments."""
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture(params=["PyTorch", "Triton"], scope="module")  # Hypothesis refuses a narrower scope
def implementation(request):
    """In a test that asks for this, every kernel runs this implementation, with no autotuning."""
    return request.param


@pytest.fixture(autouse=True)
def implementation_lasts_one_test(request):
    if "implementation" not in request.fixturenames:
        yield
        return
    from fastmm.kernels.autotune import Kernel, Unsupported

    name = request.getfixturevalue("implementation")

    def call(kernel, *args):
        try:
            return kernel.candidates.get(name, kernel.reference)(*args)
        except Unsupported:
            if kernel.name != "stacked product" or gpu.has_tensor_cores(args[0].device, args[0].dtype):
                raise
            return kernel.reference(*args)  # the Triton product has no fp32

    with mock.patch.object(Kernel, "_dispatch", call):
        yield


@pytest.fixture
def said():
    """Everything that fastmm tells its user during the test."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    _said.clear()
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


def _python_of(name):
    path = Path(f"{VENV}-{name}", "bin", "python")
    return str(path) if path.exists() else pytest.skip(f"`make test` installs the {name}' packages")


@pytest.fixture
def peers_python():
    """An interpreter that also has unsloth_zoo."""
    return _python_of("peers")


@pytest.fixture(scope="session")
def makers_python():
    """An interpreter that has qwen-tts."""
    return _python_of("makers")


@pytest.fixture(scope="session")
def speech_checkpoints(makers_python, common_folder):
    """Tiny Qwen3-TTS checkpoints that the makers' package has built, and what it computes with them."""
    folder = common_folder / "speech"
    with FileLock(f"{folder}.lock"):
        if not (folder / "expected.pt").exists():
            python("-m", "support.makers", "build", folder, executable=makers_python)
    return folder


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory, worker_id):
    """A folder that all of this run's workers see."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent
