import logging
import os
import tempfile

import pytest
import torch
from hypothesis import settings

os.environ["FASTMM_CACHE_DIR"] = os.environ.get("FASTMM_CACHE_DIR") or tempfile.mkdtemp(prefix="fastmm-tests-")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from fastmm import notices

ON_TRANSFORMERS_4 = {
    "qwen2_5_vl",
    "llava",
    "gemma3",
    "smolvlm",
    "idefics3",
    "llava_next",
    "llama",
    "tied",
    "softcapped",
}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is the folder of a tiny random model, built on first use."""
    from support import more_models, tiny_models

    root = tmp_path_factory.mktemp("checkpoints")
    tiny_models.FAMILIES.update(more_models.FAMILIES)

    def folder(family):
        if not tiny_models.V5 and family not in ON_TRANSFORMERS_4:
            pytest.skip(f"{family} is built only on transformers 5")
        if not (root / family).exists():
            tiny_models.build(family, root / family)
        return str(root / family)

    return folder


@pytest.fixture
def said():
    """Everything that fastmm tells its user during the test."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    notices._said.clear()
    notices.logger.addHandler(handler)
    yield lines
    notices.logger.removeHandler(handler)


@pytest.fixture
def peers_python():
    """An interpreter that also has other projects' packages."""
    if "PEERS_PYTHON" not in os.environ:
        pytest.skip("`make test` installs the peers")
    return os.environ["PEERS_PYTHON"]


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory, worker_id):
    """A folder that all of this run's workers see."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent
