from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmm.engine.attention import backend, blockwise
from fastmm.engine.attention.backend import AttentionParams
from fastmm.engine.scoring.prefix_grad import OpenPrefix
from fastmm.engine.types import Prefix


@given(
    before=st.integers(1, 20),
    length=st.integers(1, 20),
    block=st.integers(1, 8),
    window=st.none() | st.integers(1, 25),
    softcap=st.sampled_from([None, 1.5]),
)
def test_attention_in_blocks_equals_attention_one_query_at_a_time(before, length, block, window, softcap):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, 4, length, 8), torch.randn(2, 2, 2, before + length, 8)
    with mock.patch.object(backend, "QUERY_BLOCK", block):
        found = blockwise.causal_attention(query, key, value, AttentionParams(0.3, window, softcap))
    for head in range(4):
        for at in range(length):
            end = before + at + 1
            seen = slice(max(0, end - (window or end)), end)
            scores = 0.3 * torch.einsum("rd,rkd->rk", query[:, head, at], key[:, head // 2, seen])
            weights = (softcap * (scores / softcap).tanh() if softcap else scores).softmax(1)
            expected = torch.einsum("rk,rkd->rd", weights, value[:, head // 2, seen])
            torch.testing.assert_close(found[:, head, at], expected)


def test_half_precision_gradients_collect_in_fp32_and_pass_through_the_prompt_once():
    weight = torch.ones(1, 1, dtype=torch.float16, requires_grad=True)
    hidden, passes = weight * 1, []
    hidden.register_hook(passes.append)
    prefix = OpenPrefix(Prefix({}, torch.zeros(1, 1), 1, hidden, hidden, ()))
    (prefix.borrow().hidden * 2048).sum().backward()
    for _ in range(7):  # in fp16, 2048 + 1 is 2048
        prefix.borrow().hidden.sum().backward()
    assert weight.grad is None
    prefix.release().hidden.sum().backward()
    assert weight.grad.item() == 2056 and len(passes) == 1


def test_the_stand_in_for_a_causal_mask_takes_no_memory():
    assert blockwise.causal_bias(50_000, 60_000).untyped_storage().nbytes() == 0
