"""What PEFT can train, fastmm samples from, trains exactly and merges."""

import peft
import pytest
import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer

from fastmm import FastModel
from fastmm.engine.generation.fusion.decode_weights import MergedProjection
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.prompts.builder import PromptBuilder
from support import oracle
from support.data import image_rows, text_rows
from support.runs import nudge, one_step, spy

TOKENS = list(range(30, 120))
# A dict goes to get_peft_model, and a config to PEFT itself.
ADAPTERS = {
    "DoRA with rsLoRA and a convolution": (
        "qwen2_5_vl",
        {"use_dora": True, "use_rslora": True, "target_modules": ["q_proj", "down_proj", "patch_embed.proj"]},
    ),
    "biases and tokens of the head": (
        "biased",
        {"lora_bias": True, "bias": "lora_only", "trainable_token_indices": {"lm_head": TOKENS}},
    ),
    "PiSSA and tied tokens": ("tied", {"init_lora_weights": "pissa", "trainable_token_indices": TOKENS}),
    "repeated layers": ("llama", {"layer_replication": [(0, 2), (1, 2)]}),
    "head and embeddings": ("tied", peft.LoraConfig(target_modules=["lm_head", "embed_tokens", "q_proj"])),
    "AdaLoRA": ("llama", peft.AdaLoraConfig(target_modules=["q_proj"], total_step=10)),
    "IA3": ("llama", peft.IA3Config()),
}


@pytest.mark.parametrize(("family", "adapter"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_samples_trains_and_merges(checkpoint, tmp_path, monkeypatch, family, adapter):
    model, processor = FastModel.from_pretrained(checkpoint(family), dtype=torch.float32, load_in_4bit=False)
    if isinstance(adapter, dict):
        model = FastModel.get_peft_model(model, r=4, lora_alpha=6, **adapter)
    else:
        model = peft.get_peft_model(model, adapter)
    nudge(model, 1)
    rows, meanings = image_rows(1) if hasattr(processor, "tokenizer") else text_rows(1)
    step = one_step(checkpoint(family), rows, meanings, model=model, processor=processor, beta=0.0)
    step.assert_exact()
    assert step.expected.keys() == step.change.keys()

    engine, merged_layers = step.trainer.fastmm.policy.engine, set()
    spy(monkeypatch, MergedProjection, "multiply", lambda product, _: merged_layers.update(product.layers))
    table_copies = []
    spy(monkeypatch, TrainableTokensLayer, "get_merged_weights", lambda *_: table_copies.append(1))
    sampling = SamplingParams(16, (), 0, suppress_tokens=tuple(engine.runner.structure.never_sampled))
    (completion,) = engine.generate([PromptBuilder(processor).encode(meanings[0])], sampling)
    if isinstance(adapter, dict):
        assert model.get_decoder().layers[-1].self_attn.q_proj in merged_layers
    assert len(table_copies) < len(completion.tokens)
    model.save_pretrained_merged(tmp_path / "merged", processor)
    inputs = oracle.encode(processor, meanings[0])
    with torch.no_grad():
        expected = oracle.row_logprobs(model.eval(), inputs, completion.tokens)
        merged = oracle.row_logprobs(oracle.load_plain(tmp_path / "merged")[0], inputs, completion.tokens)
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(merged, expected, atol=0.02, rtol=0)  # it is stored in fp16


def test_an_adapter_that_the_prompt_switches_on_is_not_shared_even_while_it_is_zero(checkpoint, said):
    model, tokenizer = FastModel.from_pretrained(checkpoint("llama"), dtype=torch.float32, load_in_4bit=False)
    options = {"alora_invocation_tokens": [tokenizer.bos_token_id], "use_gradient_checkpointing": False}
    model = FastModel.get_peft_model(model, **options)
    one_step(checkpoint("llama"), *text_rows(1), model=model, processor=tokenizer, beta=0.0).assert_exact("fallback")
    assert any("switched on by tokens" in line for line in said)
