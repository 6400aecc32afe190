"""The gated delta rule in segments, beside transformers' own."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastmm.models.layers import delta_net
from support import oracle


class BytesWritten(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.total += sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


@pytest.fixture
def backward(checkpoint, monkeypatch):
    """Returns the output, the input's gradient and the backward's bytes, for one layer."""
    model, _ = oracle.load_plain(checkpoint("qwen3_5"))
    delta_net.avoid_quadratic_delta_rule(model)
    layer = next(module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet"))

    def run(tokens, segment):
        monkeypatch.setattr(delta_net, "SEGMENT", segment)
        hidden = torch.randn(1, tokens, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
        output = layer(hidden)
        with BytesWritten() as written:
            output.square().sum().backward()
        return {"output": output.detach()}, {"gradient": hidden.grad}, written.total

    return run


@pytest.mark.parametrize("tokens", [129, 300])
def test_segments_change_neither_the_output_nor_the_gradient(backward, tokens):
    *found, cost = backward(tokens, 128)
    *expected, whole_cost = backward(tokens, tokens)
    assert cost != whole_cost
    assert all(oracle.relative_error(*pair) < 1e-5 for pair in zip(found, expected, strict=True))


def test_the_backward_costs_in_proportion_to_the_length(backward):
    short, long, long_and_whole = (backward(*sizes)[2] for sizes in ((1024, 512), (4096, 512), (4096, 4096)))
    assert long < 4.2 * short and long_and_whole > 2 * long


def test_fp16_autocast_leaves_the_rule_in_fp32(checkpoint):
    model, _ = oracle.load_plain(checkpoint("qwen3_5"))
    delta_net.avoid_quadratic_delta_rule(model)
    layer = next(module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet"))
    rule = getattr(layer, "chunk_gated_delta_rule", None) or inspect.getmodule(layer).torch_chunk_gated_delta_rule
    inputs = torch.randn(3, 1, 100, 2, 16, generator=torch.Generator().manual_seed(0)).half()
    gates = {"g": torch.full((1, 100, 2), -0.01), "beta": torch.full((1, 100, 2), 0.5)}
    options = {**gates, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected, expected_state = rule(*inputs.float(), **options)
    with torch.autocast("cpu", torch.float16):
        output, state = rule(*inputs, **options)
    assert torch.equal(output, expected.half()) and torch.equal(state, expected_state)
