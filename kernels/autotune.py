"""Autotuning: on a GPU's first call, each candidate is checked against the PyTorch reference, and the fastest is kept.

A function in `x.py` that is marked `@kernel` is the reference, and the CPU's path. Its Triton version has the same name
in `x_triton.py`. The reference takes several launches where that takes one, so it is never timed: on a GPU it runs only
where no candidate can. Most kernels have one candidate, which is only checked.
"""

import hashlib
import inspect
import json
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from functools import cache, partial
from importlib import import_module
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from fastmm.utils import gpu
from fastmm.utils.files import cache_path, write_to_cache
from fastmm.utils.logging import warn_once

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Arguments = Sequence[Any]
Verifier = Callable[[Arguments, Sequence[Tensor]], bool]  # given the arguments, are a candidate's results right?

REFERENCE = "PyTorch"
TRITON = "Triton"
MAX_ROWS = 256  # autotuning takes no more of a long input, so that the reference's temporaries stay small

KERNELS: list["Kernel"] = []
_references_only = ContextVar("references_only", default=False)


class Unsupported(Exception):
    """A candidate raises this for arguments that it does not cover or is slow on. It is skipped without a notice."""


class Kernel(Generic[Parameters, Result]):
    """A function with several implementations. It takes its arguments by position."""

    def __init__(
        self,
        reference: Callable[Parameters, Result],
        name: str,
        changes: Sequence[str],
        per_token: Sequence[str],
        verify: Verifier | None,
        needs_timing: Callable[..., bool] | None,
    ) -> None:
        self.name = name
        self.reference = reference
        self.candidates: dict[str, Callable[..., Result]] = {TRITON: self._triton}  # in order of preference
        self.chosen: dict[Hashable, str] = {}  # by the signature of the arguments
        self.problems: dict[tuple[str, torch.device, torch.dtype], str] = {}  # of the candidates that are set aside
        parameters = list(inspect.signature(reference).parameters)
        self._changes = [parameters.index(name) for name in changes]
        self._per_token = [parameters.index(name) for name in per_token]
        self._verify = verify
        self._needs_timing = needs_timing
        KERNELS.append(self)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        first: Any = args[0]
        if not first.numel():
            return self.reference(*args, **kwargs)
        if not torch.is_autocast_enabled(first.device.type):
            return self._dispatch(*args)
        with torch.autocast(first.device.type, enabled=False):  # each kernel chooses its own precision
            return self._dispatch(*args)

    def _dispatch(self, *args: Any) -> Result:
        first = args[0]
        reference: Callable[..., Result] = self.reference
        if not gpu.is_gpu(first.device) or _references_only.get() or first.dtype == torch.float64:
            return reference(*args)
        sizes = [_signature(value, index in self._per_token) for index, value in enumerate(args)]
        signature = (first.device, tuple(sizes))
        candidate = self.candidates.get(self.chosen.get(signature) or self._autotune(signature, args), reference)
        try:
            return candidate(*args)
        except Unsupported:  # arguments of one signature may yet differ, as in their alignment
            return reference(*args)

    def check(self, candidate: str, args: Arguments) -> str | None:
        """Return what is wrong with a candidate on these arguments, or None. It may raise `Unsupported`."""
        return self._problem(candidate, args, self._results(self.reference, args))

    def _autotune(self, signature: tuple[torch.device, Hashable], real_args: Arguments) -> str:
        device = signature[0]
        shortened = [value[:MAX_ROWS] if index in self._per_token else value for index, value in enumerate(real_args)]
        args = _without_zeros(shortened, torch.Generator(device).manual_seed(0))
        expected = self._results(self.reference, args)
        if not all(result.isfinite().all() for result in expected):  # as when fp16 overflows. The next call decides.
            return REFERENCE
        needs_timing = os.environ.get("FASTMM_RACE") != "0" and (
            self._needs_timing is None or self._needs_timing(*args)
        )
        qualified = (name for name in self.candidates if self._qualifies(name, args, expected))
        passed = list(qualified if needs_timing else islice(qualified, 1))

        choice = passed[0] if passed else REFERENCE
        if len(passed) > 1:
            call = f"{self.name} {_describe(signature[1])}"
            seconds = load_timings(device).get(call, {})
            if seconds.keys() != set(passed):
                seconds = {name: self._time(name, args) for name in passed}
                write_to_cache(timings_path(device), json.dumps(load_timings(device) | {call: seconds}, indent=1))
            choice = min(passed, key=seconds.__getitem__)
        self.chosen[signature] = choice
        return choice

    def _qualifies(self, candidate: str, args: Arguments, expected: Sequence[Tensor]) -> bool:
        """Whether a candidate gives the expected results. One that has failed is not tried on other shapes."""
        device, dtype = args[0].device, args[0].dtype
        if (candidate, device, dtype) in self.problems:
            return False
        try:
            problem = self._problem(candidate, args, expected)
        except Unsupported:
            return False
        if problem is not None:
            self.problems[candidate, device, dtype] = problem
            message = f"The {candidate} {self.name} kernel {problem} on {device} in {dtype}, so it is not used."
            is_unbuilt = problem.startswith("could not")  # without a C compiler, say, every kernel fails alike
            warn_once(f"{message} The run goes on more slowly.", topic=problem if is_unbuilt else message)
        return problem is None

    def _problem(self, candidate: str, args: Arguments, expected: Sequence[Tensor]) -> str | None:
        try:
            found = self._results(self.candidates[candidate], args)
        except (Unsupported, torch.OutOfMemoryError):
            raise
        except Exception as error:  # noqa: BLE001 - Triton's import, C compiler, ptxas and driver share no error type
            reason = str(error).strip().rpartition("\n")[2]
            return f"could not be built ({type(error).__name__}: {reason})"
        is_right = self._verify(args, found) if self._verify else self._is_close(args, found, expected)
        return None if is_right else "disagrees with PyTorch"

    def _is_close(self, args: Arguments, found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            if index < len(self._changes):  # most of a cache stays as it was, and must not dilute an error
                before = args[self._changes[index]]
                is_changed = (ours != before) | (theirs != before)
                ours, theirs = ours[is_changed], theirs[is_changed]
            if not is_close(ours, theirs, max(map(rounding_tolerance, (args[0].dtype, theirs.dtype)))):
                return False
        return True

    def _results(self, function: Callable[..., Any], args: Arguments) -> list[Tensor]:
        """Call on copies of the arguments that change, and list those copies and then what was returned."""
        copies = self._copies(args)
        with torch.no_grad():
            returned = function(*copies)
        if isinstance(returned, Tensor):
            returned = [returned]
        return [copies[index] for index in self._changes] + list(returned or ())

    def _time(self, candidate: str, args: Arguments) -> float:
        call = partial(self.candidates[candidate], *self._copies(args))
        try:
            with torch.no_grad():
                return gpu.seconds(call, args[0].device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # it cannot be captured, and would cost decoding its graph
            return math.inf

    def _copies(self, args: Arguments) -> list[Any]:
        return [value.clone() if index in self._changes else value for index, value in enumerate(args)]

    def _triton(self, *args: object) -> Result:
        return getattr(_triton_module(self.reference.__module__), self.reference.__name__)(*args)


def kernel(
    name: str,
    changes: Sequence[str] = (),
    per_token: Sequence[str] = (),
    verify: Verifier | None = None,
    needs_timing: Callable[..., bool] | None = None,
) -> Callable[[Callable[Parameters, Result]], Kernel[Parameters, Result]]:
    """Mark a reference implementation. Its first argument is a tensor, which gives the device and the dtype.

    `changes` names the arguments that it writes to, and `per_token` those whose first rows will do for a check.
    `verify` replaces the usual test of closeness to the reference. `needs_timing` takes the arguments, and says
    whether a later candidate could beat the first correct one. If not, no other is tried.
    """
    return partial(Kernel, name=name, changes=changes, per_token=per_token, verify=verify, needs_timing=needs_timing)


@contextmanager
def references_only() -> Iterator[None]:
    """Run the references inside the block, so that nothing is compiled or autotuned."""
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


def rounding_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that rounding alone can cause in `dtype`."""
    return max(1e-4, 2 * torch.finfo(dtype).eps)


def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the shapes are equal, and the relative error of the whole tensor is within `tolerance`."""
    if found.shape != expected.shape:
        return False
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def load_timings(device: torch.device) -> dict[str, dict[str, float]]:
    """Return the stored seconds of each candidate, by call, so that a later run need not time them again."""
    try:
        return json.loads(timings_path(device).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


def timings_path(device: torch.device) -> Path:
    """Return the file of timings for this model of GPU, these libraries and this source of the kernels."""
    digest = hashlib.sha256(gpu.card(device).name.encode() + _software())
    return cache_path(f"kernels_{digest.hexdigest()[:16]}.json")


@cache
def _software() -> bytes:
    versions = [installed.version for name in ("triton", "bitsandbytes") for installed in distributions(name=name)]
    sources = [source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py"))]
    return b" ".join([torch.__version__.encode(), *map(str.encode, versions), *sources])


@cache
def _triton_module(name: str) -> ModuleType:
    """Import a module's Triton version on first use, since not every machine has Triton."""
    return import_module(f"{name}_triton")


def _without_zeros(value: Any, generator: torch.Generator) -> Any:
    """Put random numbers in place of tensors of zeros, such as a new adapter's, which would hide a fault.

    Fixed examples would do as well, but would each cost a compilation that the run has no use for.
    """
    if isinstance(value, Tensor) and value.is_floating_point() and not value.any():
        noise = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        return noise.uniform_(0, 0.1, generator=generator) if 0 not in value.stride() else value
    if isinstance(value, (list, tuple)):
        return type(value)(_without_zeros(item, generator) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        names = value.__match_args__  # type: ignore[attr-defined]
        return replace(value, **{name: _without_zeros(getattr(value, name), generator) for name in names})
    return value


def _signature(value: Any, is_per_token: bool = False) -> Hashable:
    """Reduce an argument to what decides a kernel's branches and speed. Sizes are rounded up to a power of two."""
    kind: Any = type(value)
    return _reducer(kind)(value, is_per_token)


@cache  # every launch asks, and `isinstance` of a tensor is slow
def _reducer(kind: Any) -> Callable[[Any, bool], Hashable]:
    if issubclass(kind, Tensor):
        return lambda tensor, skip: (
            tensor.dtype,
            *[1 << (size - 1).bit_length() for size in tuple(tensor.shape)[skip:]],
        )
    if issubclass(kind, (list, tuple)):
        return lambda values, _: tuple(map(_signature, values))
    if issubclass(kind, float):
        return lambda number, _: number in (0.0, 1.0)  # these switch a step off
    if hasattr(kind, "signature"):  # a weight, which knows its own
        return lambda weight, _: weight.signature
    if is_dataclass(kind):
        return lambda value, _: tuple([_signature(getattr(value, name)) for name in value.__match_args__])
    return lambda value, _: value


def _describe(signature: Hashable) -> str:
    if not isinstance(signature, tuple):
        return str(signature)
    if signature and isinstance(signature[0], torch.dtype):
        dtype, *shape = signature
        return f"{str(dtype).removeprefix('torch.')}[{'x'.join(map(str, shape))}]"
    return f"({', '.join(map(_describe, signature))})"
