import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastmm import RowError
from fastmm.models.structure import placeholder_ids
from fastmm.prompts.budget import Budget
from fastmm.prompts.builder import PromptBuilder
from support import oracle
from support.data import picture, user
from support.media import frames

VIDEO = [user({"type": "video", "video": frames(16, size=(392, 280)), "fps": 2}, "What happens?")]


@pytest.fixture(scope="module")
def encoder(checkpoint):
    loaded = {
        family: oracle.load_plain(checkpoint(family))
        for family in ("qwen2_5_omni", "qwen2_5_vl", "qwen3_vl", "smolvlm", "llava")
    }
    return lambda family, budget: PromptBuilder(
        loaded[family][1], placeholder_ids(loaded[family][0].config), budget=budget
    )


@pytest.mark.every_family
@given(family=st.sampled_from(["qwen2_5_omni", "qwen2_5_vl", "qwen3_vl", "smolvlm"]), share=st.floats(0.5, 0.95))
def test_video_is_lowered_to_fit_and_still_spans_the_clip(encoder, family, share):
    whole = encoder(family, Budget()).encode(VIDEO)
    room = int(share * len(whole))
    fitted = encoder(family, Budget(context=room + 10, completion=10)).encode(VIDEO)
    assert room / 3 < len(fitted) <= room
    assert fitted.parts[0].medium.times[-1] >= 4 and fitted.wanted_tokens["video"] == whole.tokens["video"]
    assert any("lowered from" in note for note in fitted.notes.values())


def test_a_video_is_lowered_further_beside_a_long_text(encoder):
    conversation = [user(VIDEO[0]["content"][0], "x" * 200)]
    whole = encoder("qwen2_5_vl", Budget()).encode(conversation)
    fitted = encoder("qwen2_5_vl", Budget(max_prompt_length=270)).encode(conversation)
    assert 250 < len(fitted) <= 270 and fitted.wanted_tokens == whole.tokens
    assert all(str(number) in fitted.notes["video lowered to fit its row"] for number in (len(whole), 270))


def test_what_cannot_shrink_is_refused_with_the_numbers(encoder):
    pictures = [user(picture(0), picture(1), "?")]
    with pytest.raises(
        RowError, match=r"53 tokens \(32 image, 21 text\).*context of 60 leaves 50.*max_completion_length=10"
    ):
        encoder("llava", Budget(context=60, completion=10)).encode(pictures)
    with pytest.raises(RowError, match="max_prompt_length is 20"):
        encoder("qwen2_5_vl", Budget(max_prompt_length=20)).encode(VIDEO)


def test_max_seq_length_shrinks_video_but_refuses_nothing(encoder):
    assert len(encoder("qwen2_5_vl", Budget(4096, 10, max_seq_length=110)).encode(VIDEO)) <= 100
    whole = encoder("llava", Budget(4096, 10, max_seq_length=30)).encode([user(picture(0), "?")])
    assert whole.tokens["image"] == 16 and "runs whole" in whole.notes["over max_seq_length"]


def test_images_with_video_are_refused_where_the_model_would_mix_them_up(encoder):
    with pytest.raises(RowError, match="images and video in one prompt"):
        encoder("smolvlm", Budget()).encode([user(picture(0), VIDEO[0]["content"][0])])
