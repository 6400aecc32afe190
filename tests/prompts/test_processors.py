"""A row gives the same prompt on every release of transformers. No expected value comes from fastmm."""

import re
from functools import cache

import numpy as np
import pytest
import torch
import transformers as tf

from fastmm import RowError
from fastmm.prompts.budget import Budget
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.settings import MediaSettings
from support import oracle
from support.data import picture, user
from support.media import HAS_FRAME_TIMES, frames, tone, write_video

pytestmark = pytest.mark.every_family

OMNI = ["qwen2_5_omni", "qwen3_omni_moe"]
QWEN = [*OMNI, "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
# An unknown variable makes some releases discard the options for the processor.
TEMPLATE_OPTIONS = pytest.mark.parametrize("options", [{}, {"enable_thinking": False}], ids=["plain", "a variable"])


@pytest.fixture(scope="module")
def builder(checkpoint):
    @cache
    def of(family):
        model, processor = oracle.load_plain(checkpoint(family))
        return PromptBuilder.for_model(model.config, processor, MediaSettings(), Budget())

    return of


def video(count, fps, size=(64, 64), **options):
    return {"type": "video", "video": frames(count, size=size), "fps": fps, **options}


def audio(seconds):
    return {"type": "audio", "audio": (tone(seconds), 16_000)}


def stretches(builder, prompt):
    """The kind and length of each unbroken stretch of placeholders."""
    kinds = {token: kind for kind, token in builder.placeholder_ids.items()}
    ids, counts = prompt.ids.unique_consecutive(return_counts=True)
    return [(kinds[token], count) for token, count in zip(ids.tolist(), counts.tolist(), strict=True) if token in kinds]


@pytest.mark.parametrize(
    "family", [*QWEN, "llava", "gemma3", "gemma3n", "smolvlm", "idefics3", "llava_next", "internvl", "mllama"]
)
@TEMPLATE_OPTIONS
def test_images_in_several_turns_are_processed_in_order(builder, family, options):
    pictures = [picture(0, (60, 90)), picture(1, (120, 50)), picture(2)]
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    conversation = [user(pictures[0], "and", pictures[1]), answer, user("Or", pictures[2], "?")]
    processor = builder(family).processor
    text = processor.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    expected = processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
    found = builder(family).encode(conversation, **options).inputs(torch.device("cpu"), torch.float32)
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("family", QWEN)
@TEMPLATE_OPTIONS
def test_each_of_two_videos_keeps_its_own_frames_and_times(builder, family, options):
    prompt = builder(family).encode([user(video(6, fps=0.5), "or", video(2, fps=5), "?")], **options)
    assert prompt.media["video_grid_thw"][:, 0].tolist() == [3, 1]  # pairs of frames
    if family in OMNI:
        assert prompt.media["video_second_per_grid"].tolist() == pytest.approx([4, 0.4])
    elif family == "qwen2_5_vl":
        assert torch.as_tensor(prompt.media["second_per_grid_ts"]).tolist() == pytest.approx([4, 0.4])
    else:
        text = builder(family).processor.decode(prompt.ids)
        pairs = [f"<{time} seconds><|vision_start|>X<|vision_end|>" for time in (1.0, 5.0, 9.0, 0.1)]
        assert f"user: {''.join(pairs[:3])}or{pairs[3]}?" in re.sub(r"(<\|video_pad\|>)+", "X", text)


@pytest.mark.skipif(not HAS_FRAME_TIMES, reason="this transformers has no times for frames")
@TEMPLATE_OPTIONS
def test_smolvlm_is_told_each_videos_own_length(builder, options):
    smolvlm = builder("smolvlm")
    prompt = smolvlm.encode([user(video(4, fps=0.5), "or", video(2, fps=1), "?")], **options)
    text = smolvlm.processor.decode(prompt.ids)
    assert re.findall(r"(\w+) frames from a (\S+)", text) == [("four", "0:00:08"), ("two", "0:00:02")]
    assert re.findall(r"Frame from 00:(\d+)", text) == ["00", "02", "04", "06", "00", "01"]
    assert prompt.media["pixel_values"].flatten(2).any(2).tolist() == [[True] * 4, [True, True, False, False]]


def test_video_is_refused_only_where_its_times_would_be_lost(builder):
    conversation = [user(video(2, fps=1), "?")]
    if HAS_FRAME_TIMES:
        assert builder("smolvlm").encode(conversation).tokens["video"] == 8
    else:
        with pytest.raises(RowError, match="cannot be told the times of frames"):
            builder("smolvlm").encode(conversation)


@pytest.mark.parametrize("family", QWEN)
def test_frames_that_were_scaled_down_stay_small_and_other_options_still_apply(builder, family):
    side = 2 * builder(family).processor.video_processor.patch_size  # of one token
    small = video(2, fps=2, size=(8 * side, 4 * side), max_pixels=8 * side**2)
    image = picture(0, (3 * side, side))
    prompt = builder(family).encode([user(image, small, "?")], processor_kwargs={"do_normalize": False})
    assert stretches(builder(family), prompt) == [("image", 3), ("video", 8)]
    assert prompt.media["pixel_values"].min() >= 0 and prompt.media["pixel_values_videos"].min() >= 0


def test_a_checkpoints_min_pixels_does_not_scale_them_back_up(checkpoint):
    processor = tf.AutoProcessor.from_pretrained(checkpoint("qwen2_5_vl"))
    processor.video_processor = tf.Qwen2VLVideoProcessor(min_pixels=64 * 28**2, max_pixels=128 * 28**2)
    encode = PromptBuilder(processor).encode
    assert encode([user(video(2, 2, (224, 112), max_pixels=8 * 28**2))]).media["video_grid_thw"].tolist() == [[1, 4, 8]]
    assert encode([user(video(2, 2, (112, 112)))]).media["video_grid_thw"].tolist() == [[1, 16, 16]]


@pytest.mark.parametrize(("family", "per_second"), [("qwen2_5_omni", 25), ("qwen3_omni_moe", 13)])
def test_sound_tracks_are_interleaved_at_their_videos_own_rate(builder, tmp_path, family, per_second):
    film = write_video(tmp_path / "a.mp4", frames(16, size=(128, 128)), sound=tone(4))
    heard = {"type": "video", "video": film, "nframes": 4, "max_pixels": 64 * 64, "use_audio_in_video": True}
    prompt = builder(family).encode([user(audio(1), heard, audio(3), "?")])
    two_seconds = [("video", 4), ("audio", 2 * per_second)]
    expected = [("audio", per_second), *two_seconds, *two_seconds, ("audio", 3 * per_second)]
    assert stretches(builder(family), prompt) == expected
    assert prompt.media["feature_attention_mask"].sum(1).tolist() == [100, 400, 300]
    assert prompt.media["use_audio_in_video"] is True


def test_gemma_3n_gets_each_sound_in_its_place(builder):
    gemma = builder("gemma3n")
    prompt = gemma.encode([user(audio(1), picture(0), audio(2), "?")])
    assert stretches(gemma, prompt) == [("audio", 16), ("image", 16), ("audio", 16)]
    expected = gemma.processor.feature_extractor([tone(1), tone(2)])["input_features"]
    assert np.allclose(prompt.media["input_features"], expected, atol=1e-4)
    assert (prompt.ids == gemma.processor.tokenizer.bos_token_id).sum() == 2  # one for each turn, and none added
