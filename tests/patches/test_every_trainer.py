"""Each trainer's second step, beside the plain model's, one row at a time."""

import pytest
import torch

from fastmm import FastModel
from support.data import image_rows, picture, user
from support.gpu_mode import gpu_mode, scale_gradients
from support.media import all_samples, frames, tone, write_audio
from support.runs import trainable
from support.trainers import METHODS, answered, make_trainer, second_step

FAMILIES = ["qwen3_vl", "qwen3_5", "gemma3", "llava_next", "qwen2_5_omni"]


def cases(is_quick):
    """Every method on every family, with a frozen and a trained encoder. Those that are not quick run for a release."""
    return [
        pytest.param(
            method,
            family,
            trains,
            id=f"{method}-{family}-{'trained' if trains else 'frozen'}",
            marks=[] if is_quick(row, column, trains) else [pytest.mark.release],
        )
        for row, method in enumerate(METHODS)
        for column, family in enumerate(FAMILIES)
        for trains in (False, True)
    ]


@pytest.mark.parametrize(
    ("method", "family", "trains_encoder"), cases(lambda row, column, trains: (row + column) % 2 == trains)
)
def test_the_second_step_is_the_plain_models_on_rows_of_0_to_3_pictures(checkpoint, method, family, trains_encoder):
    step = second_step(
        method, checkpoint(family), *image_rows(2, 0, 3, 1), lora={"finetune_vision_layers": trains_encoder}
    )
    step.assert_exact_and_read_once()
    if not trains_encoder:  # once for each picture, for both steps and for the reference or the teacher too
        assert step.encoder_calls == (8 if method == "hint" else 6)


@pytest.mark.parametrize(
    ("method", "family", "trains_encoder"), cases(lambda row, column, trains: row % 5 == column and row % 2 == trains)
)
def test_so_it_is_in_the_gpus_test_mode(checkpoint, method, family, trains_encoder):
    with gpu_mode(triton=False):
        step = second_step(
            method, checkpoint(family), *image_rows(2, 0, 3, 1), lora={"finetune_vision_layers": trains_encoder}
        )
    step.assert_exact_and_read_once()


@pytest.mark.parametrize("method", ["sft", "dpo", pytest.param("distill", marks=pytest.mark.release)])
def test_and_with_tritons_kernels(checkpoint, method):
    with gpu_mode() as device:
        step = second_step(method, checkpoint("qwen3_vl"), *image_rows(1, 0), gradient_accumulation_steps=1)
    step.assert_exact_and_read_once()
    assert device.kernels


@pytest.mark.parametrize("method", METHODS)
def test_video_sound_pictures_and_text_in_one_step(checkpoint, tmp_path, method):
    film, sound, ask = frames(4, seed=1), write_audio(tmp_path / "a.wav", tone(1)), [user("What happens?")]
    heard = {"type": "audio", "audio": all_samples(sound)}
    columns = [{"video": film}, {"audio": sound}, {}, {"image": picture(0), "audio": sound}]
    rows = [{"prompt": ask, **own, "number": number} for number, own in enumerate(columns)]
    meanings = [[user({"type": "video", "video": film}, "What happens?")], [user(heard, "What happens?")], ask]
    meanings.append([user(picture(0), heard, "What happens?")])
    timing = {"total_num_frames": 8, "fps": 4.0, "duration": 2.0, "frames_indices": [0, 2, 4, 6]}
    encoding = {"processor_kwargs": {"video_metadata": [timing], "do_sample_frames": False, "fps": 2.0}}
    second_step(method, checkpoint("qwen2_5_omni"), rows, meanings, encoding=encoding).assert_exact_and_read_once()


@pytest.mark.parametrize("method", [method for method in METHODS if method != "hint"])
def test_rows_that_begin_alike_read_that_beginning_once_across_micro_batches(checkpoint, method):
    """Two pictures, each with a question in the first micro-batch and another in the second."""
    asked = [(picture(at % 2, (224, 224)), f"{'ABCD'[at]}: what?") for at in range(4)]
    rows = [{"prompt": [user(*parts)], "number": number} for number, parts in enumerate(asked)]
    step = second_step(method, checkpoint("llava_next"), rows, [row["prompt"] for row in rows])
    assert step.error < 1e-4 and step.read < 0.7 * step.least and not step.trainer.fastmm.policy.engine.kept


@pytest.mark.parametrize("method", METHODS)
def test_full_fine_tuning(checkpoint, method):
    loaded = FastModel.from_pretrained(checkpoint("llava"), dtype=torch.float32, full_finetuning=True)
    second_step(method, checkpoint("llava"), *image_rows(2, 0, 1, 1), loaded=loaded).assert_exact_and_read_once()


@pytest.mark.parametrize("method", METHODS)
def test_a_model_that_cannot_share_prompts_is_exact_on_the_fallback(checkpoint, method, said):
    step = second_step(method, checkpoint("mllama"), *image_rows(1, 2, 1, 1))
    assert step.error < 1e-4 and step.trainer.fastmm.policy.path == "fallback"
    assert sum("policy" in line and "fallback" in line for line in said) == 1


@pytest.mark.parametrize("method", METHODS)
def test_a_4_bit_model_learns_in_fp16_in_the_gpus_test_mode(checkpoint, method):
    with gpu_mode(triton=False):
        model, processor = FastModel.from_pretrained(checkpoint("qwen3_vl"), dtype=torch.float16)
        model = FastModel.get_peft_model(model, r=4)
        settings = {"optim": "adamw_torch", "learning_rate": 1e-3, "use_cpu": True, "fp16": True}
        trainer = make_trainer(method, model, processor, answered(method, image_rows(1, 0, 2, 1)[0]), **settings)
        scale_gradients(trainer)
        before = trainable(model)
        trainer.train()
    assert trainer.fastmm.policy.path == "shared" and {weight.dtype for weight in before.values()} == {torch.float32}
    assert all(not weight.equal(before[name]) for name, weight in trainable(model).items() if "lora_B" in name)
