"""What `fastmm check` says of a run's memory."""

import re
from dataclasses import replace

import pytest

from fastmm.models.loading.source import Location, ModelSource
from fastmm.preflight.memory import Machine, verdict
from fastmm.training.memory.shapes import Lengths, ModelSize, RunShape
from support.shapes import QWEN3_VL_8B, save_without_weights

T4 = Machine.of(None)


@pytest.fixture(scope="module")
def qwen_8b(tmp_path_factory):
    save_without_weights(QWEN3_VL_8B, folder := tmp_path_factory.mktemp("qwen"))
    return ModelSize.of(ModelSource.find(Location(str(folder), {}), False))


def test_it_prints_each_phase_and_says_whether_the_run_fits(qwen_8b):
    shape, lengths = RunShape(bits=16, group=8, has_reference=True), Lengths(100, 256, 256)
    said = verdict(qwen_8b, None, shape, lengths, Machine.of(48))
    assert re.findall(r"^  (\D+?) +[\d.]+ GB", said, re.M) == [
        *("always", "sampling", "reference", "policy", "optimizer", "the host")
    ]
    assert said.endswith("The run fits a card of 48 GB.")
    assert re.search(
        r"will not fit a T4.*\n.* GB, with --load_in_4bit[^,]*$", verdict(qwen_8b, None, shape, lengths, T4)
    )
    assert "on each of 2 cards" in (split := verdict(qwen_8b, None, replace(shape, cards=2), lengths, T4))
    assert "The run fits" in split and "Choose a smaller model" in verdict(
        qwen_8b, qwen_8b, shape, lengths, Machine.of(12)
    )


def test_a_smaller_batch_is_advised_before_anything_that_changes_the_result(qwen_8b):
    shape, lengths = RunShape(group=8, micro_batch=24, micro_batches=1), Lengths(200, 0, 8000)
    advice = verdict(qwen_8b, None, shape, lengths, T4)
    rows, batches = map(int, re.search(r"batch_size (\d+) --gradient_accumulation_steps (\d+)\.$", advice).groups())
    assert rows * batches == 24 and ", and " not in advice.splitlines()[-1]
    for size in (size for size in range(rows, 24) if 24 % size == 0):  # it fits, and no larger batch does
        changed = replace(shape, micro_batch=size, micro_batches=24 // size)
        assert ("The run fits" in verdict(qwen_8b, None, changed, lengths, T4)) == (size == rows)


def test_a_length_is_cut_no_further_than_it_must_be(qwen_8b):
    shape, lengths = RunShape(group=4, micro_batch=1, has_8bit_optimizer=True), Lengths(200, 0, 100_000)
    (tokens,) = map(
        int, re.findall(r"with --max_completion_length (\d+)\.$", verdict(qwen_8b, None, shape, lengths, T4))
    )
    assert "The run fits" in verdict(qwen_8b, None, shape, replace(lengths, completion=tokens), T4)
    assert "will not fit" in verdict(qwen_8b, None, shape, replace(lengths, completion=tokens * 6 // 5), T4)


def test_what_is_offloaded_must_fit_the_host(qwen_8b):
    shape, lengths = RunShape(group=4, micro_batches=1), Lengths(200, 0, 8000)
    advice = verdict(qwen_8b, None, shape, lengths, replace(T4, host=12.7e9))
    assert "will not fit 12.7 GB of host memory" in advice and "--per_device_train_batch_size 2 " in advice
