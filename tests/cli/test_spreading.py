"""How many processes `fastmm train` has, and what they write. `tests/release/test_launcher.py` really launches them."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from fastmm.__main__ import main
from fastmm.api import launching
from fastmm.cli.runs.config import TooFewRows
from fastmm.cli.runs.record import RunRecord
from fastmm.cli.runs.spreading import process_count, run_job
from fastmm.report import held_out, run_log
from support.jobs import train_words, write_project
from support.pairs import results_of_a_pair

JOB = "--held_out 3 --output_dir run --save_steps 1"


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(launching, "visible_gpus", lambda: 2)


@pytest.fixture(scope="module")
def begun_in_one(checkpoint, tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("project"), checkpoint("qwen2_5_vl"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(train_words("grpo", f"{JOB} --max_steps 1")) == 0
    return folder


@pytest.fixture
def project(begun_in_one, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(begun_in_one, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ({}, {}, 2),
        ({"processes": 1}, {}, 1),
        ({"device_map": "auto"}, {}, 1),
        ({"use_cpu": True}, {}, 1),
        ({"use_cpu": True, "processes": 3}, {}, 3),
        ({}, {"WORLD_SIZE": "4"}, 4),
        ({}, {"ACCELERATE_DYNAMO_MODE": "default"}, 1),
        ({"processes": 0}, {}, "--processes 0 must be a whole number"),
        ({"processes": 3}, {}, "--processes 3 needs a GPU for each, and 2 can be used"),
        ({"processes": 2, "device_map": "auto"}, {}, "--device_map auto places one model"),
        ({"processes": 2}, {"WORLD_SIZE": "4"}, "under a launcher that has started 4"),
    ],
)
def test_the_number_of_processes_on_two_gpus(flags, variables, expected, two_gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, **variables})
    flags = {"output_dir": str(tmp_path), **flags}
    if isinstance(expected, int):
        assert process_count(flags) == expected
        return
    with pytest.raises(ValueError, match=expected):
        process_count(flags)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_run_that_began_in_one_process_goes_on_in_one_on_two_gpus(has_record, project, two_gpus, said, monkeypatch):
    monkeypatch.setattr(launching, "call_in_processes", None)
    if not has_record:
        os.remove("run/checkpoint-1/fastmm_run.json")
    assert main(train_words("grpo", f"{JOB} --max_steps 2")) == 0
    assert "Resuming from run/checkpoint-1." in said and any("--processes 2 uses them all" in line for line in said)


def test_by_default_a_job_with_too_few_rows_for_every_gpu_uses_fewer(two_gpus, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise TooFewRows("too few", processes=1)

    monkeypatch.setattr(launching, "call_in_processes", refuse)
    ran = []
    run_job(ran.append, {"output_dir": str(tmp_path)})
    assert len(ran) == 1
    with pytest.raises(TooFewRows):
        run_job(ran.append, {"output_dir": str(tmp_path), "processes": 2})


def in_two(folder, *commands):
    os.chdir(folder)
    statuses = []
    for words in commands:
        try:
            statuses.append(main(words))
        except SystemExit as stop:
            statuses.append(stop.code)
    return statuses


@pytest.mark.slow
def test_two_processes_take_over_a_run_with_its_step_and_write_and_say_each_thing_once(project, capsys):
    def scored(moment):
        return [(group["row"], group["completions"], group["rewards"]) for group in held_out.read(Path("run"), moment)]

    before = scored("before")
    Path("run/report/held_out_before.json").unlink()
    larger = train_words("grpo", f"{JOB} --max_steps 2 --gradient_accumulation_steps 4")
    statuses, printed = results_of_a_pair(in_two, os.getcwd(), larger, train_words("grpo", f"{JOB} --max_steps 2"))
    assert statuses == [[2, 0]] * 2 and "for each process, and it had 1 where this has 2" in printed
    for text in ("its size by gradient_accumulation_steps=2", "Before training", "95% interval", "The model is in run"):
        assert printed.count(text) == 1, text
    assert re.findall(r"^step (\d)", printed, re.MULTILINE) == ["2"]

    assert scored("before") == before and [row for row, *_ in scored("after")] == [0, 1, 2]
    first, second = ([group["row"] for group in entry.groups] for entry in run_log.read(Path("run")) if entry.groups)
    assert len(first) == len(second) == 4 and len({*first, *second}) == 8
    assert RunRecord.read(Path("run/checkpoint-2")).processes == 2

    assert main(train_words("grpo", f"{JOB} --max_steps 3")) == 0  # and one process takes it back
    assert json.loads(Path("run/fastmm_run.json").read_text())["settings"]["gradient_accumulation_steps"] == 4
