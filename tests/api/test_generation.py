import pytest
import torch
from datasets import Dataset

import fastmm
from fastmm.api import generation
from support import oracle
from support.data import image_rows, text_rows
from support.runs import Work, load, nudge, plain_twin


@pytest.fixture(scope="module")
def llava(checkpoint):
    model, processor = load(checkpoint("llava"))
    nudge(model, 1)
    return model, processor


def ids(replies):
    return [[reply.token_ids for reply in row] for row in replies]


@pytest.mark.parametrize(
    "family", [pytest.param("qwen2_5_vl", marks=pytest.mark.every_family), "gemma3", "llama", "mllama"]
)
def test_greedy_replies_and_their_logprobs_are_the_plain_models(checkpoint, family, said):
    model, processor = load(checkpoint(family))
    nudge(model, 1)
    rows, meanings = text_rows(3) if family == "llama" else image_rows(2, 1, 1)
    plain, plain_processor = plain_twin(model, checkpoint(family))
    state, never = torch.get_rng_state(), fastmm.models.structure.ModelStructure(model).never_sampled
    replies = fastmm.generate(model.train(), processor, rows, max_new_tokens=6)
    assert model.training and torch.get_rng_state().equal(state)
    assert any("fallback" in line for line in said) == (family == "mllama")
    for (reply,), meaning in zip(replies, meanings, strict=True):
        inputs = oracle.encode(plain_processor, meaning)
        expected = plain.eval().generate(**inputs, max_new_tokens=6, do_sample=False, suppress_tokens=never or None)
        assert reply.token_ids == expected[0, inputs["input_ids"].shape[1] :].tolist()
        assert reply.logprobs == pytest.approx(oracle.row_logprobs(plain, inputs, reply.token_ids).tolist(), abs=1e-4)
        assert reply.text == processor.decode(reply.token_ids, skip_special_tokens=True)


def test_each_prompt_is_read_once_for_all_its_samples(checkpoint):
    model, processor = load(checkpoint("llava"))
    (rows, meanings), work = image_rows(1, 2), Work(model)
    fastmm.generate(model, processor, rows, n=5, max_new_tokens=6, temperature=1.0)
    second = oracle.encode(processor, meanings[1])["input_ids"].shape[1]  # the first-use check reads the first too
    assert work.lengths[second] == 1


def test_the_progress_bar_moves_while_prompts_are_read(llava, monkeypatch):
    shown = []
    monkeypatch.setattr(generation.ProgressBar, "display", lambda bar, *_, **__: shown.append(str(bar)))
    fastmm.generate(*llava, image_rows(1, 2, 1)[0], n=2, max_new_tokens=3, min_new_tokens=3, temperature=1.0)
    assert any("0/6" in line and "prompts read: 3" in line for line in shown)


def test_a_seed_repeats(llava):
    rows = image_rows(1, 2)[0]
    first, again, other = (fastmm.generate(*llava, rows, 5, 6, 1.0, seed=seed) for seed in (3, 3, 4))
    assert ids(first) == ids(again) != ids(other) and len({tuple(reply) for reply in ids(first)[0]}) == 5


def test_every_form_of_rows_and_any_chunk_size_give_the_same_replies(llava, monkeypatch):
    rows = image_rows(1, 2, 1)[0]
    expected = ids(fastmm.generate(*llava, rows, max_new_tokens=4))
    monkeypatch.setattr(generation, "CHUNK_BYTES", 1)
    for given in (Dataset.from_list(rows), Dataset.from_list(rows).to_iterable_dataset(), iter(rows)):
        assert ids(fastmm.generate(*llava, given, max_new_tokens=4)) == expected


def test_a_stop_string_ends_a_reply_and_is_left_out_of_its_text(llava):
    rows = image_rows(1)[0]
    ((whole,),) = fastmm.generate(*llava, rows, max_new_tokens=40, temperature=1.0, seed=0, min_new_tokens=40)
    letter = next(letter for letter in whole.text[3:] if letter.isascii() and letter.isalpha())
    ((cut,),) = fastmm.generate(
        *llava, rows, max_new_tokens=40, temperature=1.0, seed=0, min_new_tokens=40, stop=letter
    )
    assert (whole.finish_reason, cut.finish_reason) == ("length", "stop") and cut.text == whole.text.partition(letter)[
        0
    ]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (
            [{"prompt": "Hi"}, {"prompt": [{"role": "user", "content": "?"}], "image": "gone.png"}],
            {},
            "Row 1: .*gone.png",
        ),
        ({"prompt": "Hi"}, {}, "list of rows"),
        ([{"prompt": "Hi"}], {"n": 0}, "n=0"),
        ([{"prompt": "Hi"}], {"temperature": -1}, "temperature=-1"),
        ([{"prompt": "Hi"}], {"max_tokens": 5}, "max_tokens"),
    ],
)
def test_bad_input_is_named(llava, rows, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastmm.generate(*llava, rows, **settings)
