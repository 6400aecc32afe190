"""A model is scored and exported as it is stored."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from fastmm import FastModel
from fastmm.cli import export
from fastmm.models.loading import hardware
from fastmm.models.loading.precision import stored_precision
from support import oracle
from support.runs import nudge


@pytest.fixture(autouse=True)
def a_machine_that_prefers_bf16(monkeypatch):
    monkeypatch.setattr(hardware, "is_bfloat16_supported", lambda: True)


def read(folder, **given):
    return FastModel.from_pretrained(folder, **stored_precision(str(folder), given))[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_whole_model_is_read_with_its_stored_weights(checkpoint, tmp_path, dtype):
    plain, tokenizer = oracle.load_plain(checkpoint("llama"))
    plain.to(dtype).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    torch.testing.assert_close(read(tmp_path).state_dict(), load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


def test_a_flag_or_a_record_comes_first(checkpoint, tmp_path):
    assert read(checkpoint("llama"), dtype="float16").dtype == torch.float16
    model = read(checkpoint("llama"), load_in_4bit=True)
    FastModel.get_peft_model(model).save_lora(tmp_path / "adapter")
    assert model.is_loaded_in_4bit and read(tmp_path / "adapter").is_loaded_in_4bit


def test_an_adapter_without_a_record_is_merged_into_its_unquantised_base(checkpoint, tmp_path, said):
    model = peft.get_peft_model(oracle.load_plain(checkpoint("llama"))[0], peft.LoraConfig(target_modules=["v_proj"]))
    nudge(model, 0)
    model.save_pretrained(tmp_path / "adapter")
    expected = model.merge_and_unload().state_dict()
    export.run(str(tmp_path / "adapter"), tmp_path / "served")
    merged = load_file(tmp_path / "served/model.safetensors")
    torch.testing.assert_close(merged, {name: value.to(merged[name].dtype) for name, value in expected.items()})
    assert len(said) == 1 and "--load_in_4bit" in said[0]

    export.run(str(tmp_path / "adapter"), tmp_path / "served", load_in_4bit=True)
    name = "model.layers.0.mlp.up_proj.weight"
    assert (load_file(tmp_path / "served/model.safetensors")[name] - expected[name]).norm() > 0.05 * expected[
        name
    ].norm()
