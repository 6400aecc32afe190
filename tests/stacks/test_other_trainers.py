"""The trainers besides GRPO, on whichever stack is installed: exact where they are patched, and otherwise text only."""

import pytest
import trl
from datasets import Dataset
from packaging.version import Version

from fastmm import PatchError
from support.data import image_rows, text_rows
from support.runs import load
from support.trainers import CLASSES, answered, make_trainer, second_step

pytestmark = pytest.mark.every_release

RELEASE = Version(trl.__version__)
PATCHED_FROM = {"rloo": "0.24", "distill": "1.10", "hint": "1.10", "dpo": "1.15", "kto": "1.15"}


@pytest.mark.parametrize("method", PATCHED_FROM)
def test_the_second_step_is_the_plain_models(checkpoint, method):
    if Version(PATCHED_FROM[method]) > RELEASE:
        pytest.skip(f"this TRL's {CLASSES[method]}Trainer is missing, or is not patched")
    second_step(method, checkpoint("qwen2_5_vl"), *image_rows(2, 0, 1, 1)).assert_exact_and_read_once()


def test_sft_needs_no_collator_and_says_if_it_runs_padded(checkpoint, said):
    step = second_step("sft", checkpoint("qwen2_5_vl"), *image_rows(2, 0, 1, 1))
    is_patched = Version("1.15") <= RELEASE
    assert step.error < 1e-4 and sum("run padded" in line for line in said) == (not is_patched)
    if is_patched:
        step.assert_exact_and_read_once()


@pytest.mark.skipif(Version(PATCHED_FROM["dpo"]) <= RELEASE, reason="it is patched")
def test_a_dpo_trainer_that_is_not_patched_trains_on_text_and_refuses_media_by_name(checkpoint, said):
    rows = answered("dpo", text_rows(4)[0])
    with pytest.raises(PatchError, match=rf"DPOTrainer of TRL {RELEASE}.*cannot take rows with video.*pip install"):
        make_trainer("dpo", *load(checkpoint("qwen2_5_vl")), Dataset.from_list([{**rows[0], "video": "a.mp4"}]))
    model, tokenizer = load(checkpoint("llama"))
    model.warnings_issued = {}  # which older releases write to, and transformers 5 lacks
    trainer = make_trainer("dpo", model, tokenizer, Dataset.from_list(rows), max_steps=1)
    assert trainer.train().training_loss == pytest.approx(0.6931, abs=1e-3)
    assert not hasattr(trainer, "fastmm") and sum("runs as stock TRL" in line for line in said) == 1
