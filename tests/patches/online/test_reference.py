"""The KL reference is the policy that a run starts from, whatever was done to it before, and after a resume too."""

import copy
import shutil

import peft
import pytest
import torch
from trl import SFTConfig, SFTTrainer

from fastmm import FastModel
from fastmm.patches.trainer import reference
from support import oracle
from support.data import text_rows
from support.runs import load, make_trainer, nudge, trainable

ROWS, MEANINGS = text_rows(1)
SAVING = {"max_steps": 2, "learning_rate": 0.1, "beta": 0.5, "save_strategy": "steps", "save_steps": 1}


def logged_kl(trainer):
    return [log["kl"] for log in trainer.state.log_history if "kl" in log]


def whole_model(folder):
    return FastModel.from_pretrained(folder, dtype=torch.float32, full_finetuning=True)


def after_a_run(folder):
    model, tokenizer = load(folder)
    make_trainer(model, tokenizer, ROWS, beta=0.1).train()
    return model, tokenizer


def second_adapter_active(folder):
    model, tokenizer = load(folder)
    nudge(model, 1)
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    model.set_adapter("second")
    return model, tokenizer


def warmed_up_with_a_new_token(folder):
    model, tokenizer = whole_model(folder)
    tokenizer.add_tokens(["<box>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    args = SFTConfig("sft", max_steps=1, learning_rate=0.01, bf16=False, save_strategy="no", report_to="none")
    SFTTrainer(model, args, train_dataset=[{"text": "A <box>."}], processing_class=tokenizer).train()
    return model, tokenizer


def plain_copy(folder, model):
    """The same weights in a model that no trainer has touched."""
    twin = oracle.load_plain(folder)[0]
    twin.resize_token_embeddings(model.get_input_embeddings().num_embeddings, mean_resizing=False)
    for name, config in copy.deepcopy(getattr(model, "peft_config", {})).items():
        if isinstance(twin, peft.PeftModel):
            twin.add_adapter(name, config)
        else:
            twin = peft.get_peft_model(twin, config, name)
        twin.set_adapter(name)
    twin.load_state_dict(model.state_dict())
    return twin.eval()


STARTS = {
    "pissa": lambda folder: load(folder, init_lora_weights="pissa"),
    "a trained head": lambda folder: load(folder, modules_to_save=["lm_head"], bias="all"),
    "a second run": after_a_run,
    "another adapter": second_adapter_active,
    "full fine-tuning": warmed_up_with_a_new_token,
}


@pytest.mark.parametrize("start", STARTS)
def test_kl_is_measured_from_the_starting_policy(checkpoint, monkeypatch, tmp_path, start):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = STARTS[start](checkpoint("llama"))
    begun = plain_copy(checkpoint("llama"), model)
    settings = {"beta": 0.1, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    trainer = make_trainer(model, tokenizer, ROWS, **settings)
    torch.testing.assert_close(model.state_dict(), begun.state_dict())

    nudge(model, 2, size=0.02)
    moved = plain_copy(checkpoint("llama"), model)
    trainer.train()
    inputs = oracle.encode(tokenizer, MEANINGS[0])
    gaps = []
    for _, ids, _ in trainer.reward_funcs[0].seen:
        gaps.append(oracle.row_logprobs(begun, inputs, ids) - oracle.row_logprobs(moved, inputs, ids))
    gap = torch.cat(gaps).detach()
    assert logged_kl(trainer) == pytest.approx([float((gap.exp() - gap - 1).mean())], rel=0.01)
    assert trainer.fastmm.policy.path == "shared"


@pytest.mark.parametrize("is_full", [False, True])
def test_a_model_loaded_from_its_checkpoint_resumes_with_the_runs_reference(checkpoint, tmp_path, is_full):
    model, tokenizer = (whole_model if is_full else load)(checkpoint("llama"))
    nudge(model, 1, size=0.02)
    whole = make_trainer(model, tokenizer, ROWS, output_dir=str(tmp_path), **SAVING)
    whole.train()

    folder = str(tmp_path / "checkpoint-1")
    again = FastModel.from_pretrained(folder, dtype=torch.float32, load_in_4bit=False, full_finetuning=is_full)
    resumed = make_trainer(*again, ROWS, **SAVING)
    resumed.train(resume_from_checkpoint=folder)
    assert logged_kl(whole)[1] > 0 and logged_kl(resumed) == pytest.approx(logged_kl(whole))
    torch.testing.assert_close(trainable(resumed.model), trainable(model))


def test_a_checkpoint_of_format_1_gives_its_reference_or_a_notice(checkpoint, tmp_path, said):
    """Such a checkpoint has TRL's copy of the starting adapter in a subfolder, or no reference at all."""
    model, tokenizer = load(checkpoint("llama"))
    nudge(model, 1)
    model.save_pretrained(tmp_path / "start")
    whole = make_trainer(model, tokenizer, ROWS, output_dir=str(tmp_path), **SAVING)
    whole.train()
    folder = tmp_path / "checkpoint-1"
    (folder / reference.FILE).unlink()

    def resume():
        trainer = make_trainer(oracle.load_plain(checkpoint("llama"), folder)[0], tokenizer, ROWS, **SAVING)
        trainer.train(resume_from_checkpoint=str(folder))
        return trainer

    shutil.copytree(tmp_path / "start", folder / "ref")
    resumed = resume()
    assert list(resumed.model.peft_config) == ["default"]
    torch.testing.assert_close(trainable(resumed.model), trainable(model))
    assert not any("no KL reference" in line for line in said)

    shutil.rmtree(folder / "ref")
    resume()
    assert any("no KL reference" in line for line in said)
