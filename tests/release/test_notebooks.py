"""The slower notebooks run from top to bottom, with their settings cell switched to a small model and local data."""

import zipfile

from datasets import Dataset

from support import oracle
from support.media import frames, tone, write_audio, write_video
from support.notebooks import cauldron, execute, run, tool_model
from support.processes import ROOT


def test_zoom_grpo(checkpoint, tmp_path):
    model = tool_model(checkpoint, tmp_path)
    text = run(tmp_path, "zoom_grpo", 2, False, MODEL=model, BUDGET=8, **cauldron(tmp_path))
    assert "Held-out reward" in text


def test_sft_then_grpo(checkpoint, tmp_path):
    text = run(tmp_path, "sft_then_grpo", MODEL=checkpoint("qwen3_vl"), WARMUP_STEPS=2, **cauldron(tmp_path))
    assert "model.safetensors" in text
    oracle.load_plain(tmp_path / "out/merged")


def test_video_audio_grpo(checkpoint, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", frames(4), sound=tone(1))
    for actor in (1, 2):
        with zipfile.ZipFile(tmp_path / f"{actor}.zip", "w") as archive:
            for start in ("01-01-03", "01-01-08", "02-01-03"):
                archive.write(clip, f"Actor_0{actor}/{start}-01-01-01-0{actor}.mp4")
    data = {"ARCHIVE": f"{tmp_path.as_uri()}/{{}}.zip", "ACTORS": [1], "HELD_OUT_ACTOR": 2}
    text = run(tmp_path, "video_audio_grpo", 1, MODEL=checkpoint("qwen2_5_omni"), STEPS=2, **data)
    assert "audio" in text and len(list(tmp_path.glob("out/clips/*/*/*.mp4"))) == 4


def test_speech_grpo(speech_checkpoints, tmp_path):
    sentences = [{"normalized_text": f"This is sentence number {number}."} for number in range(6)]
    Dataset.from_list(sentences).to_parquet(tmp_path / "data" / "train.parquet")
    data = {"DATASET": str(tmp_path / "data"), "SUBSET": "default", "SPLIT": "train", "COLUMN": "normalized_text"}
    sizes = {"ROWS": 4, "HELD_OUT": 2, "STEPS": 1, "GROUP": 2, "PROMPTS": 1, "FRAMES": 4, "FULL": True}
    models = {"MODEL": str(speech_checkpoints / "base"), "JUDGE": "openai/whisper-tiny"}
    text = run(
        tmp_path, "speech_grpo", 1, False, VOICE=write_audio(tmp_path / "voice.wav", tone(1)), **models, **data, **sizes
    )
    assert "paired gain" in text and (tmp_path / "out/model/speech_tokenizer/model.safetensors").exists()


def test_gpu_check(tmp_path):
    (tmp_path / "checkout").symlink_to(ROOT)
    *_, shown = execute(tmp_path, "gpu_check", OPTIONS="--small layers")
    assert "| layers | 8-bit dequantisation |" in shown["data"]["text/markdown"]
