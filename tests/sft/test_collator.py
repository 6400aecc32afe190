from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from PIL import Image
from trl import SFTConfig, SFTTrainer

from fastmm import (
    FastModel,
    RowError,
    UnslothVisionDataCollator,
    VisionDataCollator,
    load_data,
    train_on_responses_only,
)
from support import oracle
from support.data import image_rows, picture, user
from support.media import frames
from support.runs import load, one_step, trainable

FAMILIES = ["qwen2_5_vl", "llava", "gemma3", "smolvlm", "llava_next", "qwen3_vl", "qwen3_5", "qwen2_5_omni"]


def answered(*counts):
    rows, meanings = image_rows(*counts)
    return [{**row, "answer": "cat" * (1 + row["number"])} for row in rows], meanings


def trained_text(processor, batch):
    return [processor.tokenizer.decode(labels[labels != -100]) for labels in batch["labels"]]


@pytest.mark.every_family
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_of_any_number_of_images_has_the_loss_of_its_rows_run_alone(checkpoint, family):
    model, processor = oracle.load_plain(checkpoint(family))
    rows, meanings = answered(2, 0, 3)
    expected = []
    for row, meaning in zip(rows, meanings, strict=True):
        answer = processor.tokenizer(row["answer"] + "<|im_end|>", add_special_tokens=False)["input_ids"]
        expected.append(oracle.row_logprobs(model, oracle.encode(processor, meaning), answer))
    batch = VisionDataCollator(model, processor)(rows)
    assert float(model(**batch).loss) == pytest.approx(-float(torch.cat(expected).mean()), rel=1e-5)


@pytest.mark.every_family
def test_video_and_sound_are_read_as_in_grpo(checkpoint):
    model, processor = oracle.load_plain(checkpoint("qwen2_5_omni"))
    media = [{"video": frames(4, size=(56, 56))}, {"audio": torch.arange(8000).sin().numpy()}, {"image": picture(0)}]
    rows = [{"prompt": [user("What?")], "answer": "This.", **medium} for medium in media]
    collator = VisionDataCollator(model, processor)
    alone = [float(model(**collator([row])).loss) for row in rows]
    assert float(model(**collator(rows)).loss) == pytest.approx(sum(alone) / 3, rel=1e-5) and len(set(alone)) == 3


@pytest.mark.every_family
def test_a_conversation_trains_all_its_text_or_only_its_responses(checkpoint):
    model, processor = oracle.load_plain(checkpoint("llava"))
    turns = [user(picture(0), "A?"), {"role": "assistant", "content": "a"}, user("B?"), {"from": "gpt", "value": "b"}]
    everything = trained_text(processor, UnslothVisionDataCollator(model, processor)([{"messages": turns}]))[0]
    assert "A?" in everything and "<image>" not in everything
    collator = VisionDataCollator(model, processor, train_on_responses_only=True)
    assert trained_text(processor, collator([{"messages": turns}])) == ["a<|im_end|>b<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [({"prompt": "Hello"}, "needs `messages`"), ({"messages": [user("Hello")]}, "no token to train on")],
)
def test_a_row_with_nothing_to_learn_is_refused(checkpoint, row, message):
    with pytest.raises(RowError, match=message):
        VisionDataCollator(*oracle.load_plain(checkpoint("llava")), train_on_responses_only=True)([row])


def test_the_nan_of_an_empty_cell_is_never_an_answer(checkpoint):
    model, processor = oracle.load_plain(checkpoint("llava"))
    collator = VisionDataCollator(model, processor)
    empty = dict.fromkeys(["messages", "tools", "completion"], float("nan"))
    assert trained_text(processor, collator([{**empty, "prompt": "A?", "answer": "a"}])) == ["a<|im_end|>"]
    with pytest.raises(RowError, match=r"with a value are \['prompt'\]"):
        collator([{**empty, "prompt": "A?"}])


@pytest.mark.parametrize("container", [list, Dataset.from_list])
@pytest.mark.parametrize("reloaded", [False, True], ids=["same model", "saved adapter"])
def test_a_warm_up_on_grpo_rows_goes_straight_into_grpo_as_its_reference(checkpoint, tmp_path, container, reloaded):
    folder, (rows, meanings) = checkpoint("qwen2_5_vl"), answered(2, 1, 3)
    model, processor = load(folder)
    args = SFTConfig(str(tmp_path), max_steps=6, learning_rate=0.01, logging_steps=1, report_to="none")
    collator = VisionDataCollator(model, processor)
    trainer = SFTTrainer(
        model=model, tokenizer=processor, data_collator=collator, train_dataset=container(rows), args=args
    )
    train_on_responses_only(trainer).train()
    losses = [log["loss"] for log in trainer.state.log_history[:-1]]
    assert losses[-1] < 0.9 * losses[0]
    if reloaded:
        model.save_lora(tmp_path / "adapter")
        warmed = trainable(model)
        model, processor = FastModel.from_pretrained(tmp_path / "adapter", dtype=torch.float32, load_in_4bit=False)
        torch.testing.assert_close(trainable(model), warmed)
    one_step(folder, rows, meanings, model=model, processor=processor, beta=1.0).assert_exact()


@pytest.mark.every_family
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_padding_to_a_multiple_leaves_the_loss_as_it_is(checkpoint, family):
    model, processor = oracle.load_plain(checkpoint(family))
    rows, _ = answered(1, 2)
    tight = VisionDataCollator(model, processor)(rows)
    padded = VisionDataCollator(model, processor, pad_to_multiple_of=256)(rows)
    assert tight["input_ids"].shape[1] < padded["input_ids"].shape[1] == 256
    assert float(model(**padded).loss) == pytest.approx(float(model(**tight).loss), rel=1e-5)
    marked = VisionDataCollator(model, processor, ignore_index=-1)(rows)["labels"]
    assert torch.equal(marked, tight["labels"].clamp(min=-1))


@pytest.mark.parametrize(
    ("arguments", "seen"),
    [
        ({"resize": (56, 84)}, (56, 84)),
        ({"resize": 112}, (112, 56)),
        ({"resize": 84, "resize_dimension": "min"}, (168, 84)),
        ({"resize": 512}, (224, 112)),
    ],
)
def test_resize_sets_the_pixels_that_the_processor_gets(checkpoint, arguments, seen):
    model, processor = oracle.load_plain(checkpoint("qwen2_5_vl"))
    image = picture(0).resize((224, 112))
    batch = VisionDataCollator(model, processor, **arguments)([{"prompt": "What?", "answer": "This.", "image": image}])
    expected = processor.image_processor(image.resize(seen, Image.Resampling.LANCZOS), return_tensors="pt")
    torch.testing.assert_close(batch["pixel_values"], expected["pixel_values"])


def test_template_options_come_from_the_row_and_then_from_the_collator(checkpoint):
    model, processor = oracle.load_plain(checkpoint("llava"))
    processor.chat_template = "{{ mood }}" + processor.chat_template
    row = {"prompt": "What?", "answer": "This."}
    collator = VisionDataCollator(model, processor, chat_template_kwargs={"mood": "calm"})
    batch = collator([row, {**row, "chat_template_kwargs": {"mood": "wild"}}])
    assert [text.partition("<")[0] for text in processor.batch_decode(batch["input_ids"])] == ["calm", "wild"]
    assert trained_text(processor, batch) == ["This.<|im_end|>"] * 2


def test_the_collators_masking_arguments_outlast_train_on_responses_only(checkpoint, said):
    model, processor = oracle.load_plain(checkpoint("llava"))
    row = {"messages": [user("A?"), {"from": "gpt", "value": "a"}, user("B?"), {"from": "gpt", "value": "b#c"}]}
    collator = VisionDataCollator(model, processor, last_response_only=True, num_proc=2)
    collator([row])
    assert len(said) == 2 and "num_proc" in said[0] and "last_response_only" in said[1]
    train_on_responses_only(SimpleNamespace(data_collator=collator, processing_class=processor), mask_out_tokens="#")
    assert trained_text(processor, collator([row])) == ["bc<|im_end|>"]


@pytest.mark.parametrize(
    "arguments",
    [{"resize": 0}, {"resize_dimension": 2}, {"pad_to_multiple_of": 0}, {"fps": 1}, {"train_on_responses_only": -100}],
)
def test_a_bad_argument_of_the_collator_is_named(checkpoint, arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        VisionDataCollator(*oracle.load_plain(checkpoint("llava")), **arguments)


@pytest.mark.parametrize(
    ("answer", "taught"),
    [
        ({"shop": "Café & Co", "paid": True}, '{"shop": "Café & Co", "paid": true}'),
        ([{"bbox_2d": [1, 2, 3, 4]}], '[{"bbox_2d": [1, 2, 3, 4]}]'),
        ([1, 2, 3, 4], "[1, 2, 3, 4]"),
        (["stop sign", "stop", "stop"], "stop"),
        (7.0, "7"),
    ],
)
def test_an_answer_that_is_no_text_is_taught_as_json_or_as_one_accepted_answer(checkpoint, answer, taught):
    model, processor = oracle.load_plain(checkpoint("llava"))
    batch = VisionDataCollator(model, processor)([{"prompt": [user("Read it.")], "answer": answer}])
    assert trained_text(processor, batch) == [f"{taught}<|im_end|>"]


def test_a_chat_through_load_data_trains_each_of_the_assistants_turns(checkpoint):
    model, processor = oracle.load_plain(checkpoint("llava"))
    first, second, third = ({"role": "assistant", "content": text} for text in "abc")
    chat = [user(picture(0), "A?"), first, user(picture(1), "B?"), {**second, "loss": False}, user("C?"), third]
    few_shot = {"prompt": chat[:-1], "answer": "c"}
    batch = VisionDataCollator(model, processor)(load_data([{"messages": chat}, few_shot]))
    assert trained_text(processor, batch) == ["a<|im_end|>c<|im_end|>", "c<|im_end|>"]
