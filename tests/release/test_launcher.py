"""`fastmm train --processes 2` as a user runs it, stops it and loses a process of it."""

import re
import signal
import sys

import psutil
import pytest
import torch

from fastmm.patches.trainer.recovery import output_dir
from support.jobs import printed_by, started, train_words, weights, write_project

LONG = "--processes 2 --gradient_accumulation_steps 1 --max_steps 60 --save_steps 5 --save_total_limit 20"


@pytest.fixture(scope="module")
def project(checkpoint, tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"), checkpoint("qwen2_5_vl"))


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_a_killed_process_ends_the_other_and_the_same_command_resumes(method, project):
    words, run = train_words(method, f"{LONG} --output_dir {method}"), project / method
    with started(words, project) as command:
        command.wait_for(run / "checkpoint-10")
        survivor, victim = command.workers()
        victim.kill()
        assert command.wait(60) == 2 and not survivor.is_running()
    assert command.printed.splitlines()[-1] == (
        "fastmm: Process 1 was killed by SIGKILL, as when the machine runs out of memory. "
        "The others have been stopped. The same command goes on from the last whole checkpoint."
    )
    assert "Traceback" not in command.printed and not (run / "adapter_config.json").exists()

    latest = output_dir.latest_whole(run)
    printed = printed_by(words, project)
    assert f"Resuming from {method}/{latest.name}." in printed
    assert re.findall(r"^step (\d+)", printed, re.MULTILINE)[0] == str(output_dir.step_of(latest) + 1)
    printed_by(train_words(method, f"{LONG} --output_dir unbroken-{method}"), project)
    torch.testing.assert_close(weights(run), weights(project / f"unbroken-{method}"), rtol=0, atol=0)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_to_the_command_saves_the_finished_steps_and_leaves_no_process(number, status, project):
    run = project / number.name
    with started(
        train_words("grpo", f"{LONG} --max_steps 9999 --save_steps 9999 --output_dir {run}"), project
    ) as command:
        command.wait_for(run / "completions/completions_00003.parquet")
        workers = command.workers()
        command.send_signal(number)
        assert command.wait(60) == status
        _, left = psutil.wait_procs(workers, 60 if number == signal.SIGKILL else 0)
        assert len(workers) == 2 and all(process.status() == psutil.STATUS_ZOMBIE for process in left)
    assert output_dir.step_of(output_dir.latest_whole(run)) >= 3
    assert "Traceback" not in command.printed
    if number != signal.SIGKILL:  # the launcher holds the store through which the processes say each thing once
        assert command.printed.count("before stopping") == 1


def test_a_mistake_is_reported_once_and_a_rewards_error_with_its_traceback(project):
    printed = printed_by(train_words("grpo", "--processes 2 --limit 3 --output_dir few"), project, 2)
    assert printed.splitlines() == [
        "fastmm: A step of --method grpo in 2 processes takes 8 rows, and there are 3 to train on. "
        "Give more, or lower --processes, --gradient_accumulation_steps or --per_device_train_batch_size."
    ]
    (project / "bad.py").write_text(
        "import os\ndef second(prompts, **_):\n return [1 / (1 - int(os.environ['RANK']))] * len(prompts)"
    )
    printed = printed_by(train_words("grpo", "--processes 2 --reward bad.py:second --output_dir bad"), project, 1)
    assert 'bad.py", line 3, in second' in printed and "Connection" not in printed


def test_eval_in_two_processes_prints_and_writes_what_one_does(project):
    job = "eval --model model --data rows.jsonl --reward mine.py:varied --max_completion_length 3"
    tables = []
    for count in (1, 2):
        printed = printed_by(f"{job} --processes {count} --output {count}.jsonl".split(), project)
        tables.append(re.findall(r"^varied .*", printed, re.MULTILINE))
    assert len(tables[0]) == 1 and tables[0] == tables[1]
    assert (project / "1.jsonl").read_text() == (project / "2.jsonl").read_text()


def test_under_accelerate_launch_no_more_processes_start(project):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    printed = printed_by(train_words("sft", "--processes 2 --output_dir outer"), project, 1, launcher=launcher)
    assert "--processes 2 is given under a launcher that has started 1" in printed
