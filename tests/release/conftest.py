"""The slow tier, which `make test-release` runs. Each test in this folder has the marker `release`."""

import json
import shutil
from pathlib import Path

import pytest

from support import older_runs
from support.data import picture


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.release)


@pytest.fixture
def project(checkpoint, tmp_path, monkeypatch):
    """Work in a folder that has a model, rows with a picture, and a reward file."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint("qwen2_5_vl"), "model")
    picture(0, (112, 112)).save("cat.png")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, older_runs.ROWS)))
    Path("mine.py").write_text("from support.older_runs import varied")
