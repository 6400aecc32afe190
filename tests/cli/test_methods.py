"""`fastmm train --method`, with the data flags, the held-out scores, and what a run hands on to the next."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fastmm
from fastmm.__main__ import main
from fastmm.cli.runs import scores
from fastmm.cli.runs.config import RunConfig
from fastmm.models.loading.source import ModelSource
from fastmm.report import held_out, run_log
from support.data import picture

ROWS = "--data rows.jsonl --columns question=ask"
OWN = {
    "sft": "--columns answer=good",
    "dpo": "--columns chosen=good rejected=bad",
    "kto": "--columns completion=good label=liked",
    "rloo": "--reward mine.py:varied --num_generations 4 --max_completion_length 3",
    "distill": "--teacher_hint {good} --max_completion_length 3",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows()
    Path("mine.py").write_text("def varied(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]")


def write_rows(has_media=True):
    rows = [{"ask": f"Is it {n}?", "good": "yes", "bad": "no way", "liked": n < 5} for n in range(12)]
    for number, row in enumerate(rows if has_media else ()):
        row["image"] = f"{number}.png"
        picture(number).save(row["image"])
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


def train(model, method, flags="", out="run"):
    words = f"train --method {method} --model {model} {ROWS} {OWN.get(method, '')} --output_dir {out} {flags}"
    assert main([*words.split(), "--load_in_16bit", "--warmup_steps", "0", "--lr_scheduler_type", "constant"]) == 0
    return load_file(f"{out}/adapter_model.safetensors")


def losses(text):
    return list(map(float, re.search(r"loss is (\S+) before training, and (\S+) after", text).groups()))


@pytest.mark.parametrize("method", OWN)
def test_each_method_trains_on_the_engine_with_held_out_rows_and_leaves_its_pages(checkpoint, capsys, said, method):
    weights = train(checkpoint("llava"), method, "--held_out 4 --max_steps 2")
    assert any(value.any() for name, value in weights.items() if "lora_B" in name)
    assert any("runs on the shared path" in line for line in said)
    printed = capsys.readouterr().out
    if method in ("sft", "dpo"):
        before, after = losses(printed)
        assert after < before
    assert ("95% interval" if method == "rloo" else "before training") in printed
    record = json.loads(Path("run/fastmm_run.json").read_text())["settings"]
    assert (record["method"], record["rows"], record["held_out"]) == (method, 8, 4)
    assert Path("run/report.html").exists() and "rows.jsonl" in Path("run/README.md").read_text()


@pytest.mark.release
@pytest.mark.parametrize("has_media", [True, False])
@pytest.mark.parametrize("method", OWN)
def test_each_method_resumes_to_the_weights_of_an_unbroken_run_and_exports(checkpoint, method, has_media):
    write_rows(has_media)
    model = checkpoint("llava" if has_media else "llama")
    unbroken = train(model, method, "--held_out 2 --max_steps 3", "unbroken")
    train(model, method, "--held_out 2 --max_steps 1")
    torch.testing.assert_close(train(model, method, "--held_out 2 --max_steps 3"), unbroken)
    assert main(["export", "run", "merged"]) == 0


def test_text_goes_through_the_same_reader_and_is_never_cut(checkpoint):
    long = {"ask": "Say it. " * 150, "good": "the end"}
    Path("rows.jsonl").write_text(json.dumps(long))
    train(checkpoint("llama"), "sft", "--max_seq_length 64")
    (entry,) = run_log.read(Path("run"))
    assert entry.metrics["loss"] > 0 and "the end" in entry.groups[0]["completions"][0]


def test_kto_does_not_read_a_file_that_is_sorted_by_label_in_its_order(checkpoint):
    train(checkpoint("llava"), "kto", "--gradient_accumulation_steps 1 --max_steps 2")
    seen = [group["row"] for entry in run_log.read(Path("run")) for group in entry.groups]
    assert len(set(seen)) == 8 and seen != sorted(seen)


def test_a_teacher_is_loaded_and_one_of_another_vocabulary_is_refused(checkpoint, capsys, monkeypatch):
    student = checkpoint("llama")
    write_rows(has_media=False)
    train(student, "sft", "--max_steps 1 --learning_rate 0.1", "taught")
    loaded, load = [], ModelSource.load_model
    monkeypatch.setattr(ModelSource, "load_model", lambda *args, **kwargs: loaded.append(1) or load(*args, **kwargs))
    job = f"train --method distill --model {student} {ROWS} --max_completion_length 3 --max_steps 1 --output_dir run"
    assert main([*job.split(), "--teacher", "taught", "--load_in_16bit"]) == 0
    assert run_log.read(Path("run"))[0].metrics["loss"] > 1e-3 and len(loaded) == 2

    config = json.loads(Path(student, "config.json").read_text())
    Path("other").mkdir()
    Path("other/config.json").write_text(json.dumps({**config, "vocab_size": 4321}))
    with pytest.raises(SystemExit):
        main([*job.split(), "--teacher", "other"])
    assert "has a vocabulary of 4321 tokens" in capsys.readouterr().err


def test_a_run_hands_its_wording_and_its_scores_on_to_the_next_and_to_the_export(checkpoint, monkeypatch, capsys):
    scored, evaluate = [], scores.evaluate
    monkeypatch.setattr(scores, "evaluate", lambda *args, **kwargs: scored.append(1) or evaluate(*args, **kwargs))
    scoring = "--held_out 3 --reward mine.py:varied --max_completion_length 3"
    train(checkpoint("llava"), "sft", f"{scoring} --max_steps 1 --system Look. --template Q:{{question}}", "warm")
    grpo = f"{scoring} {OWN['sft']} --max_steps 1 --num_generations 2 --gradient_accumulation_steps 1"
    train("warm", "grpo", grpo)
    assert len(scored) == 3 and held_out.read(Path("run"), "before") == held_out.read(Path("warm"), "after")
    train("warm", "grpo", grpo)
    assert len(scored) == 3
    train("warm", "grpo", f"{grpo} --system Count.", "other")
    assert len(scored) == 5

    after = held_out.read(Path("run"), "after")
    assert all(re.fullmatch(r"system: Look\.\nuser: Q:Is it \d+\?", group["prompt"]) for group in after)
    trained_on = {group["prompt"] for entry in run_log.read(Path("run")) for group in entry.groups}
    assert trained_on and trained_on.isdisjoint(group["prompt"] for group in after)

    assert main(["export", "run", "merged"]) == 0
    assert main(f"eval --model merged {ROWS} {scoring} --output merged.jsonl".split()) == 0
    lines = list(map(json.loads, Path("merged.jsonl").read_text().splitlines()))
    assert [(line["prompt"], line["completions"]) for line in lines] == [(g["prompt"], g["completions"]) for g in after]
    Path("new.jsonl").write_text('{"question": "New?"}')
    result = fastmm.evaluate(*fastmm.FastModel.from_pretrained("run"), "new.jsonl", lambda **_: [0], max_new_tokens=1)
    assert result.rows[0]["prompt"] == "system: Look.\nuser: Q:New?"


def test_a_reward_model_is_named_by_its_folder_in_train_eval_and_check(checkpoint, capsys):
    model = checkpoint("llama")
    write_rows(has_media=False)
    AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained("critic")
    AutoTokenizer.from_pretrained(model).save_pretrained("critic")
    scoring = "--reward critic --max_completion_length 3 --held_out 2"
    train(model, "grpo", f"{scoring} --max_steps 1 --num_generations 2 --gradient_accumulation_steps 1")
    assert "rewards/critic/mean" in run_log.read(Path("run"))[0].metrics
    assert main(f"eval --model run {ROWS} {scoring} --output again.jsonl".split()) == 0
    again = [json.loads(line)["rewards"]["critic"][0] for line in Path("again.jsonl").read_text().splitlines()]
    assert again == pytest.approx([group["rewards"]["critic"][0] for group in held_out.read(Path("run"), "after")])
    assert main(f"check --model run {ROWS} {scoring}".split()) == 0 and "Rewards vary in 4" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("git"), reason="the hub reads a .gitignore as git does")
def test_an_upload_of_the_folder_has_the_model_and_none_of_the_data(checkpoint):
    Path("run").mkdir()
    Path("run/.gitignore").write_text("*.bin")
    train(checkpoint("llava"), "sft", "--held_out 2 --reward mine.py:varied --max_new_tokens 2 --max_steps 1")
    subprocess.run(["git", "init", "--quiet", "run"], check=True)
    files = subprocess.check_output(
        ["git", "-C", "run", "ls-files", "--others", "--exclude-standard"], text=True
    ).split()
    assert {"README.md", "adapter_model.safetensors"} <= set(files) and "training_args.bin" not in files
    assert [file for file in files if file.endswith(".jpg") or b"Is it" in Path("run", file).read_bytes()] == []


def test_a_run_that_trains_on_drops_its_earlier_score(checkpoint, monkeypatch):
    scoring = "--held_out 2 --reward mine.py:varied --max_new_tokens 2"
    train(checkpoint("llava"), "sft", f"{scoring} --max_steps 1")
    monkeypatch.setattr("trl.SFTTrainer.train", mock.Mock(side_effect=KeyboardInterrupt))
    for steps, is_kept in ((1, True), (2, False)):
        with pytest.raises(SystemExit):
            train(checkpoint("llava"), "sft", f"{scoring} --max_steps {steps}")
        assert (held_out.read(Path("run"), "after") is not None) == is_kept


def test_a_reward_that_fails_after_training_costs_neither_the_model_nor_the_replies(checkpoint):
    Path("mine.py").write_text(
        "import os\ndef late(prompts, **_):\n    assert not os.path.exists('run/adapter_config.json'), 'busy'\n"
        "    return [0] * len(prompts)"
    )
    with pytest.raises(AssertionError, match="busy"):
        train(checkpoint("llava"), "sft", "--held_out 2 --reward mine.py:late --max_steps 1 --max_new_tokens 2")
    assert len(Path("run/unscored_after.jsonl").read_text().splitlines()) == 2
    assert Path("run/report.html").exists() and Path("run/trainer_state.json").exists()


@pytest.mark.parametrize(("method", "fault"), [("sft", "`answer`"), ("dpo", "`chosen`"), ("distill", "`good`")])
def test_check_reads_rows_as_the_method_does(checkpoint, capsys, method, fault):
    command = f"check --method {method} --model {checkpoint('llava')} {ROWS} {OWN[method]} --output_dir run".split()
    assert main([*command, "--held_out", "2"]) == 0
    assert "2 of the rows are held out" in (text := capsys.readouterr().out) and "fits a T4" in text
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace('"good": "yes"', '"good": null', 1))
    assert main(command) == 1 and not Path("run").exists()
    assert re.search(f"FAULT Row 0: .*needs the column {fault}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "width", "rate"),
    [({}, 576, 2.1e-3), ({}, 2048, 6e-4), ({}, 8192, 3e-4), ({"full_finetuning": True}, 576, 2e-5)],
)
def test_the_default_rate_of_lora_rises_as_the_model_narrows(flags, width, rate):
    assert RunConfig.from_flags({"method": "sft", "output_dir": "run", **flags}, width).args.learning_rate == rate
