"""Each notebook runs from top to bottom, with its one settings cell switched to a small model and local data."""

import os
import runpy
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from support import oracle
from support.notebooks import cauldron, read, run, tool_model
from support.processes import ROOT

NOTEBOOKS = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.every_family
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_the_install_cell_needs_only_the_url_and_holds_torch_and_numpy(name, tmp_path, monkeypatch):
    notebook, settings = read(name)
    (install,) = [cell.source for cell in notebook.cells if "%pip" in cell.source]
    commands, names = [], {}

    def record(*words):
        commands.append(words[-1].format(**names))

    names["get_ipython"] = lambda: SimpleNamespace(run_line_magic=record, system=record)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("importlib.metadata.distributions", lambda **_: [])  # as in a new runtime
    monkeypatch.setattr(os, "environ", dict(os.environ))
    exec(settings.source, names)
    assert [key for key, value in names.items() if value in ("", None) and key != "PROCESSES"] == ["REPOSITORY"]
    with pytest.raises(AssertionError, match="Set REPOSITORY"):
        exec(TransformerManager().transform_cell(install), names)

    names["REPOSITORY"] = "https://example.com/fastmm.git"
    exec(TransformerManager().transform_cell(install), names)
    assert names["REPOSITORY"] in commands[0]
    constraints = [word for word in commands[-1].split() if "=" in word]
    assert constraints == [f"torch=={version('torch')}", f"numpy=={version('numpy')}"]


@pytest.mark.slow
@pytest.mark.every_family
def test_multi_image_grpo(checkpoint, tmp_path):
    text = run(tmp_path, "multi_image_grpo", MODEL=checkpoint("qwen3_vl"), NEW_TOKENS=4, **cauldron(tmp_path))
    assert "Held-out reward" in text
    oracle.load_plain(checkpoint("qwen3_vl"), tmp_path / "out/adapter")


@pytest.mark.slow
def test_the_zoom_example_shows_the_label_only_in_a_crop_and_trains(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["zoom.py", "--model", tool_model(checkpoint, tmp_path), "--steps", "1"])
    example = runpy.run_path(ROOT / "examples" / "zoom.py", run_name="__main__")
    assert (tmp_path / "outputs/zoom/adapter/adapter_model.safetensors").exists()

    def seen(answer):
        magnifier = example["Magnifier"]()
        magnifier.reset(scene=0, answer=answer, place=[10, 10])
        return [magnifier.zoom(*box)[0]["image"] for box in ((0, 0, 200, 200), (500, 500, 1000, 1000))]

    assert [first == second for first, second in zip(seen("1234"), seen("5678"), strict=True)] == [False, True]
