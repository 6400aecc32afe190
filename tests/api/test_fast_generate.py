import json
import shutil
from itertools import pairwise
from types import SimpleNamespace

import peft
import pytest
import torch

from fastmm import FastModel, vLLMSamplingParams
from support import oracle
from support.data import image_rows, picture
from support.runs import load, nudge, trainable

GREEDY = {"temperature": 0, "max_tokens": 8}


def plain_reply(folder, adapter=None, text="hello"):
    model, tokenizer = oracle.load_plain(folder, adapter)
    inputs = tokenizer(text, return_tensors="pt")
    return model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()


def reply(model, request=None, **fields):
    return model.fast_generate("hello", GREEDY | fields, lora_request=request, use_tqdm=False)[0].outputs[0]


@pytest.fixture(scope="module")
def llama(checkpoint):
    return load(checkpoint("llama"))


def test_each_request_gives_its_own_adapter_and_none_the_base(checkpoint, tmp_path):
    folder = checkpoint("llama")
    model, _ = load(folder, modules_to_save=["lm_head"])
    for seed in range(2):
        nudge(model, seed, size=0.3)
        model.save_lora(tmp_path / str(seed))
    nudge(model, 2, size=0.3)
    next(weight for weight in model.parameters() if weight.requires_grad).requires_grad = False
    unsaved = {name: (weight.clone(), weight.requires_grad) for name, weight in model.named_parameters()}

    requests = [model.load_lora(tmp_path / "0"), None, model.load_lora(tmp_path / "1")]
    outputs = model.fast_generate(["hello"] * 3, GREEDY, lora_request=requests)
    expected = [plain_reply(folder, adapter) for adapter in (tmp_path / "0", None, tmp_path / "1")]
    assert [output.outputs[0].token_ids for output in outputs] == expected
    assert len(set(map(tuple, expected))) == 3
    with pytest.raises(ValueError, match="top_p"):
        reply(model, requests[0], top_p=2)
    now = {name: (weight, weight.requires_grad) for name, weight in model.named_parameters()}
    torch.testing.assert_close(now, unsaved, rtol=0, atol=0)


@pytest.mark.every_family
def test_load_lora_fills_an_adapter_only_until_that_has_been_trained(checkpoint, tmp_path, said):
    source, _ = load(checkpoint("qwen3_vl"), modules_to_save=["lm_head"])
    model, _ = load(checkpoint("qwen3_vl"), modules_to_save=["lm_head"])
    for seed in range(2):
        nudge(source, seed)
        source.save_lora(tmp_path / "adapter")
        model.load_lora(tmp_path / "adapter")
        torch.testing.assert_close(trainable(model), trainable(source), rtol=0, atol=0)
    assert not any("no effect" in line for line in said)

    nudge(model, 2)
    unsaved = trainable(model)
    model.load_lora(tmp_path / "adapter")
    torch.testing.assert_close(trainable(model), unsaved, rtol=0, atol=0)
    assert "had no effect" in said[-1]
    for other in ({"use_rslora": True, "modules_to_save": ["lm_head"]}, {"finetune_vision_layers": False}):
        with pytest.raises(ValueError, match="nothing was loaded"):
            load(checkpoint("qwen3_vl"), **other)[0].load_lora(tmp_path / "adapter")


def test_a_request_without_expert_lora_leaves_the_models_own(checkpoint, tmp_path):
    folder = checkpoint("experts")
    saved, model = load(folder, target_parameters=[])[0], load(folder)[0]
    nudge(saved, 0, size=0.3)
    nudge(model, 1, size=0.3)
    saved.save_lora(tmp_path / "adapter")
    unsaved = trainable(model)
    assert reply(model, model.load_lora(tmp_path / "adapter")).token_ids == plain_reply(folder, tmp_path / "adapter")
    torch.testing.assert_close(trainable(model), unsaved, rtol=0, atol=0)


def test_a_base_that_cannot_be_had_is_an_error(checkpoint):
    with pytest.raises(ValueError, match="bias='all'"):
        reply(load(checkpoint("biased"), bias="all")[0])
    model = peft.get_peft_model(
        FastModel.from_pretrained(checkpoint("llama"), load_in_16bit=True)[0], peft.LoraConfig()
    )
    model.merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        reply(model)


def test_a_picture_goes_in_multi_modal_data(checkpoint):
    model, processor = load(checkpoint("llava"))
    (row,), (meaning,) = image_rows(1)
    plain, inputs = oracle.load_plain(checkpoint("llava"))[0], oracle.encode(processor, meaning)
    never = [plain.config.image_token_id]
    tokens = plain.generate(**inputs, max_new_tokens=5, do_sample=False, suppress_tokens=never)
    text = processor.apply_chat_template(meaning, tokenize=False, add_generation_prompt=True)
    params = SimpleNamespace(temperature=0.0, top_k=-1, max_tokens=5, stop=[], presence_penalty=0.0, logprobs=None)
    (output,) = model.fast_generate({"prompt": text, "multi_modal_data": {"image": row["images"][0]}}, params)
    assert output.outputs[0].token_ids == tokens[0, inputs["input_ids"].shape[1] :].tolist()
    with pytest.raises(ValueError, match="picture"):
        model.fast_generate({"prompt": text, "multi_modal_data": {"picture": picture(0)}})
    with pytest.raises(TypeError, match="mm_processor_kwargs"):
        model.fast_generate({"prompt": text, "mm_processor_kwargs": {"max_pixels": 64}})


def test_the_defaults_are_vllms_and_each_prompt_may_have_its_own_fields(llama):
    params = [vLLMSamplingParams(n=3, min_tokens=16), SimpleNamespace(max_tokens=2, min_tokens=2, seed=-1)]
    outputs = llama[0].fast_generate(["a", "b"], params)
    assert [[len(own.token_ids) for own in output.outputs] for output in outputs] == [[16] * 3, [2]]


def test_max_tokens_none_goes_on_to_the_context(checkpoint, tmp_path):
    config = shutil.copytree(checkpoint("llama"), tmp_path / "short") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 48}))
    model, _ = load(tmp_path / "short")
    (output,) = model.fast_generate("x" * 28, vLLMSamplingParams(max_tokens=None, min_tokens=20))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (20, "length")


def test_the_text_ends_and_is_decoded_as_in_vllm(checkpoint):
    model, tokenizer = FastModel.from_pretrained(checkpoint("llama"), full_finetuning=True, dtype=torch.float32)
    tokenizer.add_tokens(["one two"])
    model.resize_token_embeddings(len(tokenizer))
    script = tokenizer.encode("oa<|im_start|>bone two<|im_end|>")
    with torch.no_grad():  # each token of the script predicts the next
        for name, weight in model.named_parameters():
            weight.fill_(1.0 if "norm" in name else 0.0)
        for place, (token, following) in enumerate(pairwise(script)):
            model.get_input_embeddings().weight[token, place] = model.lm_head.weight[following, place] = 1.0

    stop_token = tokenizer.encode("b")
    for fields, text in (
        ({}, "abone two"),
        ({"skip_special_tokens": False}, "a<|im_start|>bone two"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "a<|im_start|>bone two<|im_end|>"),
        ({"stop": ["two", "ne"]}, "abo"),
        ({"stop": "ne", "include_stop_str_in_output": True}, "abone"),
        ({"stop_token_ids": stop_token}, "a"),
        ({"stop_token_ids": stop_token, "include_stop_str_in_output": True}, "ab"),
        ({"detokenize": False}, ""),
    ):
        assert reply(model, **fields).text == text, fields


class NewerSamplingParams:
    """Declares its fields as vLLM's class does, with one that fastmm has not heard of."""

    __struct_fields__ = ("temperature", "new_switch", "output_text_buffer_length", "_private")

    def __init__(self, new_switch=True):
        self.temperature, self.new_switch = 1.0, new_switch
        self.output_text_buffer_length, self._private = id(self), id(self)


@pytest.mark.parametrize(
    ("params", "named"),
    [
        (SimpleNamespace(presence_penalty=1.5), "with presence_penalty"),
        (SimpleNamespace(logprobs=0), "with logprobs"),
        (SimpleNamespace(thinking_token_budget=0), "with thinking_token_budget"),
        ({"max_new_tokens": 5}, "with max_new_tokens"),
        ({"min_tokens": 17}, "above max_tokens=16"),
        ({"min_tokens": 2, "stop": "x"}, "min_tokens"),
        (NewerSamplingParams(new_switch=False), r"with new_switch\."),
        ([{}, {}], "2 entries for 1"),
    ],
)
def test_a_field_that_would_not_act_as_in_vllm_is_refused(llama, params, named):
    with pytest.raises(ValueError, match=named):
        llama[0].fast_generate("a", params)
