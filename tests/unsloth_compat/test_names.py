from importlib import import_module

import pytest
from trl import GRPOConfig, SFTConfig

import fastmm
from support.runs import load


@pytest.mark.parametrize(
    ("module", "name", "alternative"),
    [
        ("fastmm", "execute_with_time_limit", "subprocess"),
        ("fastmm.chat_templates", "to_sharegpt", "load_data"),
        ("fastmm.trainer", "QGaloreConfig", "galore_adamw_8bit"),
        ("fastmm.dataprep", "SyntheticDataKit", "synthetic-data-kit"),
    ],
)
def test_a_missing_feature_imports_and_names_its_alternative_when_used(module, name, alternative, said):
    found = getattr(import_module(module), name)
    for use in (found, found.from_pretrained):
        with pytest.raises(NotImplementedError, match=alternative):
            use("anything")
    assert len(said) == 1 and not hasattr(import_module(module), name + "s")


def test_other_names_work_or_give_one_notice(said):
    from fastmm import FastQwen2Model, PatchFastRL, is_bf16_supported, vLLMSamplingParams
    from fastmm.tokenizer_utils import add_new_tokens

    assert (FastQwen2Model, add_new_tokens) == (fastmm.FastLanguageModel, fastmm.add_new_tokens)
    assert is_bf16_supported is fastmm.is_bfloat16_supported
    assert GRPOConfig(vllm_sampling_params=vLLMSamplingParams(min_p=0.1)).min_p == 0.1
    PatchFastRL("GRPO", FastQwen2Model)
    assert GRPOConfig(max_steps=None, unsloth_num_chunks=4).max_steps == -1
    assert [line.split()[0] for line in said] == ["PatchFastRL", "unsloth_num_chunks"]
    with pytest.raises(ValueError, match="galore_adamw_8bit"):
        SFTConfig(q_galore_config={"rank": 8})


def test_a_model_has_unsloths_methods(checkpoint):
    model, _ = load(checkpoint("llama"))
    assert not model.for_inference().training and model.for_training().training
    with pytest.raises(NotImplementedError, match="save_pretrained_merged"):
        model.save_pretrained_torchao("folder")
