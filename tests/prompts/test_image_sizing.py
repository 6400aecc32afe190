"""`set_image_size`, judged by what the plain processor then makes of a picture."""

import pytest
import transformers as tf

from fastmm.prompts.image_sizing import set_image_size
from support.data import picture, user

pytestmark = pytest.mark.every_family


def image_tokens(processor, size):
    text = processor.apply_chat_template([user(picture(0), "?")], tokenize=False)
    ids = processor(text=[text], images=[[picture(0, size)]])["input_ids"][0]
    return list(ids).count(processor.tokenizer.convert_tokens_to_ids(processor.image_token))


@pytest.mark.parametrize(
    ("family", "size", "bounds", "tokens"),
    [
        ("qwen2_5_vl", (280, 280), {"max_pixels": 56 * 56}, 4),
        ("qwen2_5_vl", (28, 28), {"min_pixels": 140 * 140}, 25),  # above the checkpoint's own most
        ("qwen2_5_omni", (256, 256), {"max_pixels": 56 * 56}, 4),
        ("smolvlm", (640, 480), {"max_pixels": 60 * 60}, 4),  # one tile
        ("idefics3", (64, 64), {"min_pixels": 90 * 90}, 4 * (9 + 1)),  # and a thumbnail
        ("internvl", (640, 480), {"max_pixels": 32 * 32}, 4),
        ("internvl", (32, 32), {"min_pixels": 64 * 64}, 4 * (4 + 1)),
        ("gemma4", (480, 480), {"min_pixels": 140 * 48**2}, 11 * 11),
        ("mistral3", (480, 480), {"max_pixels": 32 * 32}, 4),
    ],
)
def test_plain_transformers_keeps_to_saved_bounds(checkpoint, tmp_path, said, family, size, bounds, tokens):
    processor = tf.AutoProcessor.from_pretrained(checkpoint(family))
    assert image_tokens(processor, size) != tokens
    set_image_size(processor, **bounds)
    processor.save_pretrained(tmp_path)
    assert image_tokens(processor, size) == image_tokens(tf.AutoProcessor.from_pretrained(tmp_path), size) == tokens
    assert not said


def test_a_saved_bound_can_be_loosened_but_adds_no_tiles(checkpoint, tmp_path):
    processor = tf.AutoProcessor.from_pretrained(checkpoint("smolvlm"))
    original = image_tokens(processor, (640, 480))
    set_image_size(processor, max_pixels=32 * 32)
    processor.save_pretrained(tmp_path)
    again = tf.AutoProcessor.from_pretrained(tmp_path)
    set_image_size(again, max_pixels=10**7)
    assert image_tokens(again, (640, 480)) == original


@pytest.mark.parametrize(
    ("family", "bounds", "notice"),
    [
        ("llava", {"max_pixels": 100}, "no fewer than 1024 pixels"),
        ("gemma3", {"min_pixels": 10**6}, "no more than 4096 pixels"),
        ("llava_next", {"max_pixels": 32 * 64}, "wherever you call the processor directly"),
    ],
)
def test_a_bound_that_the_processor_cannot_keep_is_named(checkpoint, said, family, bounds, notice):
    set_image_size(tf.AutoProcessor.from_pretrained(checkpoint(family)), **bounds)
    (line,) = said
    assert notice in line and next(iter(bounds)) in line


def test_senseless_bounds_are_refused_or_named(checkpoint, said):
    tokenizer = tf.AutoTokenizer.from_pretrained(checkpoint("llava"))
    for bounds in ({"max_pixels": 0}, {"max_pixels": "512"}, {"min_pixels": 900, "max_pixels": 800}):
        with pytest.raises(ValueError, match="max_pixels="):
            set_image_size(tokenizer, **bounds)
    set_image_size(tokenizer, max_pixels=900)
    assert "takes no images" in said[0]
