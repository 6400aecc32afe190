"""Capturing a decode step that runs on several GPUs. A CUDA graph holds the work of one.

The step runs once, and is cut wherever its operators go on to another device. Each stretch becomes a graph, and each
tensor that crosses becomes a copy between two fixed addresses. A replay launches those in their order:

    graph on GPU 0 -> copies -> graph on GPU 1 -> copy of the logits -> graph on GPU 0

PyTorch makes a copy between two GPUs wait for both of their streams, and both wait for it. So the host never waits.
"""

from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastmm.utils import gpu


@dataclass(eq=False)
class SplitGraph:
    """The graphs and copies of one step. Calling it replays them."""

    pieces: list[gpu.Work] = field(default_factory=list)
    nbytes: int = 0  # of the copies' targets, which are outside the graphs' pools

    def __call__(self) -> None:
        for piece in self.pieces:
            piece()


def capture_split(work: gpu.Work, pools: Mapping[torch.device, gpu.GraphPool]) -> SplitGraph:
    """Record `work`, which has run before, with a pool for each of its devices."""
    with ExitStack() as open_capture, _Cutter(pools, open_capture) as cutter:
        work()
    return cutter.graph


class _Cutter(TorchDispatchMode):
    """Keeps a capture open on the device of the latest operator.

    A Triton launch is no operator, but follows the allocation of its output, which is one.
    """

    def __init__(self, pools: Mapping[torch.device, gpu.GraphPool], open_capture: ExitStack) -> None:
        super().__init__()
        self.graph = SplitGraph()
        self._pools = pools
        self._open_capture = open_capture
        self._device: torch.device | None = None  # of the open capture
        # By the device of their source. Every layer is sent the same angles and positions, which cross only once.
        self._copies: dict[torch.device, dict[Hashable, Tensor]] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if operator.is_view or (tensors and not any(tensor.numel() for tensor in tensors)):  # these launch nothing
            return operator(*args, **kwargs)
        named = [kwargs.get("device"), *(tensor.device for tensor in tensors)]
        devices = list(dict.fromkeys(device for device in named if device in self._pools))
        if len(devices) > 1 and operator is torch.ops.aten._to_copy.default:
            return self._moved(args[0], kwargs)
        if len(devices) > 1 and operator is torch.ops.aten.copy_.default:
            self._copy(args[0], args[1])
            return args[0]
        if devices and devices[0] != self._device:
            self._begin(devices[0])
        return operator(*args, **kwargs)

    def _begin(self, device: torch.device) -> None:
        self._end()
        self._copies.pop(device, None)  # its tensors may change from here on
        self.graph.pieces.append(self._open_capture.enter_context(self._pools[device].capturing()))
        self._device = device

    def _end(self) -> None:
        self._device = None
        self._open_capture.close()

    def _moved(self, source: Tensor, options: Mapping[str, Any]) -> Tensor:
        """Return a tensor on another device, which each replay fills from `source`."""
        device, dtype = options["device"], options.get("dtype") or source.dtype
        copies = self._copies.setdefault(source.device, {})
        key = (source.data_ptr(), source.shape, source.stride(), source.dtype, device, dtype)
        if key not in copies:
            self._end()
            copies[key] = torch.empty_like(source, device=device, dtype=dtype)
            self.graph.nbytes += copies[key].nbytes
            self._copy(copies[key], source)
        return copies[key]

    def _copy(self, target: Tensor, source: Tensor) -> None:
        """Copy now, and in each replay. That keeps both tensors alive, so no later graph is given their memory."""
        self._end()
        self._copies.pop(target.device, None)
        target.copy_(source)
        self.graph.pieces.append(partial(target.copy_, source))
