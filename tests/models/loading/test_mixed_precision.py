import pytest
import torch

from fastmm import FastModel
from fastmm.models.loading import precision
from fastmm.utils import gpu
from support import oracle
from support.data import text_rows
from support.runs import config, make_trainer, trainable

ROWS, MEANINGS = text_rows(1)


def in_bf16(folder, is_full):
    model, tokenizer = FastModel.from_pretrained(
        folder, dtype=torch.bfloat16, load_in_4bit=False, full_finetuning=is_full
    )
    return model if is_full else FastModel.get_peft_model(model, modules_to_save=["lm_head"]), tokenizer


@pytest.mark.parametrize("is_full", [True, False])
def test_a_step_at_the_usual_rate_reaches_bf16_weights_and_the_model_still_generates(checkpoint, is_full):
    model, tokenizer = in_bf16(checkpoint("llama"), is_full)
    name = next(name for name in reversed(trainable(model)) if "lm_head" in name or "down_proj.weight" in name)
    before = model.get_parameter(name).detach().float()
    make_trainer(model, tokenizer, ROWS, optim="adamw_torch", learning_rate=1e-6, bf16=True, use_cpu=True).train()
    moved = (model.get_parameter(name).detach() - before).abs()
    assert float(moved.median()) == pytest.approx(1e-6, rel=0.05)  # Adam's first step is its rate

    inputs = oracle.encode(tokenizer, MEANINGS[0])
    output = model.generate(**inputs, max_new_tokens=2, min_new_tokens=2)
    assert output.shape[1] == inputs["input_ids"].shape[1] + 2


@pytest.mark.parametrize(("bf16", "remedy"), [(False, "bf16=True"), (True, "adamw_8bit")])
def test_weights_that_must_stay_in_bf16_get_a_notice(monkeypatch, said, bf16, remedy):
    monkeypatch.setattr(gpu, "memory", lambda device: gpu.Memory(free=100, total=1000))
    layer = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
    precision.upcast_trainable_weights(layer, config(optim="adamw_torch", bf16=bf16, use_cpu=True))
    assert layer.weight.dtype == torch.bfloat16
    assert len(said) == 1 and "rounded away" in said[0] and remedy in said[0]
