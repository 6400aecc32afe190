import pytest
import torch

from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill.encoder_calls import EncoderCall
from fastmm.prompts.builder import PromptBuilder
from support.data import picture, user
from support.runs import Work, load

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "llava", "llava_next", "internvl", "gemma3", "gemma4", "mistral3", "smolvlm"]


@torch.no_grad()
@pytest.mark.every_family
@pytest.mark.parametrize("family", FAMILIES)
def test_a_known_picture_in_a_new_pair_is_not_encoded_again(checkpoint, family):
    model, processor = load(checkpoint(family), finetune_vision_layers=False)
    runner, work = ModelRunner(model.eval()), Work(model)
    small, wide, tall = picture(0, (40, 40)), picture(1, (150, 50)), picture(2, (60, 120))

    def encodings(*pictures):
        prompt, before = PromptBuilder(processor).encode([user(*pictures, "Which?")]), work.encoder_calls
        found, calls = runner.forward_row(prompt).logits, work.encoder_calls - before
        assert torch.allclose(found, runner.forward(runner.row_inputs(prompt)).logits, atol=1e-4)
        return calls

    assert encodings(small, wide) >= 2 and encodings(tall) >= 1
    assert encodings(tall, small) == encodings(wide, tall, wide) == 0


@torch.no_grad()
def test_only_what_the_decoder_uses_is_kept(checkpoint):
    model, processor = load(checkpoint("llava"), finetune_vision_layers=False)
    runner = ModelRunner(model)
    prompt = PromptBuilder(processor).encode([user(picture(0), "What?")])
    runner.forward_row(prompt)
    image_tokens = int((prompt.ids == model.config.image_token_id).sum())
    assert runner.encoder_cache._host_cache.size == 4 * image_tokens * model.config.text_config.hidden_size


@torch.no_grad()
def test_results_that_cannot_be_put_end_to_end_are_encoded_together(checkpoint):
    def ragged(pixel_values):
        return torch.ones(len(pixel_values), int(pixel_values.max()))

    cache = ModelRunner(load(checkpoint("llava"), finetune_vision_layers=False)[0]).encoder_cache
    call = EncoderCall("get_image_features", ragged, {"pixel_values": torch.tensor([[2.0], [3.0]])})
    assert cache.fetch_or_compute(call).shape == (2, 3)


def one_entry(weight):
    weight.view(-1)[7] += 1


@torch.no_grad()
@pytest.mark.parametrize(
    "overwrite",
    [torch.Tensor.neg_, lambda weight: weight.copy_(weight.flip(0)), one_entry],
    ids=["signs", "order", "one entry"],
)
def test_an_encoder_that_is_overwritten_through_data_runs_again_and_only_then(checkpoint, overwrite):
    model, processor = load(checkpoint("llava"), finetune_vision_layers=False)
    runner, work = ModelRunner(model.eval()), Work(model)
    prompt = PromptBuilder(processor).encode([user(picture(0), "What?")])
    before = runner.forward_row(prompt).logits
    runner.encoder_cache.refresh()
    assert runner.forward_row(prompt).logits.equal(before) and work.encoder_calls == 1

    overwrite(next(weight for name, weight in model.named_parameters() if name.endswith("linear_2.weight")).data)
    runner.encoder_cache.refresh()
    after = runner.forward_row(prompt).logits
    assert not after.equal(before)
    torch.testing.assert_close(after, model(**runner.row_inputs(prompt)).logits[:, -1:])


@torch.no_grad()
def test_a_model_that_scales_its_encoders_result_in_place_does_not_spoil_the_cache(checkpoint):
    model, processor = load(checkpoint("gemma3n"), finetune_vision_layers=False)
    model.get_base_model().model.embed_vision.requires_grad_()  # so the encoder is cached without its projector
    runner = ModelRunner(model.eval())
    prompt = PromptBuilder(processor).encode([user(picture(0), "What?")])
    given = []
    runner.structure.base.model.embed_vision.register_forward_pre_hook(
        lambda _, args, kwargs: given.append(kwargs["inputs_embeds"].clone()) if "inputs_embeds" in kwargs else None,
        with_kwargs=True,
    )
    model(**runner.row_inputs(prompt))
    runner.forward_row(prompt)
    runner.forward_row(prompt)
    assert prompt.encoded
    torch.testing.assert_close(given[1:], [given[0]] * 2)


@torch.no_grad()
def test_a_frozen_encoder_runs_without_dropout_while_the_model_trains(checkpoint):
    model, processor = load(checkpoint("llava"), finetune_vision_layers=False)
    runner = ModelRunner(model)
    for name, module in model.named_modules():
        if "vision_tower" in name and name.endswith("self_attn"):
            module.dropout = 0.5
    prompt = PromptBuilder(processor).encode([user(picture(0), "What?")])
    expected = model.eval()(**runner.row_inputs(prompt)).logits[:, -1:]
    assert not torch.allclose(model.train()(**runner.row_inputs(prompt)).logits[:, -1:], expected, atol=1e-3)
    torch.testing.assert_close(runner.forward_row(prompt).logits, expected)
