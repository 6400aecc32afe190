import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

import fastmm
from fastmm.__main__ import main
from fastmm.preflight.preview import model_pictures
from fastmm.prompts.builder import PromptBuilder
from support import oracle
from support.data import picture, user
from support.media import frames, tone, write_audio, write_video


@pytest.fixture
def weightless(checkpoint, tmp_path):
    return shutil.copytree(
        checkpoint("qwen2_5_omni"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    picture(0, (56, 56)).save(tmp_path / "small.png")
    picture(1, (112, 112)).save(tmp_path / "large.png")
    write_video(tmp_path / "a.mp4", frames(32, size=(448, 336)))
    write_audio(tmp_path / "a.wav", tone(2))
    media = [
        {"image": "small.png"},
        {"image": "large.png"},
        {"image": "small.png"},
        {"video": "a.mp4"},
        {"audio": "a.wav"},
        {},
    ]

    def write(*more):
        (tmp_path / "rows.jsonl").write_text(
            "\n".join(json.dumps({"problem": "What?", "answer": 1, **row}) for row in (*media, *more))
        )
        return str(tmp_path / "rows.jsonl")

    return write


def test_tokens_by_medium_without_weights(data, weightless):
    report = fastmm.check(data(), weightless, max_seq_length=4096)
    assert report.ok and report.rows == 6 and report.over_budget == 0
    # 28 x 28 pixels make a token; 16 frames make 8 pairs of 16 x 12; a second of sound makes 25.
    assert [report.tokens[kind] for kind in ("image", "video", "audio")] == [(4, 16), (1536, 1536), (50, 50)]


def test_every_fault_is_listed_and_the_command_exits_non_zero(data, weightless, tmp_path, capsys):
    (tmp_path / "bad.mp4").write_text("no film")
    faults = [
        {"image": "gone.png"},
        {"video": "bad.mp4"},
        {"problem": "<image><image>", "image": "small.png"},
        {"problem": "x" * 5000},
    ]
    assert main(["check", data(), "--model", str(weightless)]) == 0
    assert main(["check", data(*faults), "--model", str(weightless)]) == 1
    output, progress = capsys.readouterr()
    lines = [line for line in output.splitlines() if line.startswith("FAULT")]
    expected = ["gone.png does not exist", "bad.mp4 cannot be read", "2 image placeholder", "context of 4096"]
    assert all(
        f"Row {6 + at}" in line and words in line for at, (line, words) in enumerate(zip(lines, expected, strict=True))
    )
    assert "10/10" in progress and "10 row(s) checked, 4 fault(s)" in output


def test_each_suggested_setting_does_fit(data, weightless):
    tight = {"max_seq_length": 500, "max_completion_length": 100}
    report = fastmm.check(data(), weightless, **tight)
    assert report.ok and report.over_budget == 1 and len(report.suggestions) == 2
    for settings in report.suggestions:
        assert fastmm.check(data(), weightless, **tight | settings).over_budget == 0


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_the_suggested_image_size_fits_every_row(checkpoint, family):
    rows = [{"problem": "?", "images": [picture(0, (112, 112))] * count} for count in (1, 3, 2)]
    longest = fastmm.check(rows, checkpoint(family)).tokens["total"][1]
    tight = {"max_seq_length": longest - 20, "max_completion_length": 1}
    _, settings = fastmm.check(rows, checkpoint(family), **tight).suggestions
    assert list(settings) == ["max_pixels"]
    assert fastmm.check(rows, checkpoint(family), **tight | settings).over_budget == 0


def test_costly_images_get_a_suggestion_which_the_flag_takes(checkpoint, tmp_path, capsys, data):
    picture(0, (840, 840)).save(tmp_path / "photo.png")
    (tmp_path / "a.jsonl").write_text('{"problem": "?", "image": "photo.png"}')
    command = ["check", str(tmp_path / "a.jsonl"), "--model", checkpoint("qwen2_5_vl")]
    assert main([*command, "--max-pixels", str(840 * 840)]) == 0
    # 28 x 28 pixels make a token.
    assert re.search(r"up to 900 tokens.* max_pixels=409600 .* take 484\.", capsys.readouterr().out)
    assert main([*command, "--min-pixels", str(896 * 896), "--max-pixels", str(896 * 896)]) == 0
    assert re.search(r"image +1 +1024", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        ([{"problem": "?", "completions": ["a"]}], "Row 0: The column `completions`"),
        ([{"problem": "?", "image": picture(0)}, {"problem": "<image>"}], "Row 1: The prompt has 1 image placeholder"),
        (datasets.Dataset.from_dict({"problem": ["?", ""]}).to_iterable_dataset(), "Row 1: It has no prompt"),
    ],
)
def test_what_the_trainer_would_refuse_is_a_fault(checkpoint, rows, fault):
    (found,) = fastmm.check(rows, checkpoint("qwen2_5_vl")).faults
    assert found.startswith(fault)


def test_a_column_that_is_used_or_left_out_is_in_the_report(checkpoint):
    report = fastmm.check([{"problem": "?", "img": picture(0, (56, 56)), "wav": "a.wav"}], checkpoint("qwen2_5_vl"))
    assert report.tokens["image"] == (4, 4)
    assert "`img` is given to the model" in str(report) and "not given the audio in the column `wav`" in str(report)


def test_the_preview_is_written(data, weightless, tmp_path):
    assert main(["check", data(), "--model", str(weightless), "--preview", str(tmp_path / "new/seen.png")]) == 0
    sheet = np.asarray(Image.open(tmp_path / "new/seen.png"))
    assert (sheet == picture(1).getpixel((0, 0))).all(2).sum() >= 28 * 28


@pytest.mark.parametrize(("family", "side"), [("qwen2_5_vl", 56), ("qwen3_vl", 64), ("smolvlm", 32)])
def test_the_preview_shows_the_sampled_frames_at_the_models_size(checkpoint, family, side):
    processor, film = oracle.load_plain(checkpoint(family))[1], frames(8, size=(side, side))
    prompt = PromptBuilder(processor).encode([user({"type": "video", "video": film, "nframes": 4}, "?")])
    labels, pictures = zip(*model_pictures(prompt, processor), strict=True)
    assert labels == tuple(f"{second}.0 s, {side}x{side}" for second in range(4))
    assert np.array_equal(np.stack(pictures), film[::2])


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [("length", 0, "Rewards vary in 4 of 4"), ("never", 1, "Rewards vary in none"), ("none", 1, "None or NaN")],
)
def test_a_reward_is_tried_on_sampled_groups(data, checkpoint, tmp_path, capsys, name, code, words):
    (tmp_path / "rewards.py").write_text(
        "def length(completions, **_): return [sum(map(ord, c[0]['content'])) for c in completions]\n"
        "async def never(answer, **_): return [0.0 for _ in answer]\n"
        "def none(prompts, **_): return [None for _ in prompts]\n"
    )
    options = ["--reward", f"{tmp_path}/rewards.py:{name}", "--max-completion-length", "8", "--video-max-frames", "2"]
    assert main(["check", data(), "--model", checkpoint("qwen2_5_omni"), *options]) == code
    assert words in capsys.readouterr().out


@pytest.mark.slow
def test_the_installed_command_finds_a_reward_module_and_names_a_missing_file(weightless, tmp_path):
    (tmp_path / "mine.py").write_text("def reward(**_): pass")
    command = [
        Path(sys.executable).with_name("fastmm"),
        "check",
        "gone.jsonl",
        "--model",
        weightless,
        "--reward",
        "mine:reward",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "gone.jsonl is not a file" in done.stderr and "Traceback" not in done.stderr
