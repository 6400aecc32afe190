"""Taking every GPU branch on a CPU, by replacing the functions of `fastmm.utils.gpu`.

The CPU then passes for a T4. Triton's kernels run in its interpreter, so `TRITON_INTERPRET=1` must be set before Triton
is imported. `graphs.py` has the stand-in for a CUDA graph, and `two_devices.py` those for a pair of GPUs.
"""

import inspect
import os
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers import TrainingArguments

from fastmm.kernels.autotune import references_only
from fastmm.utils import gpu
from support import two_devices
from support.graphs import Graph
from support.two_devices import FIRST, HOST, MixedDevices

T4 = gpu.Card("a stand-in for a T4", 7)
_VIEWS = {"_unsafe_view", "detach", "lift_fresh", "set_"}  # that their schemas do not declare
_FETCHES = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu}


@dataclass(eq=False)
class Work:
    """What the device was given in some stretch of time."""

    launches: Counter = field(default_factory=Counter)  # each operator that computes, and each Triton kernel
    waits: list = field(default_factory=list)  # each call at which the host would wait for the device
    graph: Graph | None = None  # that would do it all again
    device: torch.device | None = None  # of that graph, if there are two


class StandIn:
    """The pretended GPU, with a count of what it has run."""

    def __init__(self, free, total):
        self.free, self.total = free, total
        self.kernels = Counter()  # Triton launches by name, those in replays included
        self.compilations = set()  # what Triton would have compiled: a kernel's name, and how it is specialised
        self.captures = 0
        self.replays = 0
        self.timings = 0
        self.pools = weakref.WeakSet()
        self._watchers = []

    @contextmanager
    def watching(self, graph=None):
        work = Work(graph=graph)
        self._watchers.append(work)
        try:
            with _Operators(work), _Fetches(work):
                yield work
        finally:
            self._watchers.pop()

    def memory(self, device):
        return gpu.Memory(self.free - sum(pool.nbytes for pool in self.pools), self.total)

    def launch(self, kernel, grid, *arguments, **options):
        name = kernel.fn.__name__
        run = partial(self._interpret, kernel, grid)
        with _unwatched():
            self.compilations.add((name, specialisation(kernel, arguments), *options.items()))
            for work in self._watchers:
                work.launches[name] += 1
                if work.graph is not None:
                    work.graph.add(run, arguments, options)
        if not any(work.graph for work in self._watchers):  # a capture runs no kernel
            run(*arguments, **options)

    def seconds(self, work, device):
        """The interpreter's time means nothing, so a launch takes a microsecond."""
        self.timings += 1
        return self.record(work, device).launches.total() / 1e6

    def record(self, work, device):
        with self.watching(Graph()) as recorded:
            work()
        if recorded.waits:
            raise RuntimeError(f"called a synchronizing CUDA operation: {recorded.waits[0]}")
        recorded.graph.end()
        return recorded

    def replay(self, recorded):
        self.replays += 1
        for watcher in self._watchers:
            watcher.launches += recorded.launches
        with _unwatched(), torch.autocast("cpu", enabled=False), torch.no_grad():
            recorded.graph.replay()

    def _interpret(self, kernel, grid, *arguments, **options):
        self.kernels[kernel.fn.__name__] += 1
        with _unwatched(), _quicker_interpreter():
            kernel[grid](*arguments, **options)


class TwoStandIns(StandIn):
    """A pair of GPUs. A capture may begin inside an operator, where no mode can be entered, so `note` sees them all."""

    def __init__(self, free, total):
        super().__init__(free, total)
        self.launches_on = Counter()  # Triton's, by device and name, but for those in replays
        self.replays_on = Counter()  # by device
        self._capture = None  # the device, and its work so far
        self._scalars = []  # that C++ made with no label, where a graph would have made its own
        self._unended = []  # graphs whose results the next capture of their step may still read

    def memory(self, device):
        return gpu.Memory(self.free - sum(pool.nbytes for pool in self.pools if pool.device == device), self.total)

    @contextmanager
    def recording(self, device):
        assert self._capture is None, "another capture is open"
        work = Work(graph=Graph(), device=device)
        self._capture = work
        self._watchers.append(work)
        fetches = {fetch.__name__: _waiting(work, fetch) for fetch in _FETCHES}
        try:
            with patch.multiple(torch.Tensor, **fetches):
                yield work
        finally:
            self._capture = None
            self._watchers.remove(work)
        if work.waits:
            raise RuntimeError(f"called a synchronizing CUDA operation: {work.waits[0]}")
        self._unended.append(work.graph)

    def record(self, work, device):
        with self.recording(device) as recorded:
            work()
        return recorded

    def note(self, operator, args, kwargs, output, devices):
        results = two_devices.tensors_in(output)
        if not devices:
            self._scalars += [result for result in results if not result.ndim and two_devices.label(result) is None]
        elif self._capture is not None and (not results or any(result.numel() for result in results)):
            self._require_captured(operator, devices)
            if "copy" in str(operator) and HOST in map(two_devices.label, two_devices.tensors_in(args)):
                self._capture.waits.append("a copy from the host")
            _note(self._capture, operator, args, kwargs, output)

    def launch(self, kernel, grid, *arguments, **options):
        device = two_devices.common_device(kernel.fn.__name__, two_devices.tensors_in(arguments))
        self.launches_on[device, kernel.fn.__name__] += 1
        if self._capture is not None:
            self._require_captured(kernel.fn.__name__, {device})
        super().launch(kernel, grid, *arguments, **options)

    def replay(self, recorded):
        with _unwatched():
            while self._unended:
                self._unended.pop().end()
        self.replays_on[recorded.device] += 1
        super().replay(recorded)

    def _require_captured(self, name, devices):
        if devices != {self._capture.device}:
            raise MixedDevices(f"A graph of {self._capture.device} holds {name} on {sorted(map(str, devices))}")


def _waiting(work, fetch):
    def fetching(tensor, *args, **kwargs):
        if gpu.is_gpu(tensor.device):
            work.waits.append(fetch.__name__)
        return fetch(tensor, *args, **kwargs)

    return fetching


class _GraphPool:
    """Its graphs share their temporaries' memory, which is charged to the device for as long as the pool lives."""

    def __init__(self, stand_in, device):
        self.device = device
        self.nbytes = 0
        self._stand_in = stand_in
        stand_in.pools.add(self)

    def capture(self, work):
        recorded = self._stand_in.record(work, self.device)
        self._charge(recorded)
        return partial(self._replay, recorded)

    @contextmanager
    def capturing(self):
        with self._stand_in.recording(self.device) as recorded:
            yield partial(self._replay, recorded)
        self._charge(recorded)

    def _charge(self, recorded):
        self._stand_in.captures += 1
        growth = max(0, recorded.graph.peak_bytes - self.nbytes)
        if growth > self._stand_in.memory(self.device).free:
            raise torch.OutOfMemoryError("The graph's temporaries do not fit.")
        self.nbytes += growth

    def _replay(self, recorded):
        self._stand_in.replay(recorded)


def specialisation(kernel, arguments):
    """What Triton compiles into a kernel, for each argument: a constant, or a type and whether 16 divides it."""
    names = getattr(kernel, "kwargs", vars(kernel)).get("do_not_specialize") or ()
    found = []
    for parameter, value in zip(inspect.signature(kernel.fn).parameters.values(), arguments, strict=True):
        is_plain = parameter.name in names
        if value is None or "constexpr" in str(parameter.annotation):
            found.append(("constant", value))
        elif isinstance(value, torch.Tensor):
            found.append((value.dtype, not is_plain and value.data_ptr() % 16 == 0))
        elif isinstance(value, float):
            found.append((float, False))
        else:
            found.append(("constant", 1) if value == 1 and not is_plain else (int, not is_plain and value % 16 == 0))
    return tuple(found)


@contextmanager
def gpu_mode(triton=True, free=14 << 30, total=15 << 30, card=T4, two=False):
    """Without `triton`, each kernel's reference runs, which is far quicker.

    With `two`, the GPUs are `FIRST` and `SECOND`, and the plain CPU is only their host.
    """
    device = (TwoStandIns if two else StandIn)(free, total)
    replaced = {name: getattr(device, name) for name in ("memory", "launch", "seconds")}
    replaced["GraphPool"] = partial(_GraphPool, device)
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(gpu, is_gpu=lambda on: on.type != "meta", card=lambda _: card, **replaced))
        if two:
            stack.enter_context(
                patch.multiple(gpu, is_gpu=lambda on: on.index is not None, default_device=lambda: FIRST)
            )
            stack.enter_context(patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(FIRST)))
            first = property(lambda args: args._setup_devices and FIRST)  # asking has side effects
            stack.enter_context(patch.object(TrainingArguments, "device", first))
            AcceleratorState._reset_state(reset_partial_state=True)
            stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
            stack.enter_context(two_devices.labelling(device.note))
        if not triton:
            stack.enter_context(references_only())
        yield device


def scale_gradients(trainer):
    """Give a trainer what `fp16=True` gives it on a GPU: autocast and the gradient scaler."""
    accelerator = trainer.accelerator
    accelerator.native_amp = True
    accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, init_scale=2.0**8)
    return accelerator.scaler


@contextmanager
def _unwatched():
    with _disable_current_modes(), torch._C.DisableTorchFunction(), two_devices.unlabelled():
        yield


@contextmanager
def _quicker_interpreter():
    """Half of its time goes to setting itself up again for each nested call, and to assertions that it then skips."""
    from triton.runtime import interpreter

    set_up, scopes = interpreter._patch_lang, {}
    numpy_dtype, dtypes = interpreter._get_np_dtype, {}

    def remembered_dtype(dtype):
        if not dtype.is_block() and dtype.name not in dtypes:
            dtypes[dtype.name] = numpy_dtype(dtype)
        return remembered_dtype(dtype.element_ty) if dtype.is_block() else dtypes[dtype.name]

    def set_up_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = set_up(function)
        return scopes[function.__module__]

    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=False)
    with (
        patch.multiple(interpreter, _patch_lang=set_up_once, _get_np_dtype=remembered_dtype),
        patch.object(builder, "options", options),
    ):
        yield


class _Operators(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        output = operator(*args, **kwargs)
        _note(self.work, operator, args, kwargs, output)
        return output


def _note(work, operator, args, kwargs, output):
    name = operator.overloadpacket.__name__
    if _waits(operator, args):
        work.waits.append(name)
    is_launch = not operator.is_view and name not in _VIEWS and "empty" not in name
    if is_launch:
        work.launches[name] += 1
    if work.graph is not None and (is_launch or "empty" in name):
        with _unwatched():
            if not is_launch:
                output.zero_()  # in place of the kernel that would fill it, so that any index is in range
            work.graph.add(*((operator, args, kwargs) if is_launch else (None, (), {})), output)


class _Fetches(TorchFunctionMode):
    """These reach no operator on a CPU."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _FETCHES:
            self.work.waits.append(function.__name__)
        elif function is torch.tensor and self.work.graph is not None:  # a graph cannot copy from the host
            self.work.waits.append("tensor")
        elif function is torch.Tensor.data_ptr and self.work.graph is not None:  # for a kernel's table of addresses
            self.work.graph.note_input(args[0])
        return function(*args, **kwargs or {})


def _waits(operator, args):
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags})
