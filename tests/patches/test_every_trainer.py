"""Each trainer's second step, beside the plain model's, one row at a time."""

import pytest

from support.data import image_rows
from support.gpu_mode import gpu_mode
from support.trainers import METHODS, second_step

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
