"""`SFTTrainer` scripts, on whichever stack is installed."""

import ast
import gc

import pytest
import torch
from datasets import Dataset
from transformers import TrainingArguments
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from fastmm import FastLanguageModel, FastModel, VisionDataCollator, is_bfloat16_supported
from support import oracle
from support.data import image_rows
from support.processes import python
from support.runs import load, plain_twin, trainable

OTHER_FAMILIES = ["idefics3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3n", "gemma4", "smolvlm", "qwen2_5_omni"]
ROWS = [{"words": "Count" + " on" * number, "text": "Count" + " on" * number} for number in range(4, 28)]


def longest(trainer):
    return max(map(len, trainer.train_dataset["input_ids"]))


@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("llama", 8), ("qwen2_5_vl", 4)])
def test_the_script_that_an_earlier_attempt_broke(checkpoint, tmp_path, family, bits):
    model, tokenizer = FastLanguageModel.from_pretrained(checkpoint(family), max_seq_length=64, load_in_8bit=bits == 8)
    model = FastLanguageModel.get_peft_model(model, r=16, use_gradient_checkpointing="unsloth", random_state=3407)
    gc.collect()  # or a forked worker might be the one to free another test's video encoder, and its threads
    trainer = SFTTrainer(
        model=model,
        tokenizer=tokenizer,
        train_dataset=Dataset.from_list(ROWS),
        dataset_text_field="text",
        max_seq_length=32,
        dataset_num_proc=6 if family == "llama" and bits == 4 else None,
        packing=False,
        args=TrainingArguments(
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            warmup_ratio=0.1,
            max_steps=20,
            learning_rate=0.01,
            optim="adamw_8bit",
            fp16=not is_bfloat16_supported(),
            bf16=is_bfloat16_supported(),
            logging_steps=1,
            output_dir=str(tmp_path),
            report_to="none",
        ),
    )
    trainer.train()
    logs = trainer.state.log_history[:-1]
    assert [log["learning_rate"] for log in logs[:3]] == pytest.approx([0, 0.005, 0.01])
    assert logs[-1]["loss"] < 0.9 * logs[0]["loss"] and longest(trainer) == 32


@pytest.mark.every_release
@pytest.mark.parametrize(
    ("loader", "family", "kind"),
    [
        (FastLanguageModel, "llama", "text"),
        (FastLanguageModel, "llava", "text"),
        (FastModel, "llava", "text"),
        (FastModel, "llava", "messages"),
        (FastModel, "qwen2_5_vl", "images"),
    ],
)
def test_a_4_bit_script_in_older_spellings_starts_from_the_models_own_loss(checkpoint, tmp_path, loader, family, kind):
    model, processor = loader.from_pretrained(checkpoint(family), dtype=torch.float32)
    model = loader.get_peft_model(model)
    tokenizer = getattr(processor, "tokenizer", processor)
    if kind == "images":
        (row,), (meaning,) = image_rows(2)
        row, options = {**row, "answer": "cats"}, {"data_collator": VisionDataCollator(model, processor)}
        inputs, answer = oracle.encode(processor, meaning), tokenizer("cats<|im_end|>")["input_ids"]
    else:
        text = "<|im_start|>user: Count<|im_end|><|im_start|>assistant: on<|im_end|>"
        messages = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "on"}]
        row = {"words": text} if kind == "text" else {"messages": messages}
        if loader is FastModel:  # like SmolVLM's, this template then writes only content that is a list of parts
            processor.chat_template = processor.chat_template.replace("{{ m.content }}", "")
        options = {"dataset_text_field": "words", "max_seq_length": 64}
        first, *answer = tokenizer(text)["input_ids"]
        inputs = {"input_ids": torch.tensor([[first]])}
    with torch.no_grad():
        total = -float(oracle.row_logprobs(model, inputs, answer).sum())

    before = trainable(model)
    settings = {"max_steps": 2, "learning_rate": 0.001, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    args = TrainingArguments(str(tmp_path), per_device_train_batch_size=2, **settings)
    trainer = SFTTrainer(model=model, tokenizer=processor, train_dataset=[row, row], args=args, **options)
    trainer.train()
    losses = [log["loss"] for log in trainer.state.log_history[:2]]
    # Some releases of transformers also count a row's first label, which is never predicted, and some log 4 decimals.
    counts = [len(answer)] if kind == "images" else [len(answer), len(answer) + 1]
    assert losses[0] in [pytest.approx(total / count, abs=2e-4) for count in counts]
    assert losses[1] < losses[0] and trainable(model).keys() == before.keys()


@pytest.mark.slow
def test_with_todays_spellings_the_losses_are_the_same_with_and_without_fastmm(checkpoint):
    stock, ours = (
        ast.literal_eval(python("-m", "support.sft_script", checkpoint("llama"), *extra).splitlines()[-1].strip())
        for extra in ([], ["fastmm"])
    )
    assert stock == ours and len(set(stock)) == 4


@pytest.mark.parametrize(
    ("settings", "expected"), [({"max_seq_length": 20}, 20), ({"max_length": 1024}, 87), ({}, 40)], ids=str
)
def test_the_length_comes_from_either_spelling_or_else_from_the_loader(checkpoint, tmp_path, settings, expected):
    model, tokenizer = FastModel.from_pretrained(checkpoint("llama"), 40, torch.float32, full_finetuning=True)
    args = SFTConfig(str(tmp_path), report_to="none", **settings)
    rows = [{"words": row["words"] + tokenizer.eos_token} for row in ROWS]
    assert longest(SFTTrainer(model, args, None, rows, tokenizer=tokenizer, dataset_text_field="words")) == expected
    assert args.dataset_text_field == "text"


@pytest.mark.parametrize(("name", "length", "expected"), [("max_length", 1024, 87), ("max_seq_length", 20, 20)])
def test_a_length_that_is_set_after_construction_is_kept(checkpoint, tmp_path, name, length, expected):
    model, tokenizer = FastModel.from_pretrained(checkpoint("llama"), 40, torch.float32, full_finetuning=True)
    args = SFTConfig(str(tmp_path), report_to="none")
    setattr(args, name, length)
    rows = [{"text": row["text"] + tokenizer.eos_token} for row in ROWS]
    assert longest(SFTTrainer(model, args, None, rows, tokenizer=tokenizer)) == expected


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("qwen2_5_vl", marks=pytest.mark.every_release),
        pytest.param("gemma3", marks=pytest.mark.every_family),
        pytest.param("llava", marks=pytest.mark.every_family),
        *(pytest.param(family, marks=pytest.mark.release) for family in OTHER_FAMILIES),
    ],
)
def test_a_step_is_the_mean_over_its_tokens_however_it_is_split(checkpoint, tmp_path, family):
    """Three rows, in micro-batches of 1, of 2 and 1, and of 3."""
    rows, meanings = image_rows(1, 2, 1)
    answers = ["a", "b" * 20, "cccc"]
    rows = [{**row, "answer": answer} for row, answer in zip(rows, answers, strict=True)]
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "report_to": "none"}
    expected = None
    for size, count in ((1, 3), (2, 2), (3, 1)):
        model, processor = load(checkpoint(family), finetune_vision_layers=False)
        model.config.get_text_config().router_aux_loss_coef = 0.0  # the experts' balance is that of each micro-batch
        before = trainable(model)
        if expected is None:
            plain, plain_processor = plain_twin(model, checkpoint(family))
            ids = [processor.tokenizer(f"{text}<|im_end|>", add_special_tokens=False)["input_ids"] for text in answers]
            inputs = [oracle.encode(plain_processor, meaning) for meaning in meanings]
            (-torch.cat([oracle.row_logprobs(plain, *row) for row in zip(inputs, ids, strict=True)]).mean()).backward()
            expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": count}
        args = SFTConfig(str(tmp_path), **settings, **sizes, save_strategy="no", bf16=False)
        SFTTrainer(model, args, VisionDataCollator(model, processor), rows, processing_class=processor).train()
        change = {name: before[name] - weight for name, weight in trainable(model).items()}
        assert oracle.relative_error(change, expected) < 1e-4, size


def test_text_rows_with_a_vision_models_processor(checkpoint, tmp_path):
    model, processor = load(checkpoint("gemma3"))
    args = SFTConfig(str(tmp_path), max_steps=1, report_to="none")
    assert SFTTrainer(model, args, train_dataset=ROWS, tokenizer=processor).train().training_loss > 0


@pytest.mark.parametrize("config", [TrainingArguments, SFTConfig, GRPOConfig])
def test_warmup_ratio_is_that_share_of_the_steps(config):
    def steps(**settings):
        return config("unused", report_to="none", **settings).get_warmup_steps(50)

    assert [steps(warmup_ratio=0.1), steps(warmup_ratio=1.0), steps(warmup_ratio=0.1, warmup_steps=7)] == [5, 50, 7]
    with pytest.raises(ValueError, match="warmup_ratio"):
        steps(warmup_ratio=5)


def test_two_spellings_of_one_setting_are_refused():
    with pytest.raises(ValueError, match="one setting"):
        SFTConfig("unused", max_seq_length=10, max_length=20)
    with pytest.raises(TypeError, match="older name"):
        SFTTrainer("unused", tokenizer=object(), processing_class=object())


def test_two_visible_gpus_in_one_process_train_on_one(checkpoint, tmp_path, said):
    model, tokenizer = load(checkpoint("llama"))
    sft, grpo = SFTConfig(str(tmp_path), report_to="none"), GRPOConfig(str(tmp_path), report_to="none")
    sft._n_gpu = grpo._n_gpu = 2
    trainers = [
        SFTTrainer(model, sft, train_dataset=ROWS, tokenizer=tokenizer),
        GRPOTrainer(model, len, grpo, [{"prompt": "Hi"}], processing_class=tokenizer),
    ]
    assert [trainer.args.train_batch_size for trainer in trainers] == [8, 8]
    assert sum("accelerate launch" in line for line in said) == 1
