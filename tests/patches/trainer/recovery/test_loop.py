"""However a run ends, its finished steps are saved, and resuming gives the weights of the unbroken run."""

import errno
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from fastmm.patches.trainer.recovery import signals
from fastmm.utils.logging import warn_once
from support.data import text_rows
from support.runs import Reward, load, make_trainer, trainable

STEPS = 4


def press_stop():
    signal.raise_signal(signal.SIGINT)


def terminate():
    assert callable(signal.getsignal(signal.SIGTERM))  # or this would end the tests
    signal.raise_signal(signal.SIGTERM)


def fail():
    raise ConnectionError


def fill_the_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def at(event, step, action):
    """A callback that acts once, when `step` steps have finished."""
    actions = [action]

    def act(self, args, state, *_, **__):
        if state.global_step == step and actions:
            actions.pop()()

    return type(f"At_{event}", (TrainerCallback,), {event: act})()


class ActingReward(Reward):
    def __init__(self, step, action):
        super().__init__()
        self.step, self.actions = step, [action]

    def __call__(self, trainer_state, **columns):
        if trainer_state.global_step == self.step and self.actions:
            self.actions.pop()()
        return super().__call__(**columns)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.name != "README.md")


@pytest.fixture(scope="module")
def grpo(checkpoint):
    def build(folder, *callbacks, reward=None, **settings):
        settings = {"max_steps": STEPS, "optim": "adamw_torch", "learning_rate": 0.01, **settings}
        settings |= {"lr_scheduler_type": "linear", "max_completion_length": 3, "shuffle_dataset": True}
        rows = text_rows(3)[0]
        extra = {"callbacks": list(callbacks), "reward_funcs": reward or Reward(), "eval_dataset": rows[:1]}
        model, tokenizer = load(checkpoint("llama"), use_gradient_checkpointing=False, target_modules=["v_proj"])
        return make_trainer(model, tokenizer, rows, output_dir=str(folder), extra=extra, **settings)

    return build


@pytest.fixture(scope="module")
def unbroken(grpo, tmp_path_factory):
    trainer = grpo(tmp_path_factory.mktemp("unbroken"))
    trainer.train()
    return trainable(trainer.model)


def assert_resumes_to(expected, trainer):
    trainer.train(resume_from_checkpoint=True)
    assert trainer.state.global_step == trainer.args.max_steps
    torch.testing.assert_close(trainable(trainer.model), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("event", "step", "action", "raised"),
    [
        pytest.param("on_substep_end", 2, press_stop, KeyboardInterrupt, marks=pytest.mark.every_release),
        ("on_substep_end", 3, terminate, SystemExit),  # in the first step of the second epoch
        ("on_log", STEPS, fail, ConnectionError),
    ],
)
def test_the_same_trainer_goes_on_after_a_stop(grpo, unbroken, tmp_path, event, step, action, raised):
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    trainer = grpo(tmp_path, at(event, step, action))
    with pytest.raises(raised):
        trainer.train()
    assert names_in(tmp_path) == [f"checkpoint-{step}"]
    assert list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))) == handlers
    assert_resumes_to(unbroken, trainer)


def test_signals_wait_for_the_optimizer_and_for_the_checkpoint(grpo, unbroken, tmp_path, monkeypatch):
    trainer = grpo(tmp_path, at("on_optimizer_step", 1, press_stop))
    monkeypatch.setattr(trainer, "_save_scaler", lambda folder: (press_stop(), press_stop()))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert names_in(tmp_path) == ["checkpoint-2"]
    assert_resumes_to(unbroken, grpo(tmp_path))


def test_a_stop_during_a_regular_checkpoint_lets_it_finish_and_writes_no_second(grpo, tmp_path, monkeypatch):
    writes = []
    trainer = grpo(
        tmp_path, at("on_save", 1, (tmp_path / "checkpoint-1/added").touch), save_strategy="steps", save_steps=1
    )
    monkeypatch.setattr(trainer, "_save_scaler", lambda folder: (press_stop(), writes.append(folder)))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert len(writes) == 1 and names_in(tmp_path) == ["checkpoint-1"] and (tmp_path / "checkpoint-1/added").exists()


def test_a_reward_function_cannot_swallow_the_stop_button(grpo, tmp_path):
    def swallow():
        with pytest.raises(KeyboardInterrupt):
            press_stop()

    with pytest.raises(KeyboardInterrupt):
        grpo(tmp_path, reward=ActingReward(1, swallow)).train()
    assert names_in(tmp_path) == ["checkpoint-1"]


@pytest.mark.parametrize(("stop", "raised"), [(press_stop, KeyboardInterrupt), (terminate, SystemExit)])
def test_one_signal_stops_a_reward_that_waits_for_its_thread_pool(grpo, tmp_path, monkeypatch, stop, raised):
    def hang():
        with ThreadPoolExecutor(1) as pool:
            calls.append(pool.submit(answer.wait, 60))
            stop()

    monkeypatch.setattr(signals, "PATIENCE_SECONDS", 0.05)
    calls, answer = [], threading.Event()
    with pytest.raises(raised):
        grpo(tmp_path, reward=ActingReward(1, hang)).train()
    assert names_in(tmp_path) == ["checkpoint-1"] and not calls[0].done()
    answer.set()


def test_a_stop_while_other_values_stand_in_for_the_weights_saves_the_trained_ones(grpo, unbroken, tmp_path):
    def swap_and_stop():
        for weight in trainer.model.parameters():
            if weight.requires_grad:
                weight.data = torch.zeros_like(weight)
        press_stop()

    trainer = grpo(tmp_path, reward=ActingReward(3, swap_and_stop))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert_resumes_to(unbroken, trainer)


def test_a_stop_during_an_evaluation_changes_nothing(grpo, unbroken, tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    with pytest.raises(KeyboardInterrupt):
        grpo(tmp_path, reward=ActingReward(2, press_stop), **settings).train()
    assert_resumes_to(unbroken, grpo(tmp_path, **settings))


def test_an_error_in_the_optimizer_is_saved_for_in_another_thread_too(grpo, tmp_path, said):
    def break_the_optimizer():
        weights.update(trainable(trainer.model))
        trainer.optimizer.optimizer.register_step_pre_hook(fill_the_disk)

    def train():
        with pytest.raises(OSError):
            trainer.train()

    weights = {}
    trainer = grpo(tmp_path, at("on_step_end", 1, break_the_optimizer))
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    saved = peft.load_peft_weights(str(tmp_path / "checkpoint-1"), device="cpu")
    torch.testing.assert_close(saved, {name.replace(".default", ""): value for name, value in weights.items()})
    assert "during an update" in said[-1]


@pytest.mark.every_release
def test_a_rollout_that_serves_several_steps_is_kept_and_a_later_epoch_has_its_own_order(grpo, tmp_path, said):
    settings = {"num_iterations": 2, "max_steps": 10, "beta": 0.1}
    whole = grpo(tmp_path / "whole", **settings)
    whole.train()
    order = [number for number, *_ in whole.reward_funcs[0].seen[::4]]
    assert order[4] != order[1]
    with pytest.raises(KeyboardInterrupt):
        grpo(tmp_path, at("on_substep_end", 7, press_stop), **settings).train()
    assert_resumes_to(trainable(whole.model), grpo(tmp_path, **settings))

    file = tmp_path / "checkpoint-7/rollout_0.pt"
    stored = torch.load(file, weights_only=True)
    assert stored["format"] == 2
    torch.save(stored | {"format": 3}, file)
    with pytest.raises(ValueError, match=r"rollout_0\.pt has format 3.*upgrade"):
        grpo(tmp_path, **settings).train(resume_from_checkpoint=str(file.parent))

    file.unlink()
    grpo(tmp_path, **settings | {"max_steps": 8}).train(resume_from_checkpoint=True)
    assert sum("sampled again" in line for line in said) == 1


def test_a_full_disk_leaves_the_earlier_checkpoint_and_nothing_else(grpo, unbroken, tmp_path, said):
    settings = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    trainer = grpo(tmp_path, at("on_step_end", 3, lambda: setattr(trainer, "_save_scaler", fill_the_disk)), **settings)
    with pytest.raises(OSError, match="No space"):
        trainer.train()
    assert names_in(tmp_path) == ["checkpoint-2"] and "could not be saved" in said[-1]
    assert_resumes_to(unbroken, grpo(tmp_path, **settings))
    assert names_in(tmp_path) == ["checkpoint-4"]


def test_a_checkpoint_counts_once_the_callbacks_have_added_to_it(grpo, tmp_path, said):
    def resume_as_if_killed_here():
        assert (tmp_path / "checkpoint-2/optimizer.pt").exists()
        other = grpo(tmp_path, at("on_train_begin", 1, fail))
        with pytest.raises(ConnectionError):
            other.train(resume_from_checkpoint=True)

    settings = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "max_steps": 2}
    grpo(tmp_path, at("on_save", 2, resume_as_if_killed_here), **settings).train()
    assert any("checkpoint-2 is not whole" in line for line in said)
    assert names_in(tmp_path) == ["checkpoint-2"]


def test_the_best_checkpoint_is_kept_under_its_own_name(grpo, tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4, "max_steps": 3}
    settings |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "metric_for_best_model": "loss"}
    trainer = grpo(tmp_path, reward=lambda completions, **_: [0.0] * len(completions), **settings)
    trainer.train()  # every loss is 0, so the first stays the best
    assert names_in(tmp_path) == ["checkpoint-1", "checkpoint-3"]
    assert f'"{tmp_path / "checkpoint-1"}"' in (tmp_path / "checkpoint-1/trainer_state.json").read_text()


def test_a_stop_replaces_no_checkpoint_of_an_earlier_run(grpo, tmp_path, said):
    grpo(tmp_path, save_strategy="steps", save_steps=1, max_steps=2).train()
    with pytest.raises(ConnectionError):
        grpo(tmp_path, at("on_log", 1, fail), save_total_limit=1).train()
    assert names_in(tmp_path) == ["checkpoint-1", "checkpoint-2", "earlier-checkpoint-1"]
    assert f"resume_from_checkpoint='{tmp_path / 'checkpoint-1'}'" in said[-1]


def test_weights_that_hold_nan_are_never_saved(grpo, tmp_path):
    def damage():
        next(weight for weight in trainer.model.parameters() if weight.requires_grad).data.fill_(torch.nan)

    trainer = grpo(tmp_path, at("on_step_end", 2, damage), save_strategy="steps", save_steps=1, save_total_limit=1)
    with pytest.raises(FloatingPointError, match="checkpoint-2 is not written"):
        trainer.train()
    assert names_in(tmp_path) == ["checkpoint-1"]


def test_an_output_dir_that_cannot_be_written_is_refused_before_the_first_step(grpo, tmp_path):
    trainer = grpo(tmp_path)
    (tmp_path / "file").touch()
    trainer.args.output_dir = str(tmp_path / "file/run")  # permissions would not stop root
    with pytest.raises(OSError, match="Choose another output_dir"):
        trainer.train()
    assert not trainer.reward_funcs[0].seen


def test_sft_keeps_its_steps_too(checkpoint, tmp_path):
    def sft(*callbacks):
        model, tokenizer = load(checkpoint("llama"), lora_dropout=0.2, target_modules=["v_proj"])
        sizes = {"max_steps": 3, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        args = SFTConfig(str(tmp_path), **sizes, learning_rate=0.01, save_strategy="no", report_to="none", bf16=False)
        rows = [{"text": f"{number} and {number} make {2 * number}."} for number in range(6)]
        return SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, callbacks=list(callbacks))

    whole = sft()
    whole.train()
    with pytest.raises(KeyboardInterrupt):
        sft(at("on_substep_end", 1, press_stop)).train()
    assert_resumes_to(trainable(whole.model), sft())


def test_each_run_in_a_process_gets_each_notice_once(grpo, tmp_path, said):
    def reward(completions, **_):
        warn_once("Mind the gap.")
        return list(map(float, range(len(completions))))

    for runs in (1, 2):
        grpo(tmp_path, reward=reward, max_steps=2).train()
        assert said.count("Mind the gap.") == runs


def test_a_users_readme_is_kept_and_a_folder_without_one_gets_a_card(grpo, tmp_path):
    notes = b"---\ntitle: Mine\n---\r\nMy own notes"
    trainer = grpo(tmp_path, save_strategy="steps", max_steps=1)
    (tmp_path / "README.md").write_bytes(notes)
    trainer.train()
    trainer.save_model()
    assert (tmp_path / "README.md").read_bytes() == notes and (tmp_path / "adapter_config.json").exists()
    (tmp_path / "README.md").unlink()
    trainer.train()
    assert "GRPO" in (tmp_path / "README.md").read_text()
