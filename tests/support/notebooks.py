"""Running a notebook with other settings, and the small data and models to give it."""

import os
import shutil
import sys
from unittest import mock

import nbformat
from datasets import Dataset
from nbclient import NotebookClient

from support.data import picture
from support.processes import ROOT


def read(name):
    """The notebook, and its settings cell."""
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    (cell,) = [cell for cell in notebook.cells if "settings" in cell.metadata.get("tags", ())]
    return notebook, cell


def execute(folder, name, **settings):
    """Run a notebook in `folder` with other settings, and return its outputs."""
    notebook, cell = read(name)
    defaults = {}
    exec(cell.source, defaults)
    assert settings.keys() <= defaults.keys()
    for key, value in {**settings, "OUTPUT": "out"}.items():
        cell.source += f"\n{key} = {value!r}"
    with mock.patch.dict(os.environ, PATH=f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"):
        NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def run(folder, name, pictures=0, has_report=True, **settings):
    """Run a notebook that trains, and return what it printed."""
    outputs = execute(folder, name, **settings)
    assert sum("image/png" in output.get("data", ()) for output in outputs) == pictures
    assert any("Step 2" in output.get("data", {}).get("text/html", "") for output in outputs) == has_report
    text = "".join(output.get("text", "") for output in outputs)
    assert "runs on the shared path" in text
    return text


def cauldron(folder):
    """Write a dataset in The Cauldron's layout, and return a notebook's settings for it."""
    turns = [{"user": "Are they alike?", "assistant": "Yes.", "source": "test"}]
    records = [{"images": [picture(seed), picture(seed + 9, (90, 60))], "texts": turns} for seed in range(6)]
    Dataset.from_list(records).to_parquet(folder / "data" / "train.parquet")
    return {"DATASET": str(folder / "data"), "SUBSET": "default", "ROWS": 4, "HELD_OUT": 2, "STEPS": 2}


def tool_model(checkpoint, folder):
    """Write a tiny Qwen3-VL with the real one's chat template, whose calls TRL can parse, and return its path."""
    from trl.chat_template_utils import qwen3_vl_chat_template

    model = shutil.copytree(checkpoint("qwen3_vl"), folder / "model")
    (model / "chat_template.jinja").write_text(qwen3_vl_chat_template)
    return str(model)
