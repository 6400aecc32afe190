"""Tensors that wait on the host."""

import pytest
import torch

from fastmm.utils import gpu, offload


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)])
def test_a_parked_tensor_comes_back_with_its_values_and_its_layout(monkeypatch, order):
    monkeypatch.setattr(offload, "PINNED_BYTES", 64)
    tensor = torch.randn(4, 5, 7, device=gpu.default_device())[1:].permute(order)
    parked = offload.Parked.of(tensor)
    assert len(parked.pieces) == 7 and torch.equal(parked.fetch(), tensor)
    assert parked.fetch().stride() == tensor.stride()


def test_a_view_with_gaps_or_repeats_is_not_parked():
    assert offload.Parked.of(torch.ones(4, 6)[:, :3]) is offload.Parked.of(torch.ones(6).expand(4, 6)) is None


def test_the_gradients_of_a_tensor_and_of_its_copy_on_the_host_add_up():
    x = torch.arange(3.0, device=gpu.default_device(), requires_grad=True)
    same, copy = offload.with_host_copy(x)
    assert copy.is_cpu and copy.data_ptr() != x.data_ptr()
    (3 * same + offload.to_device(copy, x.device).square()).sum().backward()
    assert x.grad.tolist() == [3, 5, 7]
