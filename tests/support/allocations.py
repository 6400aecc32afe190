"""Counting a GPU's allocations on a CPU, at sizes that the CPU could neither hold nor compute.

Inside `hollow_gpu`, the whole program runs as it does in the test mode, but large tensors are hollow. Each is memory
that reads as zeros and is never written, so it costs nothing. An operator on one only allocates the result that it
would have, and no Triton kernel is launched. So every size is real, and no value is.
"""

import json
import math
import mmap
import os
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from fastmm.engine.attention import blockwise
from fastmm.engine.prefill.host_cache import HostCache
from fastmm.kernels.autotune import KERNELS, Kernel
from fastmm.prompts.builder import PromptBuilder
from fastmm.utils import gpu, offload
from support.gpu_mode import T4, gpu_mode

HOLLOW_BYTES = 1 << 16  # a larger tensor is hollow, unless its values steer the program
_BLOCK = 512  # to which CUDA's allocator rounds
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "convolution", "convolution_backward"}
_MAP_NORESERVE = 0x4000


class Allocations(TorchDispatchMode):
    """The bytes that live tensors hold on the "device" and on the "host", and the most since `reset`."""

    def __init__(self):
        super().__init__()
        self.now, self.peak = Counter(), Counter()
        self.at_peak = None  # set it to a list, to learn what the device held at its peak
        self._storages = {}  # by id: a weak reference, the memory that it is in, its size and a description
        self._shapes = {}  # what an operator returns, by a description of its arguments
        self._on_host = False

    def reset(self):
        self.peak = self.now.copy()

    def add(self, tensor, memory="device", origin=""):
        storage = tensor.untyped_storage()
        if id(storage) in self._storages or tensor.is_meta:
            return
        size, key = -(-storage.nbytes() // _BLOCK) * _BLOCK, id(storage)
        description = (origin, tuple(tensor.shape), tensor.dtype)
        self._storages[key] = (weakref.ref(storage, lambda _: self._remove(key)), memory, size, description)
        self.now[memory] += size
        if self.now[memory] > self.peak[memory]:
            self.peak[memory] = self.now[memory]
            if self.at_peak is not None and memory == "device" and size > 1 << 20:
                self.at_peak = [entry[2:] for entry in list(self._storages.values()) if entry[1] == "device"]

    def on_host(self, allocate):
        def allocate_on_host(*args, **kwargs):
            with patch.object(self, "_on_host", True):
                return allocate(*args, **kwargs)

        return allocate_on_host

    def _remove(self, key):
        _, memory, size, _ = self._storages.pop(key)
        self.now[memory] -= size

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        inputs = _tensors((args, tuple(kwargs.values())))
        if operator.is_view or name in ("_unsafe_view", "set_") or any(tensor.is_meta for tensor in inputs):
            return operator(*args, **kwargs)
        result = self._result(operator, name, args, kwargs, inputs)
        known = (self._storages.get(id(tensor.untyped_storage())) for tensor in inputs)
        is_host = self._on_host or (
            inputs and name != "new_zeros" and all(entry and entry[1] == "host" for entry in known)
        )
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in _tensors([result]):
            if id(tensor.untyped_storage()) not in given:
                self.add(tensor, "host" if is_host else "device", name)
        return result

    def _result(self, operator, name, args, kwargs, inputs):
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if name == "index" and all(index is None or index.dtype != torch.bool for index in args[1]):
            needs_values = False
        if needs_values or kwargs.get("device") == torch.device("meta"):
            return operator(*args, **kwargs)
        is_hollow = name in _PRODUCTS or any(map(_is_hollow, inputs))
        if operator._schema.is_mutable:
            return _mutated(operator, args, kwargs) if is_hollow else _finite(operator(*args, **kwargs))
        expected = self._expected(operator, args, kwargs)
        is_comparison = getattr(expected, "dtype", None) == torch.bool  # whose answer steers the program
        if (is_hollow and not is_comparison) or "empty" in name or any(map(_is_hollow, _tensors([expected]))):
            return tree_map(lambda leaf: _zeros(leaf) if isinstance(leaf, torch.Tensor) else leaf, expected)
        return _finite(operator(*args, **kwargs))

    def _expected(self, operator, args, kwargs):
        key = operator, _describe(args), _describe(tuple(kwargs.items()))
        if key not in self._shapes:
            args, kwargs = tree_map(_as_meta, (args, kwargs))
            self._shapes[key] = operator(*args, **kwargs)
        return self._shapes[key]


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors(value)
    return found


def _describe(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_describe, value)) if isinstance(value, (list, tuple)) else (type(value), value)


def _as_meta(value):
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _is_hollow(tensor):
    size = tensor.untyped_storage().nbytes()
    if size <= HOLLOW_BYTES:
        return False
    holds_indices = tensor.dtype in (torch.long, torch.bool) and size < 1 << 26
    is_one_row = size <= 1 << 20 and math.prod(tensor.shape[:-1]) == 1  # of logits, as when the head is measured
    return not (holds_indices or is_one_row)


def _zeros(like):
    size = like.untyped_storage().nbytes()
    if size <= HOLLOW_BYTES:
        memory = torch.zeros(size, dtype=torch.uint8)
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
    return torch.empty(0, dtype=like.dtype).set_(memory.untyped_storage(), 0, like.shape, like.stride())


def _mutated(operator, args, kwargs):
    """What an operator that changes its arguments returns."""
    outputs = [kwargs[argument.name] for argument in operator._schema.arguments if argument.is_out]
    if not operator._schema.returns:
        return None
    return tuple(outputs) if len(outputs) > 1 else (outputs or args)[0]


def _finite(result):
    """Zeros make NaNs, which would stop a run."""
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.is_contiguous():
            tensor.data.nan_to_num_(0, 0, 0)
    return result


class _FusedAttention(torch.autograd.Function):
    """What CUDA's memory-efficient attention allocates and saves. A CPU's would build a mask."""

    @staticmethod
    def forward(ctx, query, key, value, mask):
        rows, heads, tokens, _ = query.shape
        output = query.new_empty(rows, tokens, heads, value.shape[3]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, mask, output, query.new_empty(query.shape[:3], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx, grad):
        query, key, value, *_ = ctx.saved_tensors
        grads = [torch.empty_like(tensor) for tensor in (query, key, value)]
        torch.empty_like(query, dtype=torch.float32)  # in which it sums the queries' gradient
        return *grads, None


def _attention(query, key, value, attn_mask=None, *_, **__):
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    return _FusedAttention.apply(query, key, value, mask)


class _EagerPool:
    """Stands for a pool of graphs, whose temporaries are counted as each step runs."""

    nbytes = 0

    def __init__(self, *_):
        pass

    def capture(self, work):
        work()
        return lambda: None


@contextmanager
def hollow_gpu(total, card=T4):
    """Yield the `Allocations` of a card of `total` bytes. Nothing stops them from passing that."""
    counter = Allocations()

    def memory(device):
        return gpu.Memory(int(total) - counter.now["device"], int(total))

    def first_candidate(kernel, signature, args):
        return next(iter(kernel.candidates))

    with ExitStack() as stack:
        stack.enter_context(gpu_mode(card=card))
        stack.enter_context(patch.multiple(gpu, memory=memory, launch=lambda *_, **__: None, GraphPool=_EagerPool))
        stack.enter_context(patch.object(Kernel, "_autotune", first_candidate))
        for kernel in KERNELS:
            stack.enter_context(patch.object(kernel, "chosen", {}))
        for module in (functional, blockwise):
            stack.enter_context(patch.object(module, "scaled_dot_product_attention", _attention))
        stack.enter_context(patch.object(blockwise, "causal_bias", lambda *_: None))
        stack.enter_context(patch.object(offload, "host_tensor", counter.on_host(offload.host_tensor)))
        stack.enter_context(patch.object(HostCache, "put", lambda *_: None))
        stack.enter_context(patch.object(PromptBuilder, "encode", _disable_current_modes()(PromptBuilder.encode)))
        stack.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))  # other threads are not counted
        stack.enter_context(counter)
        yield counter


def write_hollow_weights(model, folder):
    """Write a model's weights as zeros, in a sparse file that takes no room on the disk."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in model.named_parameters():
        header[name] = {"dtype": "F16", "shape": list(weight.shape), "data_offsets": [end, end + 2 * weight.numel()]}
        end += 2 * weight.numel()
    text = json.dumps(header).encode()
    text = text.ljust(8 * math.ceil(len(text) / 8))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
