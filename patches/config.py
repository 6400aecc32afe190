"""Adding `use_vision` to `GRPOConfig`. The class is changed in place, so its pickles open without fastmm."""

import dataclasses
import inspect
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from fastmm.models.hardware import is_bfloat16_supported


@dataclasses.dataclass
class _Additions:
    use_vision: bool | None = dataclasses.field(
        default=None,
        kw_only=True,
        metadata={"help": "None decides from the data, True requires a multimodal processor, False trains on text."},
    )


def patch(module: ModuleType) -> None:
    config = module.GRPOConfig
    if "use_vision" in config.__dataclass_fields__:
        return
    config.use_vision = None
    config.__dataclass_fields__.update(_Additions.__dataclass_fields__)
    config.__annotations__.update(_Additions.__annotations__)
    original_init, original_post_init = config.__init__, config.__post_init__

    @wraps(original_init)
    def __init__(self: Any, *args: Any, use_vision: bool | None = None, **kwargs: Any) -> None:
        self.use_vision = use_vision
        original_init(self, *args, **kwargs)

    @wraps(original_post_init)
    def __post_init__(self: Any) -> None:
        if self.use_vision not in (None, True, False):
            raise ValueError(f"use_vision={self.use_vision!r} is not known. Use None, True or False.")
        _default_precision(self)
        original_post_init(self)

    signature = inspect.signature(original_init)
    added = inspect.signature(_Additions).parameters.values()
    vars(__init__)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), *added])
    config.__init__, config.__post_init__ = __init__, __post_init__


def _default_precision(args: Any) -> None:
    """TRL defaults to bf16 everywhere: an error without a GPU, and slow emulation on a T4."""
    if args.bf16 is not None or args.fp16:
        return
    if args.use_cpu or not torch.accelerator.is_available():
        args.bf16 = False
    elif torch.cuda.is_available() and not is_bfloat16_supported():
        args.bf16, args.fp16 = False, True
