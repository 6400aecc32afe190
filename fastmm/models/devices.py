"""Which device each part of a model computes on. A `device_map` may spread it over several, or offload some weights.

accelerate keeps an offloaded weight on the host or on disk, and leaves a tensor on the meta device in its place. Such a
module computes on the device that its hook names.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from fastmm.models.structure import ModelStructure

HOST = torch.device("cpu")


@dataclass(frozen=True)
class DevicePlacement:
    """The devices of one model, as they are at the time of asking. None is ever the meta device."""

    structure: "ModelStructure"

    @property
    def input(self) -> torch.device:
        """The device that the model's inputs go to, and its logits return to: that of the token embeddings."""
        return self.of(self.structure.base.get_input_embeddings())

    @property
    def head(self) -> torch.device:
        """The device of the output layer."""
        return self.of(self.structure.head)

    @property
    def layers(self) -> list[torch.device]:
        """The device of each of the decoder's layers, in order."""
        lists = [module for module in self.structure.decoder_modules if isinstance(module, nn.ModuleList)]
        depth = getattr(self.structure.text_config, "num_hidden_layers", None)
        layers = next((one for one in lists if len(one) == depth), None) or max(lists, key=len, default=())
        return [self.of(layer) for layer in layers]

    @property
    def devices(self) -> list[torch.device]:
        """Each device that computes, once. The input's is the first."""
        return list(dict.fromkeys([self.input, *_devices(self.structure.base)]))

    @property
    def is_split(self) -> bool:
        """Whether more than one device computes."""
        return len(self.devices) > 1

    @property
    def is_offloaded(self) -> bool:
        """Whether any weight waits on the host or on disk between calls."""
        return has_offloaded_weights(self.structure.base)

    def of(self, module: nn.Module) -> torch.device:
        """Return the device of any of the model's modules: that of its first weight."""
        return device_of(module)

    def move_inputs_between_devices(self) -> None:
        """Hook each part of a split model, so that it gets its inputs on its own device. It is safe to call again.

        accelerate does so inside a module's `forward`. That is too late for a `forward` that fastmm puts in its place
        or around it, and for an adapter that PEFT puts around the module.
        """
        if self.is_split:
            for part in _parts(self.structure.base):
                if _to_own_device not in part._forward_pre_hooks.values():
                    part.register_forward_pre_hook(_to_own_device, with_kwargs=True, prepend=True)


def device_of(module: nn.Module) -> torch.device:
    """Return the device that computes with a module's first weight, or the host if it has none."""
    return next(_devices(module), HOST)


def has_offloaded_weights(module: nn.Module) -> bool:
    """Whether accelerate keeps any weight within a module elsewhere between calls."""
    return any(
        _offloading_hook(part) is not None or any(weight.is_meta for weight in _own(part._parameters))
        for part in module.modules()
    )


def is_on_one_device(*modules: nn.Module) -> bool:
    """Whether all the weights within these modules stay on one and the same device."""
    devices = {device for module in modules for device in _devices(module)}
    return len(devices) <= 1 and not any(map(has_offloaded_weights, modules))


def _devices(module: nn.Module) -> Iterator[torch.device]:
    for part in module.modules():
        hook = _offloading_hook(part)
        if hook is not None:
            yield torch.empty(0, device=hook.execution_device).device  # which may be a number, or lack one
        else:
            yield from (weight.device for weight in _own(part._parameters) if not weight.is_meta)


def _own(weights: dict[str, nn.Parameter | None]) -> Iterator[Tensor]:
    return (weight for weight in weights.values() if weight is not None)


def _offloading_hook(module: nn.Module) -> Any:
    """Return accelerate's hook that fetches the module's weights for each call, or None."""
    hook = vars(module).get("_hf_hook")
    if hook is None:
        return None
    return next((one for one in chain([hook], getattr(hook, "hooks", ())) if getattr(one, "offload", False)), None)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Find the largest modules that are on one device and can be called."""
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)) or not is_on_one_device(child):
            yield from _parts(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _to_own_device(
    module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """A forward pre-hook. It moves tensors and tuples of them, and leaves any cache or store as it is."""
    device = device_of(module)

    def moved(value: object) -> object:
        if type(value) is tuple:
            return tuple(map(moved, value))
        return value.to(device) if isinstance(value, Tensor) else value

    return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}
