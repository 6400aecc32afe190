"""Adding fastmm's settings to `GRPOConfig`. The class is changed in place, so its pickles open without fastmm."""

import copy
import dataclasses
import inspect
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from fastmm.models.hardware import is_bfloat16_supported
from fastmm.patches.compat.arguments import translating, whole_groups
from fastmm.prompts.media_loader import MediaSettings


def _option(default: Any, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": text})


@dataclasses.dataclass(frozen=True)
class _Additions(MediaSettings):
    use_vision: bool | None = _option(
        None, "None follows the data, True needs a processor, False trains on text alone."
    )
    max_prompt_length: int | None = _option(None, "Video shrinks to fit it, and text alone is cut. Images never are.")
    on_bad_row: str = _option("raise", "'raise' saves a checkpoint and stops; 'skip' takes the next row and counts it.")
    diagnose: bool = _option(True, "Explain a run that does not learn.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_vision not in (None, True, False):
            raise ValueError(f"use_vision={self.use_vision!r} is not known. Use None, True or False.")
        if self.on_bad_row not in ("raise", "skip"):
            raise ValueError(f"on_bad_row={self.on_bad_row!r} is not known. Use 'raise' or 'skip'.")


def patch(module: ModuleType) -> None:
    config = module.GRPOConfig
    if "use_vision" in config.__dataclass_fields__:
        return
    own = set(config.__dataclass_fields__)  # before TRL 1, max_prompt_length is among them, and is 512
    added = {field.name: copy.copy(field) for field in dataclasses.fields(_Additions)}
    for name, field in added.items():
        field.kw_only = True
        setattr(config, name, field.default)
        config.__dataclass_fields__[name], config.__annotations__[name] = field, field.type
    original_init, original_post_init = config.__init__, config.__post_init__

    @wraps(original_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(self).update({name: kwargs.pop(name, field.default) for name, field in added.items()})
        original_init(self, *args, **kwargs, **{name: getattr(self, name) for name in own & added.keys()})

    @wraps(original_post_init)
    def __post_init__(self: Any) -> None:
        _Additions(**{name: getattr(self, name) for name in added})
        _default_precision(self)
        original_post_init(self)

    signature = inspect.signature(original_init)
    kept = (parameter for name, parameter in signature.parameters.items() if name not in added)
    keywords = (new.replace(kind=new.KEYWORD_ONLY) for new in inspect.signature(_Additions).parameters.values())
    vars(__init__)["__signature__"] = signature.replace(parameters=[*kept, *keywords])
    config.__init__, config.__post_init__ = __init__, __post_init__
    translating(config, whole_groups)


def _default_precision(args: Any) -> None:
    """TRL defaults to bf16 everywhere: an error without a GPU, and slow emulation on a T4."""
    if args.bf16 is not None or args.fp16:
        return
    if args.use_cpu or not torch.accelerator.is_available():
        args.bf16 = False
    elif torch.cuda.is_available() and not is_bfloat16_supported():
        args.bf16, args.fp16 = False, True
