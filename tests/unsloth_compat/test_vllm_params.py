from types import SimpleNamespace

from fastmm import vLLMSamplingParams
from support.runs import config

VLLM_DEFAULTS = {"n": 1, "temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "max_tokens": 16, "stop": []}


def params(**asked):
    return SimpleNamespace(**VLLM_DEFAULTS | asked)


def test_the_fields_that_were_set_become_settings(said):
    asked = params(min_p=0.1, top_k=-1, stop=["</answer>"], stop_token_ids=[7], include_stop_str_in_output=True)
    args = config(vllm_sampling_params=asked, temperature=0.7, generation_kwargs={"suppress_tokens": [3]})
    assert (args.min_p, args.temperature, args.max_completion_length) == (0.1, 0.7, 6)
    assert args.generation_kwargs == {"suppress_tokens": [3], "stop_strings": ["</answer>"], "eos_token_id": [7]}
    assert said == []


def test_an_argument_at_vllms_default_is_kept():
    asked = vLLMSamplingParams(temperature=1.0, top_p=1.0, top_k=-1, max_tokens=16)
    args = config(vllm_sampling_params=asked, temperature=0.7, top_p=0.9, top_k=5)
    assert (args.temperature, args.top_p, args.top_k, args.max_completion_length) == (1.0, 1.0, 0, 16)
    assert config(vllm_sampling_params=vLLMSamplingParams(max_tokens=None)).max_completion_length is None


def test_vllm_itself_gets_its_own_names():
    args = config(vllm_sampling_params={"stop": ["\n"], "presence_penalty": 0.5}, use_vllm=True)
    assert args.generation_kwargs == {"stop": ["\n"], "presence_penalty": 0.5}


def test_what_is_overridden_or_unused_is_named(said):
    args = config(vllm_sampling_params=params(temperature=0.5, seed=3407, presence_penalty=1.0), temperature=0.7)
    assert args.temperature == 0.5
    assert [sum(name in line for line in said) for name in ("temperature=0.7", "seed", "presence_penalty")] == [1] * 3
