"""`get_peft_model` adapts what it was asked to, or says what it left out."""

import re

import pytest
import torch

from fastmm import FastModel
from support.runs import load


def adapted(model):
    """The names of the layers that have LoRA, without the parts that are the same in all."""
    names = (name.partition(".lora_")[0] for name, weight in model.named_parameters() if weight.requires_grad)
    return {re.sub(r"^base_model\.model\.(model\.)?", "", name) for name in names}


def test_named_targets_reach_the_encoders_of_gemma_4(checkpoint, said):
    model, _ = load(checkpoint("gemma4"), target_modules=["q_proj"], finetune_audio_layers=True)
    assert not said and adapted(model) == {
        *(f"language_model.layers.{layer}.self_attn.q_proj" for layer in range(4)),
        *(f"vision_tower.encoder.layers.{layer}.self_attn.q_proj.linear" for layer in range(2)),
        "audio_tower.layers.0.self_attn.q_proj.linear",
    }


def test_by_default_the_experts_take_lora_and_the_router_does_not(checkpoint):
    names = adapted(load(checkpoint("gemma4_moe"))[0])
    assert sum(".experts" in name for name in names) == 2 * 2 and not any("router" in name for name in names)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"target_modules": ["q_proj", "up_proj"]}, {"0.mlp.experts.gate_up_proj", "1.mlp.experts.gate_up_proj"}),
        ({"finetune_last_n_layers": 1, "exclude_modules": ["up_proj"]}, {"1.mlp.experts.down_proj"}),
        ({"target_modules": [], "target_parameters": ["0.mlp.gate.weight"]}, {"0.mlp.gate.weight"}),
        ({"finetune_mlp_modules": False}, set()),
        ({"modules_to_save": ["experts"]}, set()),
        ({"target_parameters": []}, set()),
    ],
)
def test_fused_experts_are_chosen_as_layers_are(checkpoint, said, settings, weights):
    model, _ = load(checkpoint("experts"), **settings)
    found = {
        f"{name.partition('layers.')[2].removesuffix('.base_layer')}.{module.parameter_name}"
        for name, module in model.named_modules()
        if "parameter_name" in vars(module)
    }
    assert found == weights and not said


@pytest.mark.parametrize(
    ("settings", "language", "vision"),
    [
        ({"finetune_last_n_layers": 1}, [1], [0, 1]),
        ({"layers_to_transform": 0}, [0], [0]),
        ({"layers_to_transform": [1], "layers_pattern": "layers"}, [1], []),
        ({"exclude_modules": r"model\.visual.*\.0\..*"}, [0, 1], [1]),
    ],
)
def test_limits_on_the_layers_take_effect(checkpoint, settings, language, vision):
    model, _ = load(checkpoint("qwen2_5_vl"), target_modules=["up_proj"], **settings)
    assert adapted(model) == {
        *(f"language_model.layers.{layer}.mlp.up_proj" for layer in language),
        *(f"visual.blocks.{layer}.mlp.up_proj" for layer in vision),
    }


def test_a_convolution_takes_lora_when_it_is_named_and_not_when_its_region_is(checkpoint):
    assert adapted(load(checkpoint("qwen2_5_vl"), target_modules=r".*embed\.proj")[0]) == {"visual.patch_embed.proj"}
    assert "visual.patch_embed.proj" not in adapted(load(checkpoint("qwen2_5_vl"), target_modules=".*visual.*")[0])


@pytest.mark.parametrize(
    ("family", "settings", "notice"),
    [
        ("qwen2_5_vl", {"target_modules": ["q_proj"]}, "vision encoder stays frozen.*qkv"),
        ("llama", {"target_modules": ["q_proj", "up_proj"], "finetune_mlp_modules": False}, r"\['up_proj'\].*out"),
        ("llama", {"finetune_audio_layers": True}, "no audio encoder"),
        ("llama", {"modules_to_save": "classifier"}, "'classifier'.*no such module"),
        ("llama", {"init_lora_weights": "pissa_niter_2"}, "loaded again"),
        ("llama", {"offload_layers": 2, "checkpoint_skip_layers": 0, "qat_scheme": None}, "offload_layers has no"),
        ("llama", {"temporary_location": "a", "ensure_weight_tying": None, "loftq_config": {}}, "temporary_location"),
        ("experts", {"use_dora": True}, "experts stay frozen.*use_dora"),
        ("experts", {"target_parameters": ["experts.down_proj", "w9"]}, "'w9'.*no such parameter"),
    ],
)
def test_what_is_left_out_gets_one_notice(checkpoint, said, family, settings, notice):
    load(checkpoint(family), **settings)
    (line,) = said
    assert re.search(notice, line)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"qat_scheme": "int4"}, "load_in_4bit=True"),
        ({"use_dorra": True}, "Did you mean use_dora"),
        ({"lora_alpha": ["q_proj"]}, "target_modules by its name"),
        ({"finetune_last_n_layers": 0}, "1 or more"),
        ({"init_lora_weights": "pissa"}, "load_in_4bit=False"),
        ({"modules_to_save": ["mlp"]}, "llm_int8_skip_modules"),
    ],
)
def test_what_cannot_be_done_names_the_alternative(checkpoint, settings, remedy):
    model, _ = FastModel.from_pretrained(checkpoint("llama"), dtype=torch.float32)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=remedy):
        FastModel.get_peft_model(model, **settings)
    assert not hasattr(model, "peft_config")
