import copy
import pickle

import pytest
import torch
from datasets import Dataset
from transformers import AutoProcessor, AutoTokenizer

from fastmm import FastModel
from support.data import picture

CHATS = [[{"role": "user", "content": text}] for text in ("Hi", "What is in the middle?", "Why?")]
ASKED = [{"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "What?"}]}]

pytestmark = pytest.mark.every_family


def load(folder):
    return FastModel.from_pretrained(folder, dtype=torch.float32, load_in_4bit=False)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_messages_may_stand_where_the_text_belongs(checkpoint, family):
    _, processor = load(checkpoint(family))
    plain = AutoProcessor.from_pretrained(checkpoint(family))
    text = plain.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True)
    expected = dict(plain(picture(0), text, add_special_tokens=False, return_tensors="pt"))
    torch.testing.assert_close(dict(processor(picture(0), ASKED, return_tensors="pt")), expected)
    batch = processor(images=[[picture(0)]] * 2, text=[ASKED] * 2, add_special_tokens=False, return_tensors="pt")
    assert batch["input_ids"].tolist() == expected["input_ids"].tolist() * 2
    with pytest.raises(ValueError, match="images= is not given"):
        processor(text=ASKED)


def test_a_loaded_processor_has_its_tokenizers_special_tokens_and_no_other_has(checkpoint):
    _, processor = load(checkpoint("gemma3"))
    plain = AutoProcessor.from_pretrained(checkpoint("gemma3"))
    assert copy.deepcopy(processor).pad_token_id == plain.tokenizer.pad_token_id
    assert processor.eos_token == "<|im_end|>" and not hasattr(plain, "pad_token")


@pytest.mark.parametrize("family", ["llama", "gemma3", "smolvlm"])
def test_a_batched_map_measures_each_prompt(checkpoint, family):
    _, processor = load(checkpoint(family))

    def measure(rows):
        return {"tokens": processor.apply_chat_template(rows["prompt"], add_generation_prompt=True, tokenize=True)}

    measured = Dataset.from_dict({"prompt": CHATS}).map(measure, batched=True)
    texts = [f"<|im_start|>user: {chat[0]['content']}<|im_end|><|im_start|>assistant: " for chat in CHATS]
    expected = AutoTokenizer.from_pretrained(checkpoint(family))(texts, add_special_tokens=False)["input_ids"]
    assert list(measured["tokens"]) == expected


def test_other_calls_of_a_tokenizers_template_give_what_transformers_does(checkpoint):
    _, tokenizer = load(checkpoint("llama"))
    plain = AutoTokenizer.from_pretrained(checkpoint("llama"))
    for chats, options in [(CHATS[1], {"tokenize": True}), (CHATS[1], {"return_tensors": "pt"}), (CHATS, {})]:
        assert type(tokenizer.apply_chat_template(chats, **options)) is type(
            plain.apply_chat_template(chats, **options)
        )

    rows, expected = (side.apply_chat_template(CHATS, tokenize=True) for side in (tokenizer, plain))
    if hasattr(expected, "keys"):  # transformers 5
        assert {**rows} == {**expected} and rows.input_ids == pickle.loads(pickle.dumps(rows)) == expected.input_ids
