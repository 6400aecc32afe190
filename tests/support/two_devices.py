"""Two stand-ins for GPUs, `cpu:0` and `cpu:1`, beside the host. An operator that mixes them fails, as on CUDA.

Every tensor is really on the CPU. Its storage has a label, which `Tensor.device` shows and operators pass on. What
PyTorch's C++ makes from nothing has no label, and takes that of the first tensors that it meets.
"""

import threading
from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import bias
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

HOST, FIRST, SECOND = torch.device("cpu"), torch.device("cpu", 0), torch.device("cpu", 1)

_FACTORIES = ("tensor", "from_numpy", "empty", "empty_strided", "zeros", "ones", "full", "arange", "linspace", "eye")
_FACTORIES += ("rand", "randn", "randint", "randperm", "empty_like", "zeros_like", "ones_like", "full_like")
_NEW = ("new_tensor", "new_empty", "new_zeros", "new_ones", "new_full")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # which take indices from the host
_real_device, _real_to = torch._C.TensorBase.device.__get__, torch._C.TensorBase.to
_state = threading.local()


class MixedDevices(BaseException):
    """CUDA raises a RuntimeError, which a fallback might catch and hide."""


def label(tensor):
    return getattr(_storage(tensor), "label", None)


def common_device(name, tensors):
    """The one device of an operator's tensors, or None if none has a label. A scalar may stay on the host."""
    labels = [(label(tensor), tensor.ndim) for tensor in tensors]
    devices = {device for device, ndim in labels if device is not None and (ndim or device != HOST)}
    if len(devices) > 1:
        raise MixedDevices(f"{name} got tensors on {' and '.join(sorted(map(str, devices)))}")
    return next(iter(devices), None)


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


@contextmanager
def labelling(on_operator):
    """`on_operator(operator, args, kwargs, output, devices)` hears of each operator, and the GPUs that it used."""
    _device_constructors()  # which caches PyTorch's own functions
    methods = {"device": property(_device), "to": _to, "cpu": lambda tensor: _to(tensor, HOST)}
    methods["type_as"] = lambda tensor, other: _to(tensor, other)
    methods |= {name: _labelled(getattr(Tensor, name), follows_first=True) for name in _NEW}
    functions = {name: _labelled(getattr(torch, name), name.endswith("_like")) for name in _FACTORIES}
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(Tensor, **methods))
        stack.enter_context(patch.multiple(torch, **functions, as_tensor=_as_tensor))
        # PyTorch cannot make this subclass under a mode.
        stack.enter_context(patch.object(bias, "CausalBias", _without_modes(bias.CausalBias)))
        stack.enter_context(_Operators(on_operator))
        yield


@contextmanager
def unlabelled():
    """For the stand-in's own work, such as Triton's interpreter."""
    before, _state.is_off = _is_off(), True
    try:
        yield
    finally:
        _state.is_off = before


def _is_off():
    return getattr(_state, "is_off", False)


def _storage(tensor):
    """None for a tensor that is not plainly on the CPU."""
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # under vmap, which builds some masks
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage() if tensor.layout == torch.strided and tensor.is_cpu else None


def _put(tensor, device):
    if (storage := _storage(tensor)) is not None:
        storage.label = device
    return tensor


def _device(tensor):
    return (None if _is_off() else label(tensor)) or _real_device(tensor)


def _labelled(factory, follows_first):
    @wraps(factory)
    def make(*args, **kwargs):
        made = factory(*args, **kwargs)
        if _is_off() or "out" in kwargs:
            return made
        if kwargs.get("device") is not None:
            return _put(made, torch.device(kwargs["device"]))
        return _put(made, label(args[0]) if follows_first else HOST)

    return make


def _without_modes(function):
    def call(*args):
        with _disable_current_modes():
            return function(*args)

    return call


def _as_tensor(data, dtype=None, device=None):
    if isinstance(data, Tensor):
        return data.to(device or data.device, dtype or data.dtype)
    return torch.tensor(data, dtype=dtype, device=device)


def _to(tensor, *args, **kwargs):
    copy = kwargs.pop("copy", False)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = args[0].device
    if _is_off() or device is None or device.type != "cpu" or _storage(tensor) is None:
        return _real_to(tensor, *args, **kwargs, copy=copy)
    if device == tensor.device:
        moved = _real_to(tensor, dtype or tensor.dtype, copy=copy)
        return moved if moved is tensor else _put(moved, label(tensor))
    return _Move.apply(tensor, device, dtype or tensor.dtype)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, dtype):
        ctx.source = tensor.device, tensor.dtype
        return _put(torch.ops.aten._to_copy.default(tensor, device=device, dtype=dtype), device)

    @staticmethod
    def backward(ctx, grad):
        return grad.to(*ctx.source), None, None


class _Operators(TorchDispatchMode):
    def __init__(self, on_operator):
        super().__init__()
        self._on_operator = on_operator

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        if operator.is_view:
            return operator(*args, **kwargs)
        if name.startswith(("_foreach_", "_fused_")):  # PyTorch's C++ has sorted these by their real device
            output = operator(*args, **kwargs)
            for tensors in zip(*(arg for arg in args if isinstance(arg, list) and tensors_in(arg)), strict=True):
                common_device(name, tensors)
            for result, first in zip(output or (), args[0], strict=False):
                _put(result, label(first))
            return output

        tensors = checked = tensors_in((args, kwargs))
        if name in ("copy_", "set_"):
            is_placed = label(args[0]) or isinstance(args[0], torch.nn.Parameter)  # one from a file has no label
            checked = tensors[:1] if is_placed else tensors[1:]
        elif name in _INDEXING:
            checked = [
                args[0],
                *(index for index in tensors_in(args[1]) if label(index) != HOST),
                *tensors_in(args[2:]),
            ]
        device = common_device(name, checked)
        if getattr(kwargs.get("device"), "index", None) is not None:
            device = kwargs["device"]
        output = operator(*args, **kwargs)
        for result in tensors_in(output):
            if label(result) is None:
                _put(result, device)
        used = {device} if name.startswith(("empty", "new_")) else {device, *map(label, tensors)}
        self._on_operator(operator, args, kwargs, output, used - {None, HOST})
        return output
