"""`SFTTrainer` on rows with media."""

import pytest
import torch
from datasets import Dataset
from trl import SFTTrainer

from fastmm import RowError, VisionDataCollator, train_on_responses_only
from support import oracle
from support.data import image_rows, picture, text_rows, user
from support.runs import Work, load, nudge, plain_twin, trainable
from support.trainers import answered, make_trainer, second_step, turn

SYSTEM = {"role": "system", "content": [{"type": "text", "text": "Look closely, and say all that you see. " * 3}]}


def chats():
    """Whole conversations, of which three share a system turn, two a picture too, and one has a later picture."""
    answer = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}
    return [
        [SYSTEM, user(picture(0), "Who?"), answer],
        [SYSTEM, user("And now?"), answer, user(picture(1), "Here?"), answer],
        [user("Hello"), answer],
        [SYSTEM, user(picture(0), "Is it big?"), answer],
    ]


def change_of(trainer):
    before = trainable(trainer.model)
    trainer.train()
    return {name: before[name] - weight for name, weight in trainable(trainer.model).items()}


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
@pytest.mark.parametrize("answers_only", [False, True])
def test_conversations_have_their_loss_within_a_shared_prefix_and_after_a_later_picture(
    checkpoint, family, answers_only
):
    model, processor = load(checkpoint(family))
    nudge(model, 1)
    plain, plain_processor = plain_twin(model, checkpoint(family))
    media = [getattr(plain.config, name, -1) for name in ("image_token_id", "vision_start_token_id")]
    answer = plain_processor.tokenizer("A cat.<|im_end|>", add_special_tokens=False, return_tensors="pt").input_ids[0]
    logprobs = []
    for chat in chats():
        inputs = plain_processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
        ids = inputs["input_ids"][0, 1:]
        counts = ~torch.isin(ids, torch.tensor(media))
        if answers_only:
            starts = (ids.unfold(0, len(answer), 1) == answer).all(1).nonzero()
            counts = torch.isin(torch.arange(len(ids)), starts + torch.arange(len(answer)))
        logprobs.append(plain(**inputs).logits[0, :-1].log_softmax(-1)[range(len(ids)), ids][counts])
    (-torch.cat(logprobs).mean()).backward()
    expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}

    rows = [{"messages": chat} for chat in chats()]
    trainer = make_trainer("sft", model, processor, rows, max_steps=1, assistant_only_loss=answers_only)
    assert oracle.relative_error(change_of(trainer), expected) < 1e-4
    work = Work(model)
    trainer.train()
    assert (
        trainer.fastmm.policy.path == "shared" and work.tokens < 0.75 * trainer.state.log_history[0]["num_tokens"] / 2
    )


@pytest.mark.parametrize("settings", [{"loss_type": "dft"}, {"packing": True}, {"padding_free": True}], ids=str)
def test_trls_options_on_the_shared_path(checkpoint, settings):
    second_step("sft", checkpoint("qwen3_vl"), *image_rows(2, 0, 1, 1), **settings).assert_exact_and_read_once()


def test_the_collator_of_unsloths_notebooks_runs_on_the_engine_too(checkpoint):
    model, processor = load(checkpoint("qwen3_vl"))
    extra = {"data_collator": VisionDataCollator(model, processor), "processing_class": processor.tokenizer}
    step = second_step("sft", checkpoint("qwen3_vl"), *image_rows(2, 0, 1, 1), loaded=(model, processor), extra=extra)
    step.assert_exact_and_read_once()


class OwnLoss(SFTTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        assert "input_ids" in inputs and all(map(torch.is_tensor, inputs.values()))
        return super().compute_loss(model, inputs, *args, **kwargs)


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"trainer_class": OwnLoss}, "OwnLoss has a compute_loss"),
        ({"extra": {"compute_loss_func": summed_loss}}, "compute_loss_func"),
        ({"label_smoothing_factor": 1e-9}, "label_smoothing_factor"),
        ({"neftune_noise_alpha": 1e-9}, "NEFTune"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_needs_the_models_own_forward_is_exact_with_one_notice(checkpoint, said, settings, reason):
    step = second_step("sft", checkpoint("qwen3_vl"), *image_rows(2, 0, 1, 1), **settings)
    (notice,) = [line for line in said if "run padded" in line]
    assert step.error < 1e-4 and reason in notice


def test_metrics_on_the_logits_see_the_media_and_training_stays_on_the_engine(checkpoint):
    rows, meanings = image_rows(2, 1)
    rows, seen = answered("sft", rows), []
    model, processor = load(checkpoint("llava"))
    extra = {"compute_metrics": lambda prediction: seen.append(prediction) or {}, "eval_dataset": rows}
    trainer = make_trainer("sft", model, processor, rows, extra=extra)
    on_the_fallback = trainer.evaluate()["eval_loss"]
    inputs = oracle.encode(processor, meanings[1])
    last = inputs["input_ids"].shape[1] - 1
    torch.testing.assert_close(torch.tensor(seen[0].predictions[1, last]), model(**inputs).logits[0, last].detach())
    assert trainer.fastmm.policy.path is None
    trainer.compute_metrics = None
    assert trainer.evaluate()["eval_loss"] == pytest.approx(on_the_fallback, rel=1e-5)
    assert trainer.fastmm.policy.path == "shared"


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "gemma3n", "smolvlm"])
def test_the_engine_logs_the_metrics_and_makes_the_update_of_trls_own_forward(checkpoint, family):
    """With experts, that includes their balancing loss."""
    rows, runs = answered("sft", image_rows(2, 0, 1, 1)[0]), []
    for trainer_class in (SFTTrainer, OwnLoss):
        model, processor = load(checkpoint(family))
        nudge(model, 1)
        trainer = make_trainer("sft", model, processor, rows, trainer_class=trainer_class, max_steps=1)
        runs.append((change_of(trainer), trainer.state.log_history[0], trainer.fastmm.policy.path))
    (change, log, path), (expected, expected_log, no_path) = runs
    assert (path, no_path) == ("shared", None) and oracle.relative_error(change, expected) < 1e-4
    assert ("aux_loss" in log) == ("moe" in family)
    for name in expected_log.keys() - {name for name in log if name.startswith("seconds/")}:
        assert log[name] == pytest.approx(expected_log[name], rel=1e-4), name


def test_the_data_loader_still_gives_whole_batches_to_whoever_asks(checkpoint):
    model, processor = load(checkpoint("llava"))
    rows = [{"messages": [user(picture(0), "A?"), *turn("a")]}] * 2
    trainer = train_on_responses_only(make_trainer("sft", model, processor, rows))
    batch = next(iter(trainer.get_train_dataloader()))
    assert processor.decode(batch["labels"][0][batch["labels"][0] != -100]) == "a<|im_end|>"
    assert float(model(**batch).loss) == pytest.approx(float(model(**trainer.data_collator(rows)).loss))


def test_text_and_a_users_own_collator_stay_trls(checkpoint):
    model, processor = load(checkpoint("llava"))
    text = [{"messages": [*row["prompt"], *turn("a")], "source": "scan 1.png"} for row in text_rows(4)[0]]
    leftover = [{"text": "Count on", "audio": "missing.wav"}] * 4
    plain = VisionDataCollator(model, processor)
    own = {"extra": {"data_collator": lambda rows: plain(rows)}, "dataset_kwargs": {"skip_prepare_dataset": True}}
    with_pictures = answered("sft", image_rows(1, 1, 1, 1)[0])
    for rows, settings in ((text, {}), (leftover, {}), (with_pictures, {**own, "remove_unused_columns": False})):
        trainer = make_trainer("sft", model, processor, rows, max_steps=1, learning_rate=0.01, **settings)
        assert trainer.train().training_loss > 0 and not hasattr(trainer, "fastmm")


def test_a_medium_far_into_a_dataset_of_text_is_found(checkpoint):
    rows = [{"messages": [user("Hi"), {"role": "assistant", "content": [{"type": "text", "text": "Yo"}]}]}] * 500
    with_video = {"messages": [user({"type": "video", "path": "missing.mp4"}, "Hi"), rows[0]["messages"][1]]}
    trainer = make_trainer("sft", *load(checkpoint("qwen3_vl")), Dataset.from_list([*rows, with_video]))
    with pytest.raises(RowError, match=r"Row 0: .*missing\.mp4"):
        trainer.evaluate([with_video])


@pytest.mark.parametrize("form", ["text", "prompt"])
def test_rows_that_are_rendered_already_get_no_second_template(checkpoint, form):
    model, processor = load(checkpoint("llava"))
    prompt = processor.apply_chat_template([user({"type": "image"}, "A?")], add_generation_prompt=True)
    row = {"text": f"{prompt}a<|im_end|>"} if form == "text" else {"prompt": prompt, "completion": "a<|im_end|>"}
    trainer = make_trainer("sft", model, processor, [{**row, "images": [picture(0)]}])
    expected = trainer.data_collator([{"prompt": [user(picture(0), "A?")], "answer": "a"}])
    batch = next(iter(trainer.get_train_dataloader()))
    assert batch["input_ids"].equal(expected["input_ids"]) and batch["pixel_values"].equal(expected["pixel_values"])
    assert batch["labels"].equal(expected["labels"]) == (form == "prompt")


def test_a_rows_tools_reach_the_template(checkpoint):
    model, processor = load(checkpoint("llava"))
    processor.chat_template = "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}" + processor.chat_template
    row = {"prompt": "A?", "completion": "a", "image": picture(0), "tools": '[{"name": "zoom"}]'}
    collator = make_trainer("sft", model, processor, [row]).data_collator
    assert processor.decode(collator([row])["input_ids"][0]).startswith("zoom<")
    with pytest.raises(RowError, match="`tools` is not valid JSON"):
        collator([{**row, "tools": "[{"}])
