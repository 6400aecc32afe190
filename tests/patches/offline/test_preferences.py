"""`DPOTrainer` and `KTOTrainer`."""

import inspect
import re

import pytest
import torch
import trl
from datasets import Dataset

from fastmm import FastModel, RowError
from support import oracle
from support.data import image_rows, picture, text_rows, user
from support.runs import load, nudge, trainable
from support.trainers import answered, config, make_trainer, second_step, turn

LOSS_TYPES = re.findall(r"""loss_type == ['"](\w+)""", inspect.getsource(inspect.getmodule(trl.DPOTrainer)))
OPTIONS = [
    *({"loss_type": [name], "label_smoothing": 0.1} for name in LOSS_TYPES),
    *({"f_divergence_type": name} for name in ("forward_kl", "js_divergence", "alpha_divergence")),
    {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]},
    {"ld_alpha": 0.5},
    {"use_weighting": True, "learning_rate": 1e5},  # a random model's weights are tiny
]


def test_the_loss_types_were_found():
    assert len(LOSS_TYPES) >= 15 and "sigmoid" in LOSS_TYPES


@pytest.mark.parametrize("settings", OPTIONS, ids=lambda settings: str(next(iter(settings.items()))))
def test_each_of_dpos_losses_and_its_metrics_are_those_of_the_plain_model(checkpoint, settings):
    lora = {"use_gradient_checkpointing": False}
    step = second_step("dpo", checkpoint("llava"), *image_rows(2, 0, 3, 1), by_trl=True, lora=lora, **settings)
    step.assert_exact_and_read_once()
    for name in step.metrics.keys() - {"num_tokens"}:
        assert step.trainer.state.log_history[1][name] == pytest.approx(step.metrics[name], rel=1e-3, abs=1e-5), name


def test_ktos_other_loss(checkpoint):
    step = second_step("kto", checkpoint("llava"), *image_rows(2, 0, 3, 1), loss_type="apo_zero_unpaired")
    step.assert_exact_and_read_once()


@pytest.mark.parametrize("family", ["llama", "softcapped"])
@pytest.mark.parametrize("precomputes", [False, True])
def test_text_is_tokenized_by_trl_and_its_prompts_are_read_once(checkpoint, family, precomputes):
    step = second_step("dpo", checkpoint(family), *text_rows(4), precompute_ref_log_probs=precomputes)
    step.assert_exact_and_read_once()
    assert "prompt_ids" in step.trainer.train_dataset.column_names
    assert (step.read <= step.least / 2) == precomputes


def own_loss(trainer_class):
    class Own(trainer_class):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    return Own


@pytest.mark.parametrize("method", ["dpo", "kto"])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_subclass_with_a_loss_of_its_own_is_exact_with_one_notice(checkpoint, said, method, family):
    subclass = own_loss(getattr(trl, f"{method.upper()}Trainer"))
    assert second_step(method, checkpoint(family), *image_rows(2, 0, 1, 1), trainer_class=subclass).error < 1e-4
    assert sum("Own has a compute_loss" in line for line in said) == 1


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("dpo", {"max_length": 30, "pad_to_multiple_of": 8}),
        ("dpo", {"max_length": 12, "truncation_mode": "keep_end"}),
        ("kto", {"max_length": 33}),
        ("kto", {"precompute_ref_log_probs": True}),
    ],
    ids=str,
)
def test_on_text_the_update_and_the_metrics_are_those_of_trls_own_forward(checkpoint, method, settings):
    stock_class, runs = getattr(trl, f"{method.upper()}Trainer"), []
    for trainer_class in (stock_class, own_loss(stock_class)):
        model, tokenizer = load(checkpoint("softcapped"))
        nudge(model, 1)
        rows = answered(method, text_rows(4)[0])
        trainer = make_trainer(method, model, tokenizer, rows, trainer_class=trainer_class, max_steps=1, **settings)
        nudge(model, 2)
        before = trainable(model)
        trainer.train()
        runs.append(({name: before[name] - own for name, own in trainable(model).items()}, trainer))
    (change, ours), (expected, theirs) = runs
    assert (ours.fastmm.policy.path, theirs.fastmm.policy.path) == ("shared", None)
    assert oracle.relative_error(change, expected) < 1e-4
    for name, value in theirs.state.log_history[0].items():
        assert name.startswith("seconds/") or ours.state.log_history[0][name] == pytest.approx(value, rel=1e-3), name


def test_a_reference_model_of_the_users_shares_the_encoder_and_is_not_stored(checkpoint, tmp_path):
    folder = checkpoint("llava")
    model, processor = load(folder, finetune_vision_layers=False)
    nudge(model, 1)
    settings = {"extra": {"ref_model": oracle.load_plain(folder)[0]}, "save_strategy": "steps", "save_steps": 1}
    rows = answered("dpo", image_rows(1, 1)[0])
    trainer = make_trainer("dpo", model, processor, rows, output_dir=str(tmp_path), max_steps=1, **settings)
    trainer.train()
    assert trainer.state.log_history[0]["rewards/chosen"] != 0
    assert (tmp_path / "checkpoint-1").is_dir() and not list(tmp_path.rglob("kl_reference*"))


def test_precomputing_with_media_is_not_needed(checkpoint, said):
    step = second_step("dpo", checkpoint("llava"), *image_rows(2, 0, 1, 1), precompute_ref_log_probs=True)
    step.assert_exact_and_read_once()
    assert sum("precompute_ref_log_probs=True is not needed" in line for line in said) == 1


def test_a_model_by_name_with_older_arguments(checkpoint):
    from peft import LoraConfig

    rows = answered("dpo", image_rows(1, 2)[0])
    args, adapter = config("dpo", max_steps=1), LoraConfig(target_modules=["q_proj"])
    trainer = trl.DPOTrainer(checkpoint("qwen2_5_omni"), args=args, train_dataset=rows, peft_config=adapter, beta=0.5)
    trainer.train()
    assert trainer.beta == 0.5 and trainer.fastmm.policy.path == "shared"
    assert trainer.state.log_history[0]["loss"] == pytest.approx(0.6931, abs=1e-4)


@pytest.fixture
def collator_of(checkpoint):
    def build(method):
        rows = answered(method, image_rows(1)[0])
        return make_trainer(method, *load(checkpoint("llava")), rows).data_collator

    return build


def test_every_form_of_a_pair_gives_the_same_batch(collator_of):
    question, image = [{"role": "user", "content": "A?"}], {"image": picture(0)}
    inline = [user(picture(0), "A?")]
    forms = [
        {"prompt": question, "chosen": turn("a"), "rejected": turn("bb"), **image},
        {"prompt": "A?", "chosen": "a", "rejected": "bb", **image},
        {"chosen": inline + turn("a"), "rejected": inline + turn("bb")},
        {"prompt": "A?", "chosen": question + turn("a"), "rejected": question + turn("bb"), **image},
    ]
    collator = collator_of("dpo")
    first, *others = (collator([row]) for row in forms)
    for other in others:
        torch.testing.assert_close(other, first)
    answers = [ids[mask.bool()] for ids, mask in zip(first["input_ids"], first["completion_mask"], strict=True)]
    assert collator.processor.batch_decode(answers) == ["a<|im_end|>", "bb<|im_end|>"]


@pytest.mark.parametrize(
    ("label", "expected"), [(True, True), ("False", False), (0, False), (1.0, True), ("TRUE ", True)]
)
def test_a_label_may_be_written_as_a_spreadsheet_would(collator_of, label, expected):
    row = {"prompt": "A?", "completion": "a", "label": label, "image": picture(0)}
    assert collator_of("kto")([row])["label"].tolist() == [expected]


@pytest.mark.parametrize(
    ("method", "columns", "message"),
    [
        ("dpo", {"chosen": "a"}, "needs `chosen` and `rejected`"),
        ("dpo", {"chosen": "a", "rejected": float("nan")}, r"with a value are \['prompt', 'image', 'chosen'\]"),
        ("kto", {"completion": float("nan"), "label": True}, "needs `prompt`, `completion` and `label`"),
        ("dpo", {"chosen": "a", "rejected": [user(picture(1), "b")]}, "A completion holds media"),
        ("dpo", {"chosen": "a long one", "rejected": "<|im_end|>b"}, "spells"),
        ("kto", {"completion": "a", "label": "good"}, "`label` is 'good'"),
        ("kto", {"completion": "a"}, "needs `prompt`, `completion` and `label`"),
    ],
)
def test_a_row_that_cannot_be_read_says_why(collator_of, method, columns, message):
    with pytest.raises(RowError, match=message):
        collator_of(method)([{"prompt": "A?", "image": picture(0), **columns}])


def test_a_trainer_of_text_refuses_to_evaluate_video_without_it(checkpoint):
    model, processor = FastModel.from_pretrained(checkpoint("qwen3_vl"), dtype=torch.float32, full_finetuning=True)
    rows = answered("dpo", text_rows(2)[0])
    with pytest.raises(ValueError, match="These rows hold video"):
        make_trainer("dpo", model, processor, rows).evaluate(Dataset.from_list([{**rows[0], "video": "a.mp4"}]))
