"""Folders that earlier releases have written resume as they were trained. Each release is run from the git history."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastmm.__main__ import main
from support import older_runs
from support.media import frames, write_video
from support.processes import ROOT, python
from support.stacks import package_folder

FORMAT_1, FORMAT_2 = "193cf69", "ed22be7"
THEIR_TRL = "1.20.0"  # the newest that those accept. The runs resume on the installed one
JOB = "train --model model --data rows.jsonl --reward mine.py:varied"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


@pytest.fixture(autouse=True)
def on_two_gpus(monkeypatch):
    """Those releases trained in one process whatever the machine, and their runs must go on in one."""
    monkeypatch.setattr("fastmm.api.launching.visible_gpus", lambda: 2)
    monkeypatch.setattr("fastmm.api.launching.call_in_processes", None)


def run_release(commit, *arguments):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {commit}")
    Path("release.tar").write_bytes(archive.stdout)
    Path("release").mkdir()
    subprocess.run(["tar", "xf", "release.tar", "-C", "release"], check=True)
    python(*arguments, PYTHONPATH=f"{Path('release').resolve()}:{ROOT / 'tests'}:{package_folder('trl', THEIR_TRL)}")


def stopped_at(step, folder="run"):
    """The folder as a kill after that step would have left it."""
    shutil.copytree(f"unbroken/checkpoint-{step}", f"{folder}/checkpoint-{step}")
    if Path("unbroken/fastmm_run.json").exists():
        shutil.copy("unbroken/fastmm_run.json", folder)


def assert_ends_as_unbroken(folder="run"):
    ends = [Path(name, "checkpoint-4") for name in (folder, "unbroken")]
    got, expected = (json.loads((end / "trainer_state.json").read_text())["log_history"] for end in ends)
    for name in ("learning_rate", "reward"):
        assert [log.get(name, 0) for log in got] == pytest.approx([log.get(name, 0) for log in expected])
    got, expected = (load_file(end / "adapter_model.safetensors") for end in ends)
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)


def test_a_run_of_format_2_keeps_every_setting_that_the_command_leaves_out(capsys):
    write_video("clip.mp4", frames(8), 4)
    clips = [{"prompt": older_runs.ASK, "video": "clip.mp4"}, {"prompt": older_runs.ASK, "image": "cat.png"}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, clips)))
    flags = "--load_in_16bit true --max_pixels 3136 --r 2 --learning_rate 0.01 --warmup_steps 0 --beta 0.1 --seed 5"
    flags += " --num_generations 4 --gradient_accumulation_steps 1 --num_iterations 2 --max_completion_length 4"
    flags += " --video_max_frames 4 --max_steps 4 --save_steps 1 --save_total_limit 4"
    run_release(FORMAT_2, "-m", "fastmm", *f"{JOB} {flags} --output_dir unbroken".split())
    assert "format" not in json.loads(Path("unbroken/fastmm_run.json").read_text())
    assert Path("unbroken/checkpoint-1/rollout_0.pt").exists()

    for folder, given in (("same", flags), ("bare", "")):
        stopped_at(1, folder)
        assert main(f"{JOB} {given} --output_dir {folder}".split()) == 0
        assert_ends_as_unbroken(folder)
        assert main(f"{JOB} {given} --output_dir {folder}".split()) == 0  # from a checkpoint of this release
    assert "sampled again" not in capsys.readouterr().err

    stopped_at(1)
    for other in ("--load_in_4bit true", "--max_pixels 6272", "--r 4", "--video_fps 1", "--reward number(column='n')"):
        Path("rows.jsonl").write_text("\n".join(json.dumps({**row, "n": 1}) for row in clips))
        with pytest.raises(SystemExit):
            main(f"{JOB} {other} --output_dir run".split())
        assert "run holds a run with" in capsys.readouterr().err


def test_a_run_of_format_2_on_plain_prompts_goes_on_without_a_chat_template():
    Path("rows.jsonl").write_text("\n".join(json.dumps({"prompt": f"{number} and"}) for number in range(4)))
    flags = "--learning_rate 0.01 --num_generations 4 --gradient_accumulation_steps 1 --max_completion_length 4"
    flags += " --max_steps 4 --save_steps 1 --save_total_limit 4"
    run_release(FORMAT_2, "-m", "fastmm", *f"{JOB} {flags} --output_dir unbroken".split())
    stopped_at(1)
    for steps in (2, 4):  # the second time, from a checkpoint of this release
        assert main(f"{JOB} {flags} --max_steps {steps} --output_dir run".split()) == 0
    assert_ends_as_unbroken()


@pytest.mark.parametrize("has_format", [False, True], ids=["without a format number", "with one"])
def test_a_rollout_of_an_earlier_trl_is_resumed_and_not_sampled_again(has_format):
    arguments = ("-m", "support.older_runs", "model", "unbroken", "2")
    if has_format:
        python(*arguments, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}:{package_folder('trl', THEIR_TRL)}")
    else:
        run_release(FORMAT_2, *arguments)
    assert ("format" in torch.load("unbroken/checkpoint-1/rollout_0.pt")) == has_format
    stopped_at(1)
    trainer = older_runs.trainer("model", "run", num_iterations=2)
    rollouts = []
    trainer.reward_funcs[0] = lambda **given: rollouts.append(trainer.state.global_step) or older_runs.varied(**given)
    trainer.train(resume_from_checkpoint=True)
    assert rollouts == [2]
    assert_ends_as_unbroken()


def test_a_scripts_run_of_format_1_goes_on_in_the_script_and_in_the_command():
    run_release(FORMAT_1, "-m", "support.older_runs", "model", "unbroken")
    assert not Path("unbroken/checkpoint-2/fastmm_adapter.json").exists()
    stopped_at(2)
    older_runs.trainer("model", "run").train(resume_from_checkpoint=True)
    assert_ends_as_unbroken()

    stopped_at(2, "command")
    assert main(f"{JOB} --load_in_16bit true --output_dir command".split()) == 0
    assert_ends_as_unbroken("command")
