"""Several prompts in one pass."""

import pytest
import torch

from fastmm import Policy
from fastmm.engine.prefill import prefix_tree
from support import oracle
from support.data import image_rows, text_rows
from support.runs import load, nudge, plain_twin

PACKS = [
    "llama",
    "softcapped",
    "convolutional",
    "llava",
    "smolvlm",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "qwen2_5_omni",
]
IDS = [5, 6, 7]


def scored(folder, rows, meanings):
    """Returns the error of the gradient, and how many passes the decoder made once the first-use checks were done."""
    model, processor = load(folder)
    nudge(model, 1)
    policy, passes = Policy(model, processor), []
    prompts = policy.encode(rows)
    policy.logprobs(prompts, [[IDS]] * len(rows))
    policy.structure.decoder.register_forward_hook(lambda *_: passes.append(1))
    torch.cat([own for (own,) in policy.logprobs(prompts, [[IDS]] * len(rows))]).sum().backward()

    plain, plain_processor = plain_twin(model, folder)
    sum(
        oracle.row_logprobs(plain, oracle.encode(plain_processor, meaning), IDS).sum() for meaning in meanings
    ).backward()
    found, expected = ({n: w.grad for n, w in own.named_parameters() if w.grad is not None} for own in (model, plain))
    return oracle.relative_error(found, expected), len(passes)


@pytest.mark.every_family
@pytest.mark.parametrize("family", PACKS)
def test_prompts_with_and_without_media_share_one_pass_and_their_completions_another(checkpoint, family):
    error, passes = scored(checkpoint(family), *(text_rows(3) if family in PACKS[:3] else image_rows(2, 0, 1)))
    assert error < 1e-4 and passes == 2


def test_pictures_that_attend_both_ways_keep_a_pass_of_their_own(checkpoint):
    error, passes = scored(checkpoint("gemma3"), *image_rows(2, 0, 1, 0))
    assert error < 1e-4 and passes == 4


def test_a_pass_has_a_limit(checkpoint, monkeypatch):
    monkeypatch.setattr(prefix_tree, "MAX_TOKENS", 70)
    error, passes = scored(checkpoint("llama"), *text_rows(4))
    assert error < 1e-4 and passes == 3
