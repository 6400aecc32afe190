"""The stacked weights that decoding multiplies by."""

from collections import Counter

import peft
import pytest
import torch

from fastmm import FastModel
from fastmm.engine.generation import scheduler
from fastmm.engine.generation.fusion import decode_weights
from fastmm.engine.generation.fusion.decode_weights import AdaptedProjection, MergedProjection
from fastmm.utils import memory
from support.gpu_mode import gpu_mode
from support.rollouts import assert_sampled_from_the_policy, prepared, sample, tokens
from support.runs import nudge, spy


def quantised(folder, bits, **lora):
    options = {"dtype": torch.float32, "load_in_4bit": bits == 4, "load_in_8bit": bits == 8}
    return FastModel.get_peft_model(FastModel.from_pretrained(folder, **options)[0], **lora)


@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("fits", [True, False])
def test_merged_weights_sample_the_policy_and_leave_it_bit_identical(checkpoint, monkeypatch, bits, fits):
    model = quantised(checkpoint("qwen2_5_vl"), bits)
    engine, prompts = prepared(checkpoint("qwen2_5_vl"), "qwen2_5_vl", model)
    monkeypatch.setitem(memory.CPU_ALLOWANCE, "weights", 1 << 30 if fits else 1000)
    sample(engine, prompts, ends=0)
    before, calls = [weight.clone() for weight in model.parameters()], Counter()
    spy(monkeypatch, MergedProjection, "multiply", lambda product, _: calls.update([len(product.layers)]))
    done = sample(engine, prompts, ends=0)
    assert (calls[3], calls[2]) == ((2 * 19, 2 * 19) if fits else (0, 0))  # two layers, and 19 steps
    assert all(map(torch.equal, model.parameters(), before))
    assert_sampled_from_the_policy(engine, prompts, done)


@pytest.mark.parametrize(
    ("bits", "lora"),
    [
        (None, {}),
        (4, {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
        (8, {}),
        (None, {"use_dora": True, "target_modules": ["q_proj", "down_proj"]}),
        (4, {"use_dora": True}),
        (4, {"modules_to_save": ["lm_head"]}),
    ],
)
def test_on_a_gpu_the_weights_follow_training_and_a_second_adapter(checkpoint, bits, lora):
    model = quantised(checkpoint("qwen2_5_vl"), bits, **lora)
    engine, prompts = prepared(checkpoint("qwen2_5_vl"), "qwen2_5_vl", model)
    with gpu_mode(triton=False):
        for change in range(3):
            if change == 2:
                model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["k_proj", "q_proj"]))
                # With two adapters, scoring in 8 bits would go through bitsandbytes, which rounds the activations.
                model.base_model.set_adapter(["second"] if bits == 8 else ["default", "second"])
            nudge(model, change)
            assert_sampled_from_the_policy(engine, prompts, sample(engine, prompts, limit=4, ends=0))
            products = engine.scheduler.batch.weights.products.values()
            assert set(map(type, products)) == {AdaptedProjection}
            if change < 2:
                assert len(products) == 2 * 4 + ("modules_to_save" in lora)  # two layers, and a head that trains


@pytest.mark.parametrize("short", [True, False])
def test_a_cpu_merges_weights_only_for_answers_that_turn_out_long(checkpoint, monkeypatch, short):
    (engine, prompts), calls = prepared(checkpoint("gemma3"), "gemma3"), Counter()
    sample(engine, prompts, ends=0)
    spy(monkeypatch, MergedProjection, "multiply", lambda product, _: calls.update([product]))
    done = sample(engine, prompts, ends=250 if short else 1)
    longest = max(map(len, tokens(done)))
    assert longest < scheduler.UNFUSED_WARMUP_TOKENS if short else longest == 20
    assert set(calls.values()) == (set() if short else {20 - scheduler.UNFUSED_WARMUP_TOKENS})
    monkeypatch.setitem(memory.CPU_ALLOWANCE, "weights", 0)
    assert tokens(sample(engine, prompts, ends=250 if short else 1)) == tokens(done)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_smaller_than_a_16_bit_step_survives_merging(dtype):
    torch.manual_seed(0)
    base, update = torch.randn(500, 500).to(dtype), torch.finfo(dtype).eps / 100
    exact = base.float() + update * base.float().abs()
    assert torch.equal(exact.to(dtype), base) and torch.equal(
        decode_weights.stochastic_round(base.float(), dtype), base
    )
    kept = (decode_weights.stochastic_round(exact, dtype).double() - base).sum() / (exact.double() - base).sum()
    assert float(kept) == pytest.approx(1, abs=0.1)
