"""Each notebook runs from top to bottom, with its one settings cell switched to a small model and local data."""

import os
import runpy
import shutil
import sys
import zipfile
from importlib.metadata import version
from types import SimpleNamespace

import nbformat
import pytest
from datasets import Dataset
from IPython.core.inputtransformer2 import TransformerManager
from nbclient import NotebookClient

from support import oracle
from support.data import picture
from support.media import frames, tone, write_audio, write_video
from support.processes import ROOT

NOTEBOOKS = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))


def read(name):
    """The notebook, and its settings cell."""
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    (cell,) = [cell for cell in notebook.cells if "settings" in cell.metadata.get("tags", ())]
    return notebook, cell


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs a notebook with other settings, and returns its outputs."""
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")

    def outputs_of(name, **settings):
        notebook, cell = read(name)
        defaults = {}
        exec(cell.source, defaults)
        assert settings.keys() <= defaults.keys()
        for key, value in {**settings, "OUTPUT": "out"}.items():
            cell.source += f"\n{key} = {value!r}"
        NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
        return [output for cell in notebook.cells for output in cell.get("outputs", ())]

    return outputs_of


@pytest.fixture
def run(execute):
    """Runs a notebook that trains, and returns what it printed."""

    def text_of(name, pictures=0, has_report=True, **settings):
        outputs = execute(name, **settings)
        assert sum("image/png" in output.get("data", ()) for output in outputs) == pictures
        assert any("Step 2" in output.get("data", {}).get("text/html", "") for output in outputs) == has_report
        text = "".join(output.get("text", "") for output in outputs)
        assert "runs on the shared path" in text
        return text

    return text_of


@pytest.fixture
def cauldron(tmp_path):
    """A dataset in The Cauldron's layout."""
    turns = [{"user": "Are they alike?", "assistant": "Yes.", "source": "test"}]
    records = [{"images": [picture(seed), picture(seed + 9, (90, 60))], "texts": turns} for seed in range(6)]
    Dataset.from_list(records).to_parquet(tmp_path / "data" / "train.parquet")
    return {"DATASET": str(tmp_path / "data"), "SUBSET": "default", "ROWS": 4, "HELD_OUT": 2, "STEPS": 2}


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
    assert [key for key, value in names.items() if value in ("", None)] == ["REPOSITORY"]
    with pytest.raises(AssertionError, match="Set REPOSITORY"):
        exec(TransformerManager().transform_cell(install), names)

    names["REPOSITORY"] = "https://example.com/fastmm.git"
    exec(TransformerManager().transform_cell(install), names)
    assert names["REPOSITORY"] in commands[0]
    constraints = [word for word in commands[-1].split() if "=" in word]
    assert constraints == [f"torch=={version('torch')}", f"numpy=={version('numpy')}"]


@pytest.mark.slow
@pytest.mark.every_family
def test_multi_image_grpo(run, checkpoint, cauldron, tmp_path):
    assert "Held-out reward" in run("multi_image_grpo", MODEL=checkpoint("qwen3_vl"), NEW_TOKENS=4, **cauldron)
    oracle.load_plain(checkpoint("qwen3_vl"), tmp_path / "out/adapter")


@pytest.fixture
def tool_model(checkpoint, tmp_path):
    """A tiny Qwen3-VL with the real one's chat template, whose calls TRL can parse."""
    from trl.chat_template_utils import qwen3_vl_chat_template

    folder = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(qwen3_vl_chat_template)
    return str(folder)


@pytest.mark.release
def test_zoom_grpo(run, tool_model, cauldron):
    assert "Held-out reward" in run("zoom_grpo", 2, False, MODEL=tool_model, BUDGET=8, **cauldron)


@pytest.mark.slow
def test_the_zoom_example_shows_the_label_only_in_a_crop_and_trains(tool_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["zoom.py", "--model", tool_model, "--steps", "1"])
    example = runpy.run_path(ROOT / "examples" / "zoom.py", run_name="__main__")
    assert (tmp_path / "outputs/zoom/adapter/adapter_model.safetensors").exists()

    def seen(answer):
        magnifier = example["Magnifier"]()
        magnifier.reset(scene=0, answer=answer, place=[10, 10])
        return [magnifier.zoom(*box)[0]["image"] for box in ((0, 0, 200, 200), (500, 500, 1000, 1000))]

    assert [first == second for first, second in zip(seen("1234"), seen("5678"), strict=True)] == [False, True]


@pytest.mark.release
def test_sft_then_grpo(run, checkpoint, cauldron, tmp_path):
    assert "model.safetensors" in run("sft_then_grpo", MODEL=checkpoint("qwen3_vl"), WARMUP_STEPS=2, **cauldron)
    oracle.load_plain(tmp_path / "out/merged")


@pytest.mark.release
def test_video_audio_grpo(run, checkpoint, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", frames(4), sound=tone(1))
    for actor in (1, 2):
        with zipfile.ZipFile(tmp_path / f"{actor}.zip", "w") as archive:
            for start in ("01-01-03", "01-01-08", "02-01-03"):
                archive.write(clip, f"Actor_0{actor}/{start}-01-01-01-0{actor}.mp4")
    data = {"ARCHIVE": f"{tmp_path.as_uri()}/{{}}.zip", "ACTORS": [1], "HELD_OUT_ACTOR": 2}
    text = run("video_audio_grpo", 1, MODEL=checkpoint("qwen2_5_omni"), STEPS=2, **data)
    assert "audio" in text and len(list(tmp_path.glob("out/clips/*/*/*.mp4"))) == 4


@pytest.mark.release
def test_speech_grpo(run, speech_checkpoints, tmp_path):
    sentences = [{"normalized_text": f"This is sentence number {number}."} for number in range(6)]
    Dataset.from_list(sentences).to_parquet(tmp_path / "data" / "train.parquet")
    data = {"DATASET": str(tmp_path / "data"), "SUBSET": "default", "SPLIT": "train", "COLUMN": "normalized_text"}
    sizes = {"ROWS": 4, "HELD_OUT": 2, "STEPS": 1, "GROUP": 2, "PROMPTS": 1, "FRAMES": 4, "FULL": True}
    models = {"MODEL": str(speech_checkpoints / "base"), "JUDGE": "openai/whisper-tiny"}
    text = run("speech_grpo", 1, False, VOICE=write_audio(tmp_path / "voice.wav", tone(1)), **models, **data, **sizes)
    assert "paired gain" in text and (tmp_path / "out/model/speech_tokenizer/model.safetensors").exists()


@pytest.mark.release
def test_gpu_check(execute, tmp_path):
    (tmp_path / "checkout").symlink_to(ROOT)
    *_, shown = execute("gpu_check", OPTIONS="--small layers")
    assert "| layers | 8-bit dequantisation |" in shown["data"]["text/markdown"]
