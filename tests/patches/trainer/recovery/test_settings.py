"""A resumed run follows the arguments that it has now, and goes back to its best evaluation."""

import shutil

import peft
import pytest
import torch
from trl import GRPOConfig

from support.data import text_rows
from support.runs import Reward, load, make_trainer

EVALUATED = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}


class Peaking(Reward):
    """Is highest once two steps have finished."""

    def __call__(self, trainer_state, **columns):
        return [reward + 100 * (trainer_state.global_step == 2) for reward in super().__call__(**columns)]


@pytest.fixture(scope="module")
def grpo(checkpoint):
    def build(folder, optimizer=None, **settings):
        defaults = {"max_steps": 2, "optim": "adamw_torch", "learning_rate": 0.01, "max_completion_length": 3}
        rows = text_rows(3)[0]
        model, tokenizer = load(checkpoint("llama"), use_gradient_checkpointing=False, target_modules=["v_proj"])
        extra = {"reward_funcs": Peaking(), "eval_dataset": rows[:1]}
        if optimizer:
            extra["optimizers"] = optimizer([weight for weight in model.parameters() if weight.requires_grad])
        settings = defaults | {"save_strategy": "steps", "output_dir": str(folder)} | settings
        return make_trainer(model, tokenizer, rows, extra=extra, **settings)

    return build


def rates(trainer):
    return [log["learning_rate"] for log in trainer.state.log_history if "learning_rate" in log]


@pytest.mark.every_release
@pytest.mark.parametrize("is_same_trainer", [False, True])
def test_a_new_rate_decay_length_and_interval_hold_from_the_first_resumed_step(grpo, tmp_path, said, is_same_trainer):
    trainer = grpo(tmp_path, lr_scheduler_type="linear")
    trainer.train()
    if not is_same_trainer:
        trainer = grpo(tmp_path, lr_scheduler_type="linear")
    vars(trainer.args).update(learning_rate=0.004, weight_decay=0.5, max_steps=4, save_steps=3)
    trainer.train(resume_from_checkpoint=True)
    assert rates(trainer) == pytest.approx([0.01, 0.01 / 2, 0.004 * 2 / 4, 0.004 / 4])
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.5 and (tmp_path / "checkpoint-3").is_dir()
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {4}
    assert any("learning rate is now 0.004" in line for line in said)


def test_a_schedule_of_the_users_goes_on_from_their_optimizers_new_rate(grpo, tmp_path):
    def halving(rate):
        def build(weights):
            optimizer = torch.optim.SGD(weights, rate)
            return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        return build

    grpo(tmp_path, halving(0.8)).train()
    trainer = grpo(tmp_path, halving(0.08), max_steps=3)
    trainer.train(resume_from_checkpoint=True)
    assert rates(trainer) == pytest.approx([0.8, 0.4, 0.02])


def test_a_rate_that_has_fallen_on_a_plateau_of_the_reward_keeps_its_share_of_a_new_one(grpo, tmp_path):
    schedule = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5}}
    grpo(tmp_path, **schedule, **EVALUATED, max_steps=3).train()  # the reward rises at step 2, and falls at step 3
    trainer = grpo(tmp_path, **schedule, **EVALUATED, max_steps=4, learning_rate=0.001)
    trainer.train(resume_from_checkpoint=True)
    assert rates(trainer) == pytest.approx([0.01, 0.01, 0.01, 0.0005])


def test_the_best_model_has_the_best_reward_though_no_save_was_due_and_its_folder_has_moved(grpo, tmp_path):
    def assert_has_step_2(trainer, folder):
        saved = peft.load_peft_weights(str(folder / "checkpoint-2"), device="cpu")
        torch.testing.assert_close(peft.get_peft_model_state_dict(trainer.model), saved)

    settings = {**EVALUATED, "load_best_model_at_end": True, "save_steps": 10, "save_total_limit": 2}
    trainer = grpo(tmp_path / "first", **settings, max_steps=3)
    trainer.train()
    assert_has_step_2(trainer, tmp_path / "first")
    shutil.move(tmp_path / "first", tmp_path / "moved")
    trainer = grpo(tmp_path / "moved", **settings, max_steps=4)
    trainer.train(resume_from_checkpoint=True)
    assert_has_step_2(trainer, tmp_path / "moved")


def test_a_metric_of_the_users_choice_stays():
    args = GRPOConfig("unused", **EVALUATED, load_best_model_at_end=True, metric_for_best_model="loss")
    assert (args.metric_for_best_model, args.greater_is_better) == ("loss", False)
