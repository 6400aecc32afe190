import pytest
import torch

from fastmm import UnslothTrainer, UnslothTrainingArguments, unsloth_train
from support.runs import load, trainable


def steps(folder, output, lora, **settings):
    """The change in each weight from one step of plain SGD."""
    model, tokenizer = load(folder, **lora)
    settings.update(max_steps=1, optim="sgd", learning_rate=1.0, save_strategy="no", report_to="none")
    args = UnslothTrainingArguments(output_dir=str(output), **settings)
    trainer = UnslothTrainer(model=model, tokenizer=tokenizer, train_dataset=[{"text": "A cat."}], args=args)
    before = trainable(model)
    unsloth_train(trainer)
    return {name: weight - before[name] for name, weight in trainable(model).items()}


@pytest.mark.every_family
def test_embeddings_and_lora_b_step_at_their_own_rates(checkpoint, tmp_path):
    lora = {"modules_to_save": ["embed_tokens", "lm_head"], "init_lora_weights": False}
    plain = steps(checkpoint("llama"), tmp_path, lora)
    scaled = steps(checkpoint("llama"), tmp_path, lora, embedding_learning_rate=0.25, loraplus_lr_ratio=4)
    for name, step in plain.items():
        factor = 1 if "lora_A" in name else 4 if "lora_B" in name else 0.25
        assert step.any()
        torch.testing.assert_close(scaled[name], factor * step, atol=1e-6, rtol=1e-4)


def test_a_rate_for_frozen_embeddings_gives_a_notice(checkpoint, tmp_path, said):
    steps(checkpoint("llama"), tmp_path, {}, embedding_learning_rate=0.25)
    assert any("embedding_learning_rate has no effect" in line for line in said)
