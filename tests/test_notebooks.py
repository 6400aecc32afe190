"""Each notebook runs from top to bottom, with its one settings cell switched to a small model and local data."""

import os
import sys
import zipfile

import nbformat
import pytest
from datasets import Dataset
from nbclient import NotebookClient

from support import oracle
from support.data import picture
from support.media import frames, tone, write_audio, write_video
from support.processes import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")

    def execute(name, pictures=2, **settings):
        notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
        (cell,) = [cell for cell in notebook.cells if "settings" in cell.metadata.get("tags", ())]
        exec(cell.source, defaults := {})
        assert settings.keys() <= defaults.keys()
        cell.source += "".join(f"\n{key} = {value!r}" for key, value in {**settings, "OUTPUT": "out"}.items())
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        assert sum("image/png" in output.get("data", ()) for output in outputs) == pictures
        text = "".join(output.get("text", "") for output in outputs)
        assert "runs on the shared path" in text
        return text

    return execute


@pytest.fixture
def cauldron(tmp_path):
    """A dataset in The Cauldron's layout."""
    turns = [{"user": "Are they alike?", "assistant": "Yes.", "source": "test"}]
    records = [{"images": [picture(seed), picture(seed + 9, (90, 60))], "texts": turns} for seed in range(6)]
    Dataset.from_list(records).to_parquet(tmp_path / "data" / "train.parquet")
    return {"DATASET": str(tmp_path / "data"), "SUBSET": "default", "ROWS": 4, "HELD_OUT": 2, "STEPS": 2}


def test_multi_image_grpo(run, checkpoint, cauldron, tmp_path):
    assert "Held-out reward" in run("multi_image_grpo", MODEL=checkpoint("qwen3_vl"), NEW_TOKENS=4, **cauldron)
    oracle.load_plain(checkpoint("qwen3_vl"), tmp_path / "out/adapter")


def test_sft_then_grpo(run, checkpoint, cauldron, tmp_path):
    assert "model.safetensors" in run("sft_then_grpo", MODEL=checkpoint("qwen3_vl"), WARMUP_STEPS=2, **cauldron)
    oracle.load_plain(tmp_path / "out/merged")


def test_video_audio_grpo(run, checkpoint, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", frames(4), sound=tone(1))
    for actor in (1, 2):
        with zipfile.ZipFile(tmp_path / f"{actor}.zip", "w") as archive:
            for start in ("01-01-03", "01-01-08", "02-01-03"):
                archive.write(clip, f"Actor_0{actor}/{start}-01-01-01-0{actor}.mp4")
    data = {"ARCHIVE": f"{tmp_path.as_uri()}/{{}}.zip", "ACTORS": [1], "HELD_OUT_ACTOR": 2}
    text = run("video_audio_grpo", MODEL=checkpoint("qwen2_5_omni"), STEPS=2, **data)
    assert "audio" in text and len(list(tmp_path.glob("out/clips/*/*/*.mp4"))) == 4


def test_speech_grpo(run, speech_checkpoints, tmp_path):
    sentences = [{"normalized_text": f"This is sentence number {number}."} for number in range(6)]
    Dataset.from_list(sentences).to_parquet(tmp_path / "data" / "train.parquet")
    data = {"DATASET": str(tmp_path / "data"), "SUBSET": "default", "SPLIT": "train", "COLUMN": "normalized_text"}
    sizes = {"ROWS": 4, "HELD_OUT": 2, "STEPS": 1, "GROUP": 2, "PROMPTS": 1, "FRAMES": 4, "FULL": True}
    models = {"MODEL": str(speech_checkpoints / "base"), "JUDGE": "openai/whisper-tiny"}
    text = run("speech_grpo", pictures=1, VOICE=write_audio(tmp_path / "voice.wav", tone(1)), **models, **data, **sizes)
    assert "paired gain" in text and (tmp_path / "out/model/speech_tokenizer/model.safetensors").exists()
