import json
import logging
import re
import shutil

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from trl import SFTConfig, SFTTrainer

from fastmm import FastLanguageModel, FastModel, FastVisionModel
from fastmm.models.loading import hardware
from fastmm.models.loading.quantization import describe_precision
from fastmm.utils.gpu import Card
from support import oracle
from support.data import image_rows
from support.gpu_mode import gpu_mode
from support.runs import load, make_trainer, nudge, trainable

QUANTISED = {4: bnb.nn.Linear4bit, 8: bnb.nn.Linear8bitLt}


def adapted(model):
    return {name for name, module in model.named_modules() if isinstance(module, peft.tuners.lora.LoraLayer)}


def test_each_class_returns_what_its_scripts_expect(checkpoint):
    def second(loader, family):
        return loader.from_pretrained(checkpoint(family), load_in_4bit=False)[1]

    assert isinstance(second(FastVisionModel, "llava"), transformers.LlavaProcessor)
    assert isinstance(second(FastModel, "llava"), transformers.LlavaProcessor)
    for loader, family in ((FastModel, "llama"), (FastLanguageModel, "llama"), (FastLanguageModel, "llava")):
        assert isinstance(second(loader, family), transformers.PreTrainedTokenizerBase)


@pytest.mark.parametrize(
    "family", ["qwen2_5_vl", "qwen3_5", "llava", "gemma3", pytest.param("smolvlm", marks=pytest.mark.every_family)]
)
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_spares_encoders_and_head_and_trains_on_the_shared_path(checkpoint, family, bits):
    model, processor = FastVisionModel.from_pretrained(
        checkpoint(family), **({"load_in_8bit": True} if bits == 8 else {})
    )
    inside = set(model.get_decoder().modules())
    linear = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    assert all(isinstance(module, QUANTISED[bits]) == (module in inside) for module in linear)

    model = FastVisionModel.get_peft_model(model)
    before = trainable(model)
    trainer = make_trainer(model, processor, image_rows(2)[0], beta=0.1, learning_rate=0.01)
    trainer.train()
    assert trainer.fastmm.policy.path == "shared"
    moved = [name for name, weight in trainable(model).items() if not torch.equal(weight, before[name])]
    assert any("vis" in name for name in moved) and any("vis" not in name for name in moved)


def test_a_users_skip_list_adds_to_the_spared_modules(checkpoint):
    own = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["down_proj"])
    model, _ = FastModel.from_pretrained(checkpoint("llava"), quantization_config=own)
    names = [name for name, module in model.named_modules() if isinstance(module, bnb.nn.Linear4bit)]
    assert len(names) == 2 * 6 and all("language_model" in name and "down_proj" not in name for name in names)


@pytest.mark.every_family
def test_an_already_quantised_checkpoint_loads_as_saved(checkpoint, tmp_path, said):
    model, processor = FastModel.from_pretrained(checkpoint("llava"))
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    again, _ = FastModel.from_pretrained(tmp_path, load_in_4bit=False)
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(again(ids).logits, model(ids).logits) and "already quantised" in said[0]
    with pytest.raises(ValueError, match="unquantised weights"):
        FastModel.from_pretrained(tmp_path, full_finetuning=True)


@pytest.mark.every_family
@pytest.mark.parametrize("option", ["load_in_16bit", "full_finetuning"])
def test_asking_for_more_bits_overrides_the_4_bit_default(checkpoint, option):
    model, _ = FastModel.from_pretrained(checkpoint("llama"), **{option: True})
    assert not any(isinstance(module, bnb.nn.Linear4bit) for module in model.modules())
    assert isinstance(FastModel.get_peft_model(model), peft.PeftModel) == (option == "load_in_16bit")


@pytest.mark.every_family
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dtype": "float16"}, "4-bit NF4 weights, float16 compute"),
        ({"dtype": "bfloat16", "load_in_8bit": True}, "8-bit weights, bfloat16 compute"),
        ({"dtype": "float16", "load_in_16bit": True}, "float16"),
        (
            {"dtype": "float16", "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)},
            "4-bit FP4 weights, float32 compute",
        ),
    ],
    ids=["4-bit", "8-bit", "16-bit", "own config"],
)
def test_the_precision_is_described_with_and_without_an_adapter(checkpoint, options, expected):
    model, _ = FastModel.from_pretrained(checkpoint("llava"), **options)
    assert describe_precision(model) == expected
    assert describe_precision(FastModel.get_peft_model(model)) == expected


@pytest.mark.every_family
def test_loading_warns_of_the_checkpoints_own_token_ids_and_not_of_the_defaults(checkpoint, tmp_path, monkeypatch):
    shutil.copytree(checkpoint("smolvlm"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["bos_token_id"] = 4321
    (tmp_path / "config.json").write_text(json.dumps(config))

    def warnings_of(load):
        lines = []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [handler])
        logging.Logger.warning_once.cache_clear()
        load(tmp_path)
        return lines

    stock = warnings_of(transformers.AutoConfig.from_pretrained)  # none, where transformers does not check the ids
    assert warnings_of(FastModel.from_pretrained) == [line for line in stock if "got 4321" in line]


@pytest.mark.every_family
def test_the_adapter_is_an_ordinary_one(checkpoint, tmp_path):
    model, processor = load(checkpoint("qwen3_vl"))
    assert type(model) is peft.PeftModelForCausalLM
    nudge(model, 0)
    model.save_pretrained(tmp_path)
    plain, _ = oracle.load_plain(checkpoint("qwen3_vl"), tmp_path)
    inputs = oracle.encode(processor, image_rows(2)[1][0])
    assert torch.equal(plain(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(
    ("switch", "word"),
    [("vision_layers", ".visual."), ("audio_layers", ".audio_tower."), ("attention_modules", "attn.")],
)
def test_each_switch_removes_its_own_layers_and_no_others(checkpoint, switch, word):
    everything = adapted(load(checkpoint("qwen2_5_omni"), finetune_audio_layers=True)[0])
    found = adapted(load(checkpoint("qwen2_5_omni"), **{"finetune_audio_layers": True, f"finetune_{switch}": False})[0])
    assert found == {name for name in everything if word not in name} != everything


def test_defaults_and_the_remaining_switches(checkpoint):
    folder = checkpoint("qwen2_5_omni")
    assert not any("audio" in name or "lm_head" in name for name in adapted(load(folder)[0]))
    assert all(".visual." in name for name in adapted(load(folder, finetune_language_layers=False)[0]))
    assert all("attn." in name for name in adapted(load(folder, finetune_mlp_modules=False)[0]))
    only_q = adapted(load(checkpoint("llava"), target_modules=["q_proj"], finetune_vision_layers=False)[0])
    assert only_q == {f"base_model.model.model.language_model.layers.{layer}.self_attn.q_proj" for layer in (0, 1)}


def test_targets_that_match_nothing_are_named(checkpoint, said):
    with pytest.raises(ValueError, match=r"No layer is left.*q_proj"):
        load(checkpoint("llama"), target_modules=["query"])
    load(checkpoint("llama"), target_modules=["q_proj", "query"])
    assert "['query']" in said[0]


def test_random_state_decides_the_adapter_and_leaves_the_global_seed(checkpoint):
    state = torch.get_rng_state()
    a, b, c = (next(iter(trainable(load(checkpoint("llama"), random_state=seed)[0]).values())) for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c) and torch.equal(state, torch.get_rng_state())


def test_checkpointing_switched_off_in_the_loader_stays_off(checkpoint):
    model, processor = load(checkpoint("llava"), use_gradient_checkpointing=False)
    make_trainer(model, processor, image_rows(1)[0]).train()
    assert not model.is_activation_checkpointing


def test_arguments_without_effect_get_a_notice_each(checkpoint, said):
    options = {"attn_implementation": "flash_attention_2", "fast_inference": True, "gpu_memory_utilization": 0.5}
    model, _ = FastModel.from_pretrained(checkpoint("llama"), load_in_4bit=False, **options)
    assert model.config._attn_implementation == "sdpa"
    assert all(sum(name in line for line in said) == 1 for name in options)


def test_a_prompt_longer_than_max_seq_length_is_not_cut(checkpoint, said):
    model, processor = load(checkpoint("llava"), max_seq_length=20)
    make_trainer(model, processor, image_rows(3)[0]).train()
    assert any("max_seq_length=20" in line for line in said)


@pytest.mark.parametrize(("native", "expected"), [(False, torch.float16), (True, torch.bfloat16)], ids=["T4", "A40"])
def test_the_default_dtype_suits_the_gpu(native, expected):
    with gpu_mode(card=Card("any", 8 if native else 7)):
        assert hardware.choose_dtype(None) == hardware.choose_dtype("bfloat16") == expected


@pytest.mark.every_family
def test_an_already_quantised_checkpoint_computes_in_the_dtype_that_is_asked_for(checkpoint, tmp_path):
    for part in FastModel.from_pretrained(checkpoint("llava"), dtype="bfloat16"):
        part.save_pretrained(tmp_path)
    for dtype in (torch.float16, torch.float32):
        model, _ = FastModel.from_pretrained(tmp_path, dtype=dtype)
        layers = [module for module in model.modules() if isinstance(module, bnb.nn.Linear4bit)]
        assert {layer.compute_dtype for layer in layers} == {dtype}
        assert {
            bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).dtype for layer in layers
        } == {dtype}
        assert {weight.dtype for weight in model.parameters() if weight.is_floating_point()} == {dtype}


@pytest.mark.every_family
def test_a_padded_batch_generates_what_its_rows_do_alone(checkpoint):
    model, tokenizer = FastModel.from_pretrained(checkpoint("llama"), dtype="float32", load_in_4bit=False)
    assert transformers.AutoTokenizer.from_pretrained(checkpoint("llama")).padding_side == "right"

    def answers(*texts):
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt", return_token_type_ids=False)
        return model.generate(**inputs, max_new_tokens=4, min_new_tokens=4, do_sample=False)[:, -4:].tolist()

    alone = answers("Why?") + answers("What is in the middle?")
    assert answers("Why?", "What is in the middle?") == alone
    tokenizer.padding_side = "right"
    model.for_inference()
    assert answers("Why?", "What is in the middle?") == alone


def test_a_users_collator_still_pads_on_the_right(checkpoint, tmp_path):
    model, tokenizer = load(checkpoint("llama"))
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    args = SFTConfig(tmp_path, bf16=False, report_to="none")
    trainer = SFTTrainer(model=model, args=args, train_dataset=[{"text": "a"}], data_collator=collator)
    batch = trainer.data_collator([{"input_ids": [70]}, {"input_ids": [70, 71]}])
    assert batch["attention_mask"].tolist() == [[1, 0], [1, 1]] and tokenizer.padding_side == "left"


@pytest.mark.every_family
def test_config_settings_reach_the_decoder_of_a_multimodal_model(checkpoint):
    whole = {"dtype": "float32", "load_in_4bit": False}
    plain, _ = FastModel.from_pretrained(checkpoint("llava"), rope_scaling=None, **whole)
    scaling = {"type": "linear", "factor": 4.0}
    model, _ = FastModel.from_pretrained(checkpoint("llava"), use_cache=False, rope_scaling=scaling, **whole)
    assert model.config.text_config.use_cache is False
    frequencies = [each.model.language_model.rotary_emb.inv_freq for each in (plain, model)]
    torch.testing.assert_close(frequencies[0], 4 * frequencies[1])


def test_each_of_unsloths_loading_arguments_works_or_is_named(checkpoint, said):
    folder = checkpoint("llama")
    no_request = dict.fromkeys(["qat_scheme", "target_parameters", "whisper_task", "auto_model", "resize_model_vocab"])
    no_request |= {"offload_embedding": "auto", "load_in_fp8": False, "use_exact_model_name": True, "text_only": False}
    FastModel.from_pretrained(folder, **no_request)
    assert said == []

    flags = [
        "offload_embedding",
        "fix_tokenizer",
        "fullgraph",
        "unsloth_force_compile",
        "unsloth_tiled_mlp",
        "text_only",
    ]
    unused = dict.fromkeys(flags, True) | {"random_state": 0, "float32_mixed_precision": False, "return_logits": False}
    unused |= {"device_map": "unsloth", "device_map_planner_kwargs": {}, "on_model_resolved": print}
    FastModel.from_pretrained(folder, auto_model=transformers.AutoModelForCausalLM, **unused)
    assert sorted(re.match(r"\w+", line)[0] for line in said) == sorted(unused)

    refused = {"load_in_fp8": True, "qat_scheme": "int4", "num_labels": 2, "auto_model": transformers.AutoModel}
    for name, value in refused.items():
        with pytest.raises(ValueError, match=f"{name}.* is not offered: "):
            FastModel.from_pretrained(folder, **{name: value})
