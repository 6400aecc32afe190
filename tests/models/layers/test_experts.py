"""Mixtures whose experts are fused into one parameter."""

import pytest
import torch

from fastmm import FastModel
from support import oracle
from support.data import text_rows
from support.runs import load, make_trainer, nudge, trainable

pytestmark = pytest.mark.every_family

IDS = torch.arange(30)[None]


def test_quantising_says_how_much_stays_unquantised(checkpoint, said):
    model, _ = FastModel.from_pretrained(checkpoint("qwen3_vl_moe"), dtype=torch.float32)
    size = sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)
    (line,) = said
    assert "experts" in line and f"{size / 1e9:.3g} GB" in line


@pytest.mark.parametrize("family", ["shared_expert", "sinks"])  # the second has biases, and transposed weights
def test_lora_on_experts_is_pefts_without_a_copy_of_their_weights(checkpoint, tmp_path, monkeypatch, family):
    model, _ = load(checkpoint(family))
    nudge(model, 0)
    model.save_pretrained(tmp_path)
    plain, _ = oracle.load_plain(checkpoint(family), tmp_path)
    torch.testing.assert_close(trainable(plain), trainable(model), rtol=0, atol=0)
    plain(IDS, labels=IDS).loss.backward()

    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")  # by which PEFT makes the copy
    model(IDS, labels=IDS).loss.backward()
    found, expected = (
        {name: weight.grad for name, weight in side.named_parameters() if "experts" in name and weight.requires_grad}
        for side in (model, plain)
    )
    assert oracle.relative_error(found, expected) < 1e-4
    with model.disable_adapter():
        torch.testing.assert_close(model(IDS).logits, oracle.load_plain(checkpoint(family))[0](IDS).logits)


def test_a_run_that_had_no_lora_on_its_experts_resumes_and_loads_under_todays_default(checkpoint, tmp_path):
    folder, rows = checkpoint("shared_expert"), text_rows(1)[0]
    settings = {
        "max_steps": 2,
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    whole = make_trainer(*load(folder, target_parameters=[]), rows, output_dir=str(tmp_path), **settings)
    whole.train()

    resumed = make_trainer(*load(folder), rows, **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    loaded, _ = load(folder)
    loaded.load_lora(tmp_path / "checkpoint-2")
    for model in (resumed.model, loaded):
        torch.testing.assert_close(trainable(model), trainable(whole.model))
