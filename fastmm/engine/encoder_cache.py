"""Running a frozen tower once per prompt, for sampling, the reference and the policy together."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from fastmm.engine.host_cache import HostCache, digest
from fastmm.modalities import MEDIA
from fastmm.models.structure import ModelStructure
from fastmm.prompts.prompt import Prompt
from fastmm.scoped import override_attr

Seam = tuple[nn.Module, str]  # a method whose result depends on the prompt's media alone


class EncoderCache:
    """Keeps, on each `Prompt`, what the frozen part of a model makes of its media."""

    def __init__(self, structure: ModelStructure) -> None:
        self._structure = structure
        self._owner = self  # models with the same towers have the same owner, and share results
        self._host_cache, self._weights = HostCache(), list[Any]()
        self._seams: list[Seam] = []
        self.refresh()

    def refresh(self) -> None:
        """Look again at what is frozen: a callback may have changed that."""
        base = self._structure.base
        parts = (*self._structure.media_modules.values(), base.get_input_embeddings())
        frozen = [weight for part in parts for weight in part.parameters() if not weight.requires_grad]
        weights = [(weight.data_ptr(), weight._version) for weight in frozen]
        if weights != self._weights:
            self._host_cache, self._weights = HostCache(), weights
        # Some models embed image codes with the text embeddings.
        if all(map(_is_frozen, parts)):
            self._seams = self._feature_methods()
        else:
            self._seams = [(tower, "forward") for tower in self._structure.encoders if _is_frozen(tower)]

    def share_with(self, policy: "EncoderCache") -> None:
        """Let a separate reference model use the policy's results, if its towers have the same weights."""
        self._owner, self._seams = self, []
        mine, theirs = (dict(towers._structure.base.named_modules()) for towers in (self, policy))
        names = {module: name for name, module in theirs.items()}
        media = policy._structure.media_modules
        frozen = [name for name, module in media.items() if _is_frozen(module)]
        if all(name in mine and _same_weights(mine[name], media[name]) for name in frozen):
            self._owner = policy._owner
            self._seams = [(mine[names[module]], method) for module, method in policy._seams]

    @contextmanager
    def remembering(self, prompt: Prompt) -> Iterator[None]:
        """Within one forward of `prompt`, answer each call of a seam from memory if it was made before."""
        calls: Counter[Any] = Counter()
        busy = False

        def remembered(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(method)
            def call(*args: Any, **kwargs: Any) -> Any:
                nonlocal busy
                if busy:  # one seam calling another: the outer result covers both
                    return method(*args, **kwargs)
                first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
                site = (self._owner, name, None if first is None else first.shape)
                calls[site] += 1
                key = (*site, calls[site])
                if key not in prompt.encoded:
                    busy = True
                    prompt.encoded[key] = self._owner._result(prompt, key, partial(method, *args, **kwargs))
                    busy = False
                return copy.copy(prompt.encoded[key]) if isinstance(prompt.encoded[key], dict) else prompt.encoded[key]

            return call

        with ExitStack() as stack:
            for module, name in self._seams if prompt.media else ():
                label = f"{type(module).__name__}.{name}" if name == "forward" else name
                stack.enter_context(override_attr(module, name, remembered(label, getattr(module, name))))
            yield

    @contextmanager
    def as_if_frozen(self, prompt: Prompt) -> Iterator[Prompt]:
        """For passes between which no weight changes. What a tower in training makes is kept on a copy of `prompt`."""
        if self._seams:
            yield prompt
        else:
            with (
                override_attr(self, "_seams", self._feature_methods()),
                override_attr(self._owner, "_host_cache", HostCache()),
            ):
                yield replace(prompt, encoded={})

    @torch.no_grad()
    def _result(self, prompt: Prompt, call: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        """From an earlier prompt with the same media, if it is still held."""
        key = (digest(prompt.media), *call[1:], torch.is_autocast_enabled(self._structure.base.device.type))
        if (result := self._host_cache.get(key)) is None:
            self._host_cache.put(key, result := compute())
        return result

    def _feature_methods(self) -> list[Seam]:
        owners = (self._structure.base, *self._structure.base.children())
        names = [f"get_{kind}_features" for kind in MEDIA]
        return [(owner, name) for owner in owners for name in names if hasattr(owner, name)]


def _is_frozen(part: nn.Module) -> bool:
    """Even a frozen adapter counts as training, since the reference pass switches it off."""
    adapted = any(isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper)) for module in part.modules())
    return not adapted and not any(weight.requires_grad for weight in part.parameters())


def _same_weights(left: nn.Module, right: nn.Module) -> bool:
    ours, theirs = left.state_dict(), right.state_dict()
    return ours.keys() == theirs.keys() and all(
        (value.dtype, value.device) == (theirs[name].dtype, theirs[name].device) and torch.equal(value, theirs[name])
        for name, value in ours.items()
    )
