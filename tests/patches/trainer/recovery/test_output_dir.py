import os

import pytest
import torch
from safetensors.torch import save_file

from fastmm.patches.trainer.recovery import output_dir

TRAINING_STATE = ["optimizer.pt", "scheduler.pt", "rng_state.pth"]
FILES = ["adapter_model.safetensors", "adapter_config.json", *TRAINING_STATE, "trainer_state.json"]


def write(folder, step):
    """The files that transformers writes for an adapter."""
    checkpoint = folder / f"checkpoint-{step}"
    checkpoint.mkdir()
    save_file({"weight": torch.ones(64)}, checkpoint / "adapter_model.safetensors")
    for name in TRAINING_STATE:
        torch.save(torch.ones(64), checkpoint / name)
    for name in ("adapter_config.json", "trainer_state.json"):
        (checkpoint / name).write_text('{"a": 1}')
    return checkpoint


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, file.stat().st_size - 4)])
@pytest.mark.parametrize("name", FILES)
def test_a_checkpoint_with_a_file_missing_or_cut_short_is_passed_over(tmp_path, said, name, damage):
    earlier, later = write(tmp_path, 9), write(tmp_path, 10)
    assert output_dir.latest_whole(tmp_path) == later and not said
    damage(later / name)
    assert output_dir.latest_whole(tmp_path) == earlier
    assert "checkpoint-10 is not whole" in said[0]


def test_a_checkpoint_of_the_model_alone_is_whole_if_it_has_every_shard(tmp_path):
    checkpoint = write(tmp_path, 1)
    for name in TRAINING_STATE:
        (checkpoint / name).unlink()
    (checkpoint / "adapter_model.safetensors").rename(checkpoint / "model-1.safetensors")
    assert output_dir.latest_whole(tmp_path) == checkpoint
    (checkpoint / "model.safetensors.index.json").write_text('{"weight_map": {"b": "model-2.safetensors"}}')
    with pytest.raises(ValueError, match=r"checkpoint-1 is not whole: it has no model-2\.safetensors"):
        output_dir.latest_whole(tmp_path)


def test_a_partial_checkpoint_is_deleted_before_a_whole_one(tmp_path):
    earlier, newest, partial = write(tmp_path, 2), write(tmp_path, 3), write(tmp_path, 4)
    (partial / "trainer_state.json").unlink()
    output_dir.rotate(newest, 2, best=None)
    assert sorted(tmp_path.iterdir()) == [earlier, newest]


def test_checkpoints_are_deleted_by_their_number_whatever_their_times(tmp_path):
    for step in (500, 30, 20, 9):  # as a copy may have written them, and 500 is an earlier run's
        os.utime(write(tmp_path, step), (1000 - step, 1000 - step))
    output_dir.rotate(tmp_path / "checkpoint-30", 2, best=None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-20", "checkpoint-30"]


def test_a_checkpoint_whose_callbacks_were_cut_short_is_taken_only_if_there_is_no_other(tmp_path, said):
    later = write(tmp_path, 4)
    output_dir.marker_of(later).touch()
    assert output_dir.latest_whole(tmp_path) == later and "on_save" in said[0]
    earlier = write(tmp_path, 2)
    assert output_dir.latest_whole(tmp_path) == earlier
