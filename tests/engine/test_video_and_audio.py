"""The exact update with video and audio. The oracle decodes whole files itself, and calls the processor itself."""

import numpy as np
import pytest
import torch
from datasets import Audio, Dataset
from trl import GRPOConfig

from fastmm import FastModel, RowError
from fastmm.engine.engine import Engine, ScoringBatch
from fastmm.prompts.budget import Budget
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.settings import MediaSettings
from support import oracle
from support.data import picture, user
from support.media import HAS_FRAME_TIMES, all_frames, all_samples, frames, tone, write_audio, write_video
from support.runs import load, make_trainer, one_step

OMNI = ["qwen2_5_omni", "qwen3_omni_moe"]
WATCHING = [*OMNI, "qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm"]
HEARING = [*OMNI, "gemma3n", "gemma4"]
ASK = [{"role": "user", "content": "What happens?"}]
# The oracle has no auxiliary loss. It is compared with TRL's elsewhere.
NO_AUX = {"router_aux_loss_coef": 0.0} if hasattr(GRPOConfig, "router_aux_loss_coef") else {}


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Two seconds at 4 frames a second, with sound."""
    return write_video(tmp_path_factory.mktemp("media") / "film.mp4", frames(8), sound=tone(2))


def watching(video, sound=None, indices=(0, 2, 4, 6)):
    """Four of 8 frames at 4 a second, described to the processor in its own terms."""
    metadata = {"total_num_frames": 8, "fps": 4.0, "duration": 2.0, "frames_indices": list(indices)}
    options = {"video_metadata": [metadata], "do_sample_frames": False}
    conversation = [user({"type": "video", "video": video}, "What happens?")]

    def encode(processor):
        text = processor.apply_chat_template(conversation, add_generation_prompt=True)
        name, arguments = type(processor).__name__, {**options, "videos": [[video]], "return_tensors": "pt"}
        if "Qwen3VL" in name:  # it marks each pair of frames, and some releases would keep the template's markers too
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
        if "Omni" in name or "Qwen2_5" in name:
            arguments["fps"] = 2.0
        if not HAS_FRAME_TIMES:
            del arguments["video_metadata"]
        if sound is None:
            return processor(text=[text], **arguments)
        if hasattr(processor, "replace_video_with_audio_token"):
            arguments |= {"audio_from_video_indices": [0], "load_audio_from_video": True}
        else:
            arguments["use_audio_in_video"] = True
        return {**processor(text=[text], audio=[sound], **arguments), "use_audio_in_video": True}

    return encode


def hearing(*sounds):
    return [user(*({"type": "audio", "audio": sound} for sound in sounds), "What happens?")]


def numbered(*rows):
    return [{"prompt": ASK, **row, "number": number} for number, row in enumerate(rows)]


@pytest.mark.every_family
@pytest.mark.parametrize("family", WATCHING)
def test_video_files_and_arrays_beside_image_and_text_rows(checkpoint, film, family):
    if family == "smolvlm" and not HAS_FRAME_TIMES:
        pytest.skip("this transformers has no times for frames")
    array = frames(4, seed=1)
    inline = [user({"type": "video", "video": array}, "What happens?")]
    rows = numbered({"video": film}, {"prompt": inline}, {"images": [picture(0)]}, {})
    own = {"qwen3_vl": [0, 2, 5, 7], "qwen3_5": [0, 2, 5, 7], "smolvlm": [0, 2, 4, 7]}.get(family, [0, 2, 4, 6])
    meanings = [
        watching(all_frames(film)[own], indices=own),
        watching(array),
        [user(picture(0), "What happens?")],
        [user("What happens?")],
    ]
    one_step(checkpoint(family), rows, meanings, num_generations=3, **NO_AUX).assert_exact()


@pytest.mark.every_family
@pytest.mark.parametrize("family", HEARING)
def test_audio_files_and_arrays_beside_image_and_text_rows(checkpoint, tmp_path, family):
    wav, mp3, flac = (
        write_audio(tmp_path / f"a.{ending}", tone(1 + at / 4, 300 * (at + 1)))
        for at, ending in enumerate(("wav", "mp3", "flac"))
    )
    array = tone(0.7, 900)
    rows = numbered(
        {"audio": wav},
        {"audios": [mp3, flac]},
        {"prompt": hearing({"array": array, "sampling_rate": 16_000}), "image": picture(0)},
        {},
    )
    both = [user(picture(0), {"type": "audio", "audio": array}, "What happens?")]
    meanings = [hearing(all_samples(wav)), hearing(all_samples(mp3), all_samples(flac)), both, [user("What happens?")]]
    step = one_step(
        checkpoint(family), rows, meanings, lora={"finetune_audio_layers": True}, num_generations=3, **NO_AUX
    )
    step.assert_exact()
    assert any("audio_tower" in name for name in step.expected)


@pytest.mark.every_family
@pytest.mark.parametrize("family", OMNI)
def test_a_video_with_its_own_sound_beside_every_other_kind_of_row(checkpoint, film, family):
    rows = numbered({"videos": [film]}, {"audio": (tone(1), 16_000)}, {"image": picture(0)}, {})
    meanings = [
        watching(all_frames(film)[::2], sound=all_samples(film)[:32_000]),
        hearing(tone(1)),
        [user(picture(0), "What happens?")],
        [user("What happens?")],
    ]
    one_step(checkpoint(family), rows, meanings, use_audio_in_video=True, num_generations=3, **NO_AUX).assert_exact()


def logprobs(folder, part, **settings):
    model, processor = oracle.load_plain(folder)
    engine = Engine(model)
    builder = PromptBuilder.for_model(model.config, processor, MediaSettings(**settings), Budget())
    prompt = builder.encode([user(part, "?")])
    with torch.no_grad():
        return engine.score(ScoringBatch([prompt], torch.tensor([[5, 6, 7]]), [3])).logprobs


@pytest.mark.parametrize("family", WATCHING)
def test_changing_one_frame_changes_the_log_probs(checkpoint, family):
    original, changed = frames(4), frames(4)
    changed[2] = 255 - changed[2]
    a, b, again = (
        logprobs(checkpoint(family), {"type": "video", "video": video}) for video in (original, changed, original)
    )
    assert torch.equal(a, again) and (a - b).abs().max() > 1e-3


@pytest.mark.parametrize("family", HEARING)
def test_changing_only_the_sound_changes_the_log_probs(checkpoint, tmp_path, family):
    if family in OMNI:
        parts = [
            {"type": "video", "video": write_video(tmp_path / f"{hz}.mp4", frames(8), sound=tone(2, hz))}
            for hz in (300, 2000)
        ]
        assert torch.equal(*(logprobs(checkpoint(family), part) for part in parts))
    else:
        parts = [{"type": "audio", "audio": tone(2, hertz)} for hertz in (300, 2000)]
    low, high = (logprobs(checkpoint(family), part, use_audio_in_video=True) for part in parts)
    assert (low - high).abs().max() > 1e-3


@pytest.mark.every_family
def test_frozen_encoders_run_once_for_a_video_with_sound(checkpoint, film):
    model, processor = load(checkpoint("qwen2_5_omni"), finetune_vision_layers=False)
    calls = []
    for name, layer in model.named_modules():
        if name.endswith(("audio_tower.layers.0", "visual.blocks.0")):
            layer.register_forward_hook(lambda module, *_: calls.append(module))
    make_trainer(model, processor, numbered({"video": film}), use_audio_in_video=True, beta=0.1).train()
    assert len(calls) == len(set(calls)) == 2


@pytest.mark.parametrize(
    ("family", "row", "message"),
    [
        ("qwen2_5_omni", "silent", r"Row 0: use_audio_in_video is on, but the video .*silent.mp4 has no sound track"),
        ("qwen2_5_vl", "film", "cannot hear a video's sound"),
        ("llava", "film", "holds video, but LlavaProcessor takes only image, text"),
    ],
)
def test_a_medium_that_cannot_be_used_is_an_error(checkpoint, film, tmp_path, family, row, message):
    video = film if row == "film" else write_video(tmp_path / "silent.mp4", frames(8))
    with pytest.raises(RowError, match=message):
        make_trainer(*load(checkpoint(family)), numbered({"video": video}), use_audio_in_video=True).train()


def test_an_unused_sound_track_is_mentioned_and_completions_can_be_logged(checkpoint, film, said, tmp_path):
    rows = numbered({"video": film, "audio": tone(1)})
    make_trainer(*load(checkpoint("qwen2_5_omni")), rows, log_completions=True, output_dir=tmp_path).train()
    assert sum("use_audio_in_video=True adds it" in line for line in said) == 1
    logged = Dataset.from_parquet(str(tmp_path / "completions/completions_00001.parquet"))
    assert logged[0]["prompt"][0]["content"][0]["video"] == film


def test_a_datasets_audio_column_needs_no_torchcodec(checkpoint, tmp_path):
    path = write_audio(tmp_path / "a.flac", tone(1))
    rows = Dataset.from_list(numbered({"audio": {"bytes": None, "path": path}})).cast_column("audio", Audio())
    one_step(checkpoint("gemma3n"), rows, [hearing(all_samples(path))]).assert_exact()


@pytest.mark.parametrize("family", OMNI)
def test_of_a_whole_omni_checkpoint_the_thinker_alone_trains(checkpoint, family):
    folder = checkpoint(family)
    thinker, processor = oracle.load_plain(folder)
    loaded, _ = FastModel.from_pretrained(folder, load_in_4bit=False, dtype=torch.float32)
    assert type(loaded) is type(thinker)
    torch.testing.assert_close(loaded.state_dict(), thinker.state_dict(), rtol=0, atol=0)
    assert FastModel.from_pretrained(folder)[0].is_loaded_in_4bit
    rows = numbered({"audio": (np.float32(tone(1)), 16_000)})
    step = one_step(folder, rows, [hearing(tone(1))], model=folder, processor=processor, **NO_AUX)
    step.assert_exact()
