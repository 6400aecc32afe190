"""What other libraries' modules and classes hold, read without any help from fastmm, which this does not import."""

import inspect
import os
import re
import sys
import warnings
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType

LIBRARIES = ("trl", "transformers", "peft", "accelerate", "bitsandbytes", "datasets", "PIL")
TORCH = ("torch.nn", "torch.optim", "torch.utils.checkpoint", "torch.utils.data", "torch.autograd", "torch.amp")
FASTMM = tuple(str(Path(__file__).parents[2] / folder) for folder in ("fastmm", "patches"))
# What Python and the libraries change by themselves in any training run.
OWN_STATE = re.compile(
    r"\.(__slotnames__|__warningregistry__|__dynamo_disable|_default_device_type|tqdm\.monitor)$"
    r"|^accelerate\.state\.|^torch\.optim\.\w+\.\w+\.step$"
)


def snapshot():
    """Maps the id of each module, class, function and table to its name, itself, and a copy of what it holds."""
    found = {}
    for label, entries in (
        ("sys.meta_path", sys.meta_path),
        ("warnings.filters", warnings.filters),
        ("os.environ", os.environ.items()),
    ):
        found[label] = label, None, {f"[{entry}]": True for entry in entries}
    for name, module in list(sys.modules.items()):
        if module is None or not (name.partition(".")[0] in LIBRARIES or name == "torch" or name.startswith(TORCH)):
            continue
        _add(found, name, module)
        for value in list(vars(module).values()):
            if issubclass(type(value), type) and value.__module__ == name:
                _add(found, f"{name}.{value.__qualname__}", value)
    return found


def _add(found, label, owner):
    held = dict(vars(owner))
    found[id(owner)] = label, owner, {f".{name}": value for name, value in held.items()}
    for name, value in held.items():
        if type(value) is dict and name != "__builtins__":
            found[id(value)] = f"{label}.{name}", value, {f"[{key!r}]": entry for key, entry in list(value.items())}
        elif type(value) is FunctionType and type(inner := inspect.unwrap(value)) is FunctionType:
            parts = {".__code__": inner.__code__, **{f".{key}": entry for key, entry in vars(inner).items()}}
            found[id(inner)] = f"{label}.{name}", inner, parts


def differences(before, after):
    """Maps each place that has changed to its new value.

    A library also imports more of itself as it runs. So a new module, class or function counts only if it is fastmm's.
    """
    changed = {}
    for key, (label, owner, new) in after.items():
        if key not in before:
            if not isinstance(owner, FunctionType):
                changed |= {label + name: value for name, value in new.items() if _is_fastmms(value)}
            continue
        old = before[key][2]
        for name in old.keys() | new.keys():
            value = new.get(name)
            is_import = inspect.ismodule(owner) and name not in old and (callable(value) or inspect.ismodule(value))
            if old.get(name, _add) is not new.get(name, _add) and (not is_import or _is_fastmms(value)):
                changed[label + name] = value
    return {place: value for place, value in changed.items() if not _is_own_state(place, value)}


def _is_own_state(place, value):
    is_made_by_reading = place.endswith(".__annotations__") and value == {}
    return is_made_by_reading or (bool(OWN_STATE.search(place)) and not _is_fastmms(value))


def _is_fastmms(value):
    if type(value) is partial:
        return _is_fastmms(value.func)
    if type(value) is FunctionType:
        return value.__code__.co_filename.startswith(FASTMM)
    return type(value) is ModuleType and value.__name__.startswith("fastmm")
