"""`fastmm train --fsdp`, in two CPU processes that accelerate is made to shard over."""

import os

import pytest
import torch
from safetensors.torch import load_file

from fastmm.__main__ import main
from fastmm.report import held_out
from fastmm.training.sharding import ShardedModel
from support import runs
from support.jobs import train_words, write_project
from support.pairs import results_of_a_pair
from support.sharded import sharding_on_a_cpu

JOB = "--held_out 3 --reward mine.py:varied --gradient_accumulation_steps 2 --save_steps 1"
JOB += " --adam_epsilon 1 --learning_rate 1"  # so that a step is in proportion to the gradient


def plain_and_sharded(folder, method, flags):
    """Two steps under DDP, and under FSDP2 one step and then another. Returns how often the weights were gathered."""
    os.chdir(folder)
    assert main(train_words(method, f"{JOB} {flags} --max_steps 2 --output_dir plain")) == 0
    gathered = []
    with sharding_on_a_cpu(), pytest.MonkeyPatch.context() as patch:
        runs.spy(patch, ShardedModel, "gather", gathered.append)
        for steps in (1, 2):
            assert main(train_words(method, f"{JOB} {flags} --fsdp --max_steps {steps} --output_dir sharded")) == 0
    return len(gathered)


@pytest.mark.parametrize(
    ("method", "flags"), [("grpo", ""), ("grpo", "--load_in_16bit false --load_in_4bit"), ("sft", "--full_finetuning")]
)
def test_a_sharded_run_resumes_and_ends_with_the_model_and_the_scores_of_a_plain_one(
    method, flags, checkpoint, tmp_path
):
    write_project(tmp_path, checkpoint("qwen2_5_vl"))
    gathered, printed = results_of_a_pair(plain_and_sharded, tmp_path, method, flags)
    assert min(gathered) >= 4 and printed.count("Resuming from sharded/checkpoint-1.") == 1
    plain, sharded = tmp_path / "plain", tmp_path / "sharded"
    (file,) = plain.glob("*model.safetensors")
    torch.testing.assert_close(load_file(sharded / file.name), load_file(file), rtol=1e-4, atol=1e-5)
    assert held_out.read(sharded, "after") == held_out.read(plain, "after") and (sharded / "report.html").exists()
