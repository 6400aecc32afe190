"""A shared prefix's backward comes after its borrowers', in whatever order autograd's threads take the ready nodes."""

import pytest
import torch
from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from fastmm.engine.scoring import prefix_grad
from fastmm.engine.scoring.prefix_grad import DeferredBackward
from support.data import picture, user
from support.gpu_mode import gpu_mode
from support.runs import one_step
from support.two_devices import FIRST, HOST, SECOND


def nearest_first(loss):
    """Give priority to the nodes near the loss. One thread then does what several do: it ends a short branch first."""
    nodes, seen = [loss.grad_fn], {None, loss.grad_fn}
    for rank, node in enumerate(nodes):
        if not hasattr(node, "variable"):
            node._set_sequence_nr((1 << 40) - rank)
        new = [earlier for earlier in dict(node.next_functions) if earlier not in seen]
        seen.update(new)
        nodes += new
    return loss


class Undeferred:
    def __init__(self, tensors):
        self.borrow = self.release = lambda: tensors


def tree_losses(weights, defer, hops=1):
    """Two losses on a tree of two levels. A level has a tensor on each weight's device."""

    def level(parent, scale):
        total = sum(tensor.to(weights[-1].device) for tensor in parent)
        for _ in range(hops):
            for weight in weights:
                total = (total.to(weight.device) * weight * scale).sin()
        return [total.to(weight.device) * weight for weight in weights]

    root = defer(level(weights, 1))
    middle = defer(level(root.borrow(), 2))
    early, late = level(middle.borrow(), 3), level(middle.borrow(), 4)
    last = [*late, *level(root.borrow(), 5), 0 * middle.release()[0], 0 * root.release()[0]]
    return [sum(tensor.sum().to(weights[0].device) for tensor in tensors) for tensors in (early, last)]


def assert_exact_on(devices, prepare, hops=1):
    values = torch.rand(len(devices), 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    plain = [row.clone().requires_grad_() for row in values]
    sum(tree_losses(plain, Undeferred, hops)).backward()
    weights = [row.to(device, copy=True).requires_grad_() for row, device in zip(values, devices, strict=True)]
    for loss in tree_losses(weights, lambda tensors: DeferredBackward(tensors, waits_for_borrowers=True), hops):
        prepare(loss).backward()
    for weight, expected in zip(weights, plain, strict=True):
        assert weight.grad.device == weight.device
        torch.testing.assert_close(weight.grad.cpu(), expected.grad)


@pytest.mark.parametrize("large", [1, prefix_grad.LARGE_WEIGHT])
def test_tensors_on_two_gpus_and_the_host_get_their_gradients_in_the_worst_order(monkeypatch, large):
    monkeypatch.setattr(prefix_grad, "LARGE_WEIGHT", large)
    with gpu_mode(triton=False, two=True):
        assert_exact_on([FIRST, HOST, SECOND], nearest_first)


def test_that_order_would_lose_a_gradient_if_nothing_waited():
    early, last = tree_losses([torch.ones(1, requires_grad=True)], DeferredBackward)
    early.backward()
    with pytest.raises(RuntimeError, match="would be lost"):
        nearest_first(last).backward()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("large", [1, prefix_grad.LARGE_WEIGHT])
def test_real_threads_get_the_exact_gradients(monkeypatch, large):
    monkeypatch.setattr(prefix_grad, "LARGE_WEIGHT", large)
    devices = [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]
    for _ in range(20):
        for order in (devices, devices[::-1]):
            assert_exact_on(order, lambda loss: loss, hops=4)


def test_a_weights_hooks_see_its_gradient_once_and_its_accumulator_fires_once_after_all_of_it():
    weight = torch.full((1,), 3.0, requires_grad=True)
    weight.register_hook(lambda grad: 10 * grad)
    accumulated = []
    weight.register_post_accumulate_grad_hook(lambda _: accumulated.append(weight.grad.item()))
    shared = DeferredBackward([weight * weight], waits_for_borrowers=True)
    nearest_first((shared.borrow()[0] * weight + 0 * shared.release()[0]).sum()).backward()
    assert accumulated == [10 * 3 * 3.0**2]


class Tree(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = torch.nn.Parameter(torch.tensor(2.0)), torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, is_last):
        if not is_last:
            self.shared = DeferredBackward([self.encoder * self.decoder], waits_for_borrowers=True)
        loss = self.shared.borrow()[0] * self.decoder
        return loss + 0 * self.shared.release()[0] if is_last else loss


@pytest.mark.parametrize("large", [1, prefix_grad.LARGE_WEIGHT])
@pytest.mark.parametrize("finds_unused", [False, True])
def test_ddp_reduces_the_whole_gradient_once(monkeypatch, large, finds_unused):
    monkeypatch.setattr(prefix_grad, "LARGE_WEIGHT", large)
    reduced = []

    def note(state, bucket):
        reduced.extend(bucket.buffer().tolist())
        return default_hooks.allreduce_hook(None, bucket)

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(Tree(), find_unused_parameters=finds_unused)
        model.register_comm_hook(None, note)
        with model.no_sync():
            model(is_last=False).backward()
        nearest_first(model(is_last=True)).backward()
    finally:
        distributed.destroy_process_group()
    assert sorted(reduced) == [2 * 3.0**2, 2 * 2 * 2.0 * 3.0]  # of twice encoder * decoder ** 2


def test_a_step_on_a_tree_of_prefixes_is_exact_in_the_worst_order(checkpoint, monkeypatch):
    backward = torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss, **options: backward(nearest_first(loss), **options))
    system = {"role": "system", "content": [{"type": "text", "text": "Answer briefly. " * 6}]}
    meanings = [[system, user(picture(seed), question)] for seed in (0, 1) for question in ("Who is it?", "Why?")]
    rows = [{"prompt": meaning, "number": number} for number, meaning in enumerate(meanings)]
    step = one_step(checkpoint("llava"), rows, meanings, num_generations=3, per_device_train_batch_size=4)
    ancestors = step.trainer.fastmm.policy.engine.prefix_tree.ancestors
    assert step.error < 1e-4 and {len(ancestors(prompt)) for prompt in step.trainer.fastmm.rollout.prompts} == {3}
