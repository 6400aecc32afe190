import functools

import pytest
from transformers import AutoConfig, AutoProcessor

from fastmm import RowError
from fastmm.data.placement import prompt_with_media
from fastmm.prompts import builder as builder_module
from fastmm.prompts.budget import Budget
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.settings import MediaSettings
from support.data import picture, user


@pytest.fixture(scope="module")
def builder(checkpoint):
    @functools.cache
    def build(family):
        config, processor = (auto.from_pretrained(checkpoint(family)) for auto in (AutoConfig, AutoProcessor))
        return PromptBuilder.for_model(config, processor, MediaSettings(), Budget())

    return build


@pytest.mark.every_family
@pytest.mark.parametrize(
    ("family", "token"),
    [("gemma3", "<image_soft_token>"), ("gemma3", "<start_of_image>"), ("qwen2_5_vl", "<|vision_start|>")],
)
def test_text_that_spells_a_media_token_is_refused(builder, family, token):
    for turn in (user(f"What is {token}?"), user(picture(0), token), user(picture(0), token[:4], token[4:])):
        with pytest.raises(RowError, match="spells") as error:
            builder(family).encode([turn])
        assert token in str(error.value)


@pytest.mark.every_family
def test_a_rendered_prompt_holds_the_placeholders_of_its_media_and_no_more(builder):
    def encode(text, count):
        return builder("gemma3").encode(prompt_with_media({"prompt": text, "images": [picture(0)] * count}))

    assert encode("<start_of_image> or <start_of_image>", 2).tokens["image"] == 32
    with pytest.raises(RowError, match="spells <image_soft_token>"):
        encode("<start_of_image><image_soft_token>", 1)
    with pytest.raises(RowError, match="too few placeholders"):
        encode("<start_of_image>", 2)


@pytest.mark.parametrize("form", [str, lambda text: [user(text[:600_000], picture(0), text[600_000:])]])
def test_a_huge_prompt_is_refused_before_it_is_tokenized(builder, monkeypatch, form):
    monkeypatch.delattr(builder_module, "process_text")
    monkeypatch.delattr(builder_module, "process_conversation")
    with pytest.raises(RowError, match=r"has 1,000,0\d\d characters, and the limit is 1,000,000"):
        builder("gemma3").encode(form("x" * 1_000_001))


def test_half_of_an_emoji_is_refused(builder):
    with pytest.raises(RowError, match=r"half of a character, at 'Nice \\ud83d'"):
        builder("gemma3").encode([user("Nice \ud83d")])


@pytest.mark.every_family
def test_a_part_of_another_type_is_refused_unless_the_template_writes_it(builder):
    turns = [user({"type": "thinking", "thinking": "Hm."}, "Hi")]
    with pytest.raises(RowError, match="type 'thinking', which the chat template leaves out"):
        builder("gemma3").encode(turns)
    template = "{% for part in messages[0].content %}{{ part.thinking or part.text }}{% endfor %}"
    ids = builder("gemma3").encode(turns, chat_template=template).ids
    assert builder("gemma3").processor.decode(ids, skip_special_tokens=True) == "Hm.Hi"
