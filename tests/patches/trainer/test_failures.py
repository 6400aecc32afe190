"""fp16 with its gradient scaler, which accelerate would make only on a GPU."""

import pytest
import torch

from support.data import image_rows, text_rows
from support.runs import load, make_trainer, trainable


def scaled_trainer(model, processor, rows, scale, **settings):
    trainer = make_trainer(model, processor, rows, fp16=True, use_cpu=True, max_completion_length=2, **settings)
    trainer.accelerator.native_amp = True
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    return trainer


def with_nan_gradients(folder):
    model, tokenizer = load(folder)
    next(weight for weight in model.parameters() if weight.requires_grad).register_hook(lambda grad: grad * torch.nan)
    return model, tokenizer


def test_steps_are_skipped_only_while_the_scale_can_be_the_cause(checkpoint):
    model, tokenizer = with_nan_gradients(checkpoint("llama"))
    before = trainable(model)
    with pytest.raises(FloatingPointError, match=r"2 of 2 earlier steps were skipped.*bfloat16"):
        scaled_trainer(model, tokenizer, text_rows(1)[0], 4.0, max_steps=40).train()
    torch.testing.assert_close(trainable(model), before, rtol=0, atol=0)


def test_a_run_whose_every_step_was_skipped_says_so(checkpoint, said):
    scaled_trainer(*with_nan_gradients(checkpoint("llama")), text_rows(1)[0], 1024.0).train()
    assert any("No weight has changed" in line for line in said)


@pytest.mark.parametrize("max_grad_norm", [0.0, 1.0])
def test_a_step_that_reaches_no_trainable_weight_is_empty_and_training_goes_on(checkpoint, max_grad_norm):
    model, processor = load(checkpoint("llava"), finetune_language_layers=False)
    before = trainable(model)
    trainer = scaled_trainer(model, processor, image_rows(0, 1)[0], 8.0, max_steps=2, max_grad_norm=max_grad_norm)
    trainer.train()
    assert any((weight != before[name]).any() for name, weight in trainable(model).items())
    assert trainer.accelerator.scaler.get_scale() == 8.0 and trainer.optimizer.scaler is trainer.accelerator.scaler
