"""Pools of graphs, on a real GPU, and the stand-in's strictness, which is there to match them."""

import gc

import pytest
import torch

from fastmm.utils import gpu
from support.gpu_mode import gpu_mode
from support.graphs import IllegalAddress

CPU = torch.device("cpu")
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=[pytest.param("cuda", marks=needs_a_gpu), "stand-in"])
def device(request):
    if request.param == "cuda":
        yield gpu.default_device()
    else:
        with gpu_mode():
            yield CPU


def test_graphs_share_their_pools_memory_which_is_not_free_until_the_pool_goes(device):
    x, out = torch.ones(1 << 24, device=device), torch.zeros((), device=device)
    gpu.GraphPool(device).capture(out.zero_)  # which frees cuBLAS's workspaces
    pool = gpu.GraphPool(device)
    before = _free_but_for_other_processes(device)
    replays = [pool.capture(lambda size=size: out.copy_((x[:size] * 2).sum())) for size in (1 << 24, 1 << 23)]
    assert x.nbytes <= pool.nbytes < 1.4 * x.nbytes
    assert x.nbytes <= before - _free_but_for_other_processes(device) < 1.4 * x.nbytes
    replays[1]()
    assert out == 1 << 24
    del pool, replays
    assert abs(before - _free_but_for_other_processes(device)) < x.nbytes / 8


def _free_but_for_other_processes(device):
    if device.type == "cpu":
        return gpu.memory(device).free
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (-torch.cuda.memory_reserved(), 0))
        return gpu.memory(device).free


@needs_a_gpu
def test_a_graph_keeps_its_cublas_workspace_when_an_earlier_pool_goes():
    device = gpu.default_device()
    left, right = torch.ones(2, 16, 1 << 16, device=device, dtype=torch.bfloat16)  # so long that cuBLAS splits it
    out = left @ right.T
    first, second = (gpu.GraphPool(device).capture(lambda: torch.mm(left, right.T, out=out)) for _ in range(2))
    del first
    gc.collect()
    torch.cuda.empty_cache()
    out.zero_()
    second()
    assert (out == 1 << 16).all()


@needs_a_gpu
@pytest.mark.parametrize("wait", [lambda x: x.item(), lambda x: torch.cuda.synchronize()], ids=["refused", "spoiling"])
def test_after_a_failed_capture_the_device_is_as_it_was(wait):
    device = gpu.default_device()
    x, stream = torch.ones((), device=device), torch.cuda.current_stream()
    torch.manual_seed(0)
    expected = torch.rand(3, device=device)
    torch.manual_seed(0)
    with pytest.raises(RuntimeError):
        gpu.GraphPool(device).capture(lambda: wait(x + 1))
    assert torch.cuda.current_stream() == stream and torch.equal(torch.rand(3, device=device), expected)
    torch.empty(1 << 28, device=device)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved
    gpu.GraphPool(device).capture(lambda: x.add_(1))()
    assert x == 2


@pytest.mark.parametrize("fate", ["freed", "moved"])
@pytest.mark.parametrize("read", [lambda x: x[1:].sum(), torch.Tensor.data_ptr], ids=["by an operator", "by address"])
def test_the_stand_in_refuses_a_replay_over_memory_that_is_gone(fate, read):
    held = [torch.ones(4)]
    with gpu_mode():
        replay = gpu.GraphPool(CPU).capture(lambda: read(held[0]))
        replay()
        if fate == "freed":
            held.clear()
        else:
            held[0].untyped_storage().resize_(1 << 20)
        with pytest.raises(IllegalAddress, match=fate):
            replay()


def test_what_python_keeps_of_a_capture_has_no_values_in_the_stand_in():
    kept = []
    with gpu_mode():
        replay = gpu.GraphPool(CPU).capture(lambda: kept.append(torch.ones(4) * 2))
        assert kept[0].isnan().all()
        replay()
    assert kept[0].tolist() == [2] * 4
