"""What is particular to `RLOOTrainer`."""

import pytest
import torch

from fastmm import FastModel
from support.data import image_rows
from support.runs import Reward, Work, load, nudge
from support.trainers import make_trainer, second_step


@pytest.mark.parametrize("settings", [{"beta": 0.0}, {"normalize_advantages": True}], ids=str)
def test_trls_options(checkpoint, settings):
    second_step("rloo", checkpoint("gemma3"), *image_rows(2, 0, 3, 1), **settings).assert_exact_and_read_once()


def test_groups_without_an_advantage_are_not_trained_on(checkpoint):
    extra = {"reward_funcs": Reward(constant_for=(0, 2))}
    step = second_step("rloo", checkpoint("llava"), *image_rows(2, 0, 3, 1), beta=0.0, extra=extra)
    step.assert_exact_and_read_once()


def test_a_later_iteration_has_the_ratio_of_its_own_weights(checkpoint):
    model, processor = load(checkpoint("llava"))
    nudge(model, 1)
    trainer = make_trainer("rloo", model, processor, image_rows(1, 0, 1, 1)[0], num_iterations=2, epsilon=1e-3)
    trainer.train()
    first, second = (log["clip_ratio/region_mean"] for log in trainer.state.log_history[:2])
    assert first == 0 < second


def test_in_16_bits_no_row_is_clipped_for_its_rounding(checkpoint):
    model, processor = FastModel.from_pretrained(checkpoint("llava"), dtype=torch.bfloat16, load_in_4bit=False)
    model = FastModel.get_peft_model(model, r=4, use_gradient_checkpointing=True)
    settings = {"max_steps": 1, "bf16": True, "epsilon": 1e-9, "generation_kwargs": {"min_new_tokens": 6}}
    trainer = make_trainer(
        "rloo", model, processor, image_rows(1)[0], gradient_accumulation_steps=3, num_generations=6, **settings
    )
    work = Work(model)
    trainer.train()
    (log, _), (prompt,) = trainer.state.log_history, set(trainer.fastmm.rollout.prompts)
    assert log["clip_ratio/region_mean"] == 0 and log["grad_norm"] > 0
    assert work.lengths[len(prompt)] == 2  # the policy's and the reference's. Scoring again reads no prompt
