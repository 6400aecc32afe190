"""The size of each image in a prompt. Expected values come from the plain processor."""

import io
import math
from functools import cache

import pytest
import torch
import transformers as tf
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from PIL import Image

from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.image_sizing import set_image_size
from support import tiny_models
from support.data import picture, user

pytestmark = pytest.mark.every_family

FAMILIES = ["qwen2_5_vl", "llava", "gemma3", "smolvlm", "internvl", "llava_next", "mllama", "gemma4", "mistral3"]


@pytest.fixture(scope="module")
def processor_of(checkpoint):
    return cache(lambda family: tf.AutoProcessor.from_pretrained(checkpoint(family)))


def photo(size):
    file = io.BytesIO()
    picture(0, (8, 8)).resize(size, Image.Resampling.BILINEAR).save(file, "JPEG", quality=95)
    return file.getvalue()


def part(image, **options):
    return {"type": "image", "image": image, **options}


def plain(processor, *images, **options):
    text = processor.apply_chat_template([user(*images, "?")], add_generation_prompt=True, tokenize=False)
    return processor(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt", **options)


def image_tokens(processor, ids):
    return int((ids == processor.tokenizer.convert_tokens_to_ids(processor.image_token)).sum())


@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
@given(width=st.integers(900, 2000), height=st.integers(1200, 1500))
@example(width=2000, height=1500)
@example(width=1500, height=1500)  # on the edge between two grids
@example(width=9000, height=160)
def test_a_large_photo_is_held_small_and_gives_the_plain_processors_tokens_and_pixels(processor_of, width, height):
    data = photo((width, height))
    original = Image.open(io.BytesIO(data))
    for family in filter(tiny_models.available, FAMILIES):
        prompt = PromptBuilder(processor_of(family)).encode([user(part(data), "?")])
        expected = plain(processor_of(family), original)
        assert torch.equal(prompt.ids, expected["input_ids"][0]), family
        assert torch.equal(prompt.media["pixel_values"], expected["pixel_values"]), family
        if width < 9000:
            assert math.prod(prompt.parts[0].medium.size) < (800_000 if family == "gemma4" else 100_000), family


def test_options_for_the_call_may_ask_for_more_than_the_processors_settings(processor_of):
    processor, data = processor_of("qwen2_5_vl"), photo((1400, 1120))
    options = {"size": {"shortest_edge": 28 * 28, "longest_edge": 700 * 560}}
    prompt = PromptBuilder(processor).encode([user(part(data), "?")], processor_kwargs=options)
    expected = plain(processor, Image.open(io.BytesIO(data)), **options)
    assert torch.equal(prompt.media["pixel_values"], expected["pixel_values"])


@pytest.mark.parametrize(
    ("family", "size", "options", "tokens"),
    [
        ("qwen2_5_vl", (112, 112), {"max_pixels": 56 * 56}, 4),
        ("qwen2_5_vl", (28, 28), {"min_pixels": 84.0 * 84}, 9),
        ("qwen2_5_vl", (64, 64), {"resized_width": 100, "resized_height": 30}, 4),
        ("qwen3_vl", (640, 480), {"max_pixels": 64 * 64}, 2),
        ("qwen2_5_omni", (112, 112), {"max_pixels": 56 * 56}, 4),
        ("smolvlm", (640, 480), {"max_pixels": 32 * 32}, 4),
        ("idefics3", (640, 480), {"resized_width": 32, "resized_height": 32}, 4),
        ("internvl", (640, 320), {"max_pixels": 32 * 32}, 4),
        ("internvl", (32, 32), {"min_pixels": 64 * 64}, 4 * (4 + 1)),
        ("llava_next", (640, 640), {"max_pixels": 32 * 64}, 16 + 4 * 4 + 4),  # a thumbnail, a tile, its line ends
        ("mistral3", (640, 640), {"max_pixels": 32 * 32}, 4),
        ("mistral3", (16, 16), {"min_pixels": 48 * 48}, 9),
    ],
)
def test_an_option_sizes_its_own_image_and_no_other(processor_of, family, size, options, tokens):
    processor, other = processor_of(family), picture(1, (300, 170))
    others_tokens = image_tokens(processor, plain(processor, other)["input_ids"])
    prompt = PromptBuilder(processor).encode([user(part(picture(0, size), **options), other, "?")])
    assert image_tokens(processor, prompt.ids) == tokens + others_tokens and not prompt.notes
    assert image_tokens(processor, plain(processor, other)["input_ids"]) == others_tokens


def test_gemma_4_takes_a_lower_number_of_tokens_for_one_image(checkpoint):
    processor = tf.AutoProcessor.from_pretrained(checkpoint("gemma4"))
    processor.image_processor.max_soft_tokens = 280
    prompt = PromptBuilder(processor).encode([user(part(picture(0), max_pixels=100 * 48**2), picture(1), "?")])
    assert image_tokens(processor, prompt.ids) == 8 * 8 + 16 * 16


def test_a_part_may_go_below_the_processors_least_but_not_above_its_most(checkpoint):
    processor = tf.AutoProcessor.from_pretrained(checkpoint("qwen2_5_vl"))
    set_image_size(processor, min_pixels=84 * 84)
    encode = PromptBuilder(processor).encode
    assert image_tokens(processor, encode([user(part(picture(0), max_pixels=56 * 56))]).ids) == 4
    prompt = encode([user(part(picture(0, (224, 224)), max_pixels=224 * 224))])
    assert image_tokens(processor, prompt.ids) == 16 and "at most 12544 pixels" in prompt.notes["image size"]


def test_an_option_that_a_fixed_size_cannot_meet_is_named(processor_of):
    prompt = PromptBuilder(processor_of("gemma3")).encode([user(part(picture(0), max_pixels=900))])
    assert "max_pixels=900" in prompt.notes["image size"] and "no fewer than 4096" in prompt.notes["image size"]


def test_a_bound_that_is_no_setting_of_the_processor_holds_after_saving(checkpoint, tmp_path):
    processor = tf.AutoProcessor.from_pretrained(checkpoint("llava_next"))
    set_image_size(processor, max_pixels=32 * 64)
    processor.save_pretrained(tmp_path)
    prompt = PromptBuilder(tf.AutoProcessor.from_pretrained(tmp_path)).encode([user(picture(0, (640, 640)), "?")])
    assert torch.equal(prompt.ids, plain(processor, picture(0, (32, 32)))["input_ids"][0])
