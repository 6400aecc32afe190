import pytest
import torch

from fastmm import FastModel, add_new_tokens


def load(folder):
    return FastModel.from_pretrained(folder, dtype=torch.float32, load_in_4bit=False)


def matrices(model):
    return [layer.weight.detach().clone() for layer in (model.get_input_embeddings(), model.get_output_embeddings())]


@pytest.mark.every_family
@pytest.mark.parametrize(("family", "method", "share"), [("qwen2_5_vl", "mean", 0), ("gemma3", "interpolation", 0.25)])
def test_a_new_token_starts_between_the_mean_and_its_spelling(checkpoint, said, family, method, share):
    model, processor = load(checkpoint(family))
    spelling = processor.tokenizer.encode("<box>", add_special_tokens=False)
    before = matrices(model)
    add_new_tokens(model, processor, ["<box>", "<|im_end|>", "<box>"], method, 0.25, pad_to_multiple_of=16)
    (token,) = processor.tokenizer.encode("<box>", add_special_tokens=False)
    for old, new in zip(before, matrices(model), strict=True):
        assert torch.equal(new[: len(old)], old) and len(new) % 16 == 0
        torch.testing.assert_close(new[token], (1 - share) * old.mean(0) + share * old[spelling].mean(0))
    assert any("already has ['<|im_end|>']" in line for line in said)
    assert f"trainable_token_indices=[{token}]" in said[-1]


def test_a_refusal_adds_nothing(checkpoint):
    model, tokenizer = load(checkpoint("llama"))
    size = len(tokenizer)
    with pytest.raises(ValueError, match="list of strings"):
        add_new_tokens(model, tokenizer, "<box>")
    with pytest.raises(ValueError, match="before get_peft_model"):
        add_new_tokens(FastModel.get_peft_model(model), tokenizer, ["<box>"])
    assert len(tokenizer) == size


def test_tokens_that_fit_in_spare_rows_come_back_with_the_adapter(checkpoint, tmp_path):
    model, tokenizer = load(checkpoint("llama"))
    model.resize_token_embeddings(len(tokenizer) + 8, mean_resizing=False)
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    model, tokenizer = load(tmp_path / "base")
    add_new_tokens(model, tokenizer, ["<box>"])
    model = FastModel.get_peft_model(model)
    model.save_lora(tmp_path / "adapter", tokenizer)
    reloaded, tokenizer = load(tmp_path / "adapter")
    torch.testing.assert_close(matrices(reloaded), matrices(model))
    assert len(tokenizer.encode("<box>", add_special_tokens=False)) == 1
