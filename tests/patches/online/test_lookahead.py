"""On a GPU, short micro-batches are scored in one pass, and the update stays exact."""

import pytest
import torch
from trl import GRPOTrainer

from fastmm.engine.engine import Engine
from fastmm.engine.scoring.packed_forward import _PackedBackend
from fastmm.patches.online import lookahead
from support.conversations import converse
from support.data import image_rows
from support.gpu_mode import gpu_mode
from support.runs import Reward, load, make_trainer, nudge, one_step, spy, trainable


@pytest.fixture
def passes(monkeypatch):
    """The rows in each pass with gradients."""
    sizes = []
    spy(
        monkeypatch,
        Engine,
        "score",
        lambda engine, rows, *_: sizes.extend([len(rows.prompts)] * torch.is_grad_enabled()),
    )
    with gpu_mode(triton=False):
        yield sizes


@pytest.mark.every_release
@pytest.mark.parametrize(("tokens", "expected"), [(1024, [8]), (30, [4, 4]), (0, [2, 2, 2, 2])])
def test_as_many_micro_batches_share_a_pass_as_fit(checkpoint, monkeypatch, passes, tokens, expected):
    monkeypatch.setattr(lookahead, "MAX_TOKENS", tokens)
    one_step(checkpoint("qwen2_5_vl"), *image_rows(2, 1)).assert_exact()
    assert passes == expected


@pytest.mark.parametrize("constant_for", [(0,), (1,)])
def test_rows_without_an_advantage_are_still_skipped(checkpoint, passes, constant_for):
    step = one_step(checkpoint("qwen3_5"), *image_rows(2, 1), beta=0.0, extra={"reward_funcs": Reward(constant_for)})
    step.assert_exact()
    useful = [ids for number, ids, _ in step.samples if number not in constant_for]
    assert passes == [8] and step.work.trained_tokens <= sum(map(len, useful))


def test_a_subclass_that_changes_the_tokens_gets_the_scores_of_its_own(checkpoint, monkeypatch, passes):
    class Changing(GRPOTrainer):
        def _prepare_inputs(self, batch):
            inputs = super()._prepare_inputs(batch)
            return {**inputs, "completion_ids": inputs["completion_ids"] // (1 + self._step % 2)}

    def trained(tokens):
        monkeypatch.setattr(lookahead, "MAX_TOKENS", tokens)
        model, processor = load(checkpoint("llava"))
        nudge(model, 1)
        make_trainer(model, processor, image_rows(1)[0], trainer_class=Changing).train()
        return trainable(model)

    torch.testing.assert_close(trained(1024), trained(0))
    assert passes[0] == 4 and len(passes) > 3


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_vl", "llava"])
def test_short_rows_attend_in_one_call_under_one_mask(checkpoint, monkeypatch, passes, family):
    calls = []
    for name in ("_attend_at_once", "_attend_by_block"):
        spy(
            monkeypatch,
            _PackedBackend,
            name,
            lambda _, __, query, *___, name=name: calls.append((name, query.shape[2])),
        )
    one_step(checkpoint(family), *image_rows(2, 0, 1)).assert_exact()
    assert {name for name, tokens in calls if tokens > 8} == {"_attend_at_once"}


def test_conversations_with_images_share_a_pass(checkpoint, passes):
    assert converse(checkpoint("qwen3_vl"), *image_rows(1)).error < 1e-4 and passes == [4]
