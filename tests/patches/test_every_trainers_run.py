"""What a GRPO run has around its steps, on each of the other trainers."""

import json
import signal

import datasets
import pytest
import torch
import transformers

import fastmm
from fastmm import FastModel, PatchError, RowError
from fastmm.report import run_log
from fastmm.report.page import write_report
from support import oracle
from support.data import picture, text_rows, user
from support.media import frames
from support.runs import load, nudge, trainable
from support.trainers import METHODS, answered, make_trainer

pytestmark = pytest.mark.parametrize("method", METHODS)


@pytest.fixture
def rows(method, tmp_path):
    for number in range(8):
        picture(number).save(tmp_path / f"{number}.png")
    paths = [{"prompt": [user("What?")], "image": str(tmp_path / f"{row}.png"), "number": row} for row in range(8)]
    return [{**row, "teacher_images": None} if method == "hint" else row for row in answered(method, paths)]


@pytest.fixture
def trainer(checkpoint, method, tmp_path):
    """Builds a trainer of four steps, each of two rows, from an adapter that has been trained before."""

    def build(data, folder="out", family="llava", **settings):
        model, processor = load(checkpoint(family), use_gradient_checkpointing=False, target_modules=["v_proj"])
        nudge(model, 1)
        own = {"max_steps": 4, "learning_rate": 0.1, "gradient_accumulation_steps": 3 if method == "rloo" else 1}
        return make_trainer(method, model, processor, data, output_dir=str(tmp_path / folder), **own | settings)

    return build


def assert_same_weights(left, right):
    torch.testing.assert_close(trainable(left.model), trainable(right.model), rtol=0, atol=0)


def test_a_corrupt_file_stops_the_run_after_a_checkpoint_that_resumes_to_the_same_weights(trainer, rows, tmp_path):
    unbroken = trainer(rows, "unbroken")
    unbroken.train()
    (tmp_path / "5.png").write_bytes(b"not a picture")
    with pytest.raises(RowError, match=r"Row 5: .*5\.png.*on_bad_row"):
        trainer(rows).train()
    picture(5).save(tmp_path / "5.png")
    resumed = trainer(rows)
    nudge(resumed.model, 7)  # so that the reference can only come from the checkpoint
    for weight in resumed.fastmm.policy.reference_weights.values():
        weight += 1
    resumed.train(resume_from_checkpoint=str(tmp_path / "out/checkpoint-2"))
    assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize("is_streamed", [False, True], ids=["a dataset", "a stream"])
def test_a_bad_row_is_skipped_and_counted_if_asked(trainer, rows, tmp_path, is_streamed):
    data = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    data = data.to_iterable_dataset() if is_streamed else data
    (tmp_path / "3.png").unlink()
    skipping = trainer(data, on_bad_row="skip")
    skipping.train()
    assert [log["skipped_rows"] for log in skipping.state.log_history[:4]] == [0, 1, 1, 1]


class StopButton(transformers.TrainerCallback):
    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == 3:
            signal.raise_signal(signal.SIGINT)


def test_the_stop_button_saves_the_finished_steps(trainer, rows, tmp_path):
    unbroken = trainer(rows, "unbroken")
    unbroken.train()
    stopped = trainer(rows, extra={"callbacks": [StopButton]})
    with pytest.raises(KeyboardInterrupt):
        stopped.train()
    assert [folder.name for folder in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-3"]
    stopped.remove_callback(StopButton)
    stopped.train(resume_from_checkpoint=True)
    assert_same_weights(stopped, unbroken)


def test_the_log_is_short_and_the_report_has_the_rows_of_training_and_evaluation(
    trainer, rows, tmp_path, capsys, method
):
    settings = {"max_steps": 2, "log_completions": True, "eval_strategy": "steps", "eval_steps": 2}
    if method not in ("sft", "dpo", "kto"):
        settings["num_completions_to_print"] = 0
    logging = trainer(rows, extra={"eval_dataset": rows[4:]}, **settings)
    logging.add_callback(transformers.PrinterCallback)
    fastmm.patches.trainer.logs.shorten_lines(logging.callback_handler.callbacks)
    logging.train()
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("step ", "eval "))]
    assert [line[:6] for line in lines] == ["step 1", "step 2", "eval 2"]
    assert all("  loss " in line and len(line) < 110 for line in lines)

    first, _, held_out = run_log.read(tmp_path / "out")
    assert [group["row"] for group in first.groups] == [0, 1] and first.metrics["seconds/policy"] > 0
    assert all(
        group["prompt"] == "What?" and group["media"][0]["thumbnail"] for group in first.groups + held_out.groups
    )
    if method in ("sft", "dpo", "kto"):
        assert first.groups[0]["completions"] == (["cat", "a dog"] if method == "dpo" else ["cat"])
    assert '"eval_loss"' in write_report(tmp_path / "out").read_text()


def test_video_shrinks_to_the_budget_and_the_adapter_records_how_rows_were_read(checkpoint, tmp_path, method):
    model, processor = FastModel.from_pretrained(checkpoint("qwen2_5_vl"), 90, torch.float32, load_in_4bit=False)
    model = FastModel.get_peft_model(model, r=4)
    film = {"prompt": [user("What?")], "video": frames(16, size=(112, 112)), "number": 0}
    settings = {"max_steps": 1, "video_max_frames": 12, "learning_rate": 0.1}
    trainer = make_trainer(method, model, processor, answered(method, [film] * 4), output_dir=str(tmp_path), **settings)
    trainer.train()
    trainer.save_model()
    assert json.loads((tmp_path / "fastmm_adapter.json").read_text())

    loaded, its_processor = FastModel.from_pretrained(tmp_path, dtype=torch.float32, load_in_4bit=False)
    torch.testing.assert_close(trainable(loaded), trainable(model))
    policy = fastmm.Policy(loaded, its_processor, max_completion_length=0)
    (prompt,) = policy.encode([film])
    assert policy.reader.settings.video_max_frames == 12 and len(prompt) <= 90 < sum(prompt.wanted_tokens.values())

    loaded.save_pretrained_merged(tmp_path / "merged", its_processor, save_method="merged_16bit")
    merged, plain_processor = oracle.load_plain(tmp_path / "merged")
    inputs = oracle.encode(plain_processor, [user(picture(0), "What?")])
    expected = oracle.row_logprobs(model, inputs, [5, 6])
    torch.testing.assert_close(oracle.row_logprobs(merged, inputs, [5, 6]), expected, rtol=0, atol=0.05)


def test_use_vision_false_trains_on_the_text_alone(trainer, rows):
    with_media = trainer(rows, max_steps=1, use_vision=False)
    with_media.train()
    without = trainer([{**row, "image": None} for row in rows], max_steps=1)
    without.train()
    assert_same_weights(with_media, without)


def test_under_sharding_nothing_is_trained_without_its_media(trainer, rows, monkeypatch, method, said):
    monkeypatch.setattr(fastmm.patches.trainer.sharding, "unsupported_technique", lambda *_: "FSDP1")
    if method in ("sft", "dpo", "kto"):
        sharded = trainer(rows, max_steps=1)
        assert "pixel_values" in next(iter(sharded.get_train_dataloader()))
    else:
        with pytest.raises(PatchError, match=r"under FSDP.*cannot take rows with image"):
            trainer(rows)
        if method == "hint":
            return
        sharded = trainer(datasets.Dataset.from_list(text_rows(4)[0]), family="llama", max_steps=1)
    assert sharded.train().global_step == 1 and not hasattr(sharded, "fastmm")
    assert sum("cannot run under FSDP" in line for line in said) == 1
