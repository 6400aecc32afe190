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

from fastmm.engine.host_cache import Recall, digest
from fastmm.modalities import MEDIA
from fastmm.models.structure import Anatomy
from fastmm.prompts.prompt import Prompt
from fastmm.scoped import shadowed

Seam = tuple[nn.Module, str]  # a method whose result depends on the prompt's media alone


class Towers:
    """Keeps, on each `Prompt`, what the frozen part of a model makes of its media."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._owner = self  # models with the same towers have the same owner, and share results
        self._recall, self._weights = Recall(), list[Any]()
        self._seams: list[Seam] = []
        self.refresh()

    def refresh(self) -> None:
        """Look again at what is frozen: a callback may have changed that."""
        base = self._anatomy.base
        parts = (*self._anatomy.media_modules.values(), base.get_input_embeddings())
        frozen = [weight for part in parts for weight in part.parameters() if not weight.requires_grad]
        weights = [(weight.data_ptr(), weight._version) for weight in frozen]
        if weights != self._weights:
            self._recall, self._weights = Recall(), weights
        # Some models embed image codes with the text embeddings.
        if all(map(_is_frozen, parts)):
            self._seams = self._feature_methods()
        else:
            self._seams = [(tower, "forward") for tower in self._anatomy.towers if _is_frozen(tower)]

    def share_with(self, policy: "Towers") -> None:
        """Let a separate reference model use the policy's results, if its towers have the same weights."""
        self._owner, self._seams = self, []
        mine, theirs = (dict(towers._anatomy.base.named_modules()) for towers in (self, policy))
        names = {module: name for name, module in theirs.items()}
        media = policy._anatomy.media_modules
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
                stack.enter_context(shadowed(module, name, remembered(label, getattr(module, name))))
            yield

    @contextmanager
    def as_if_frozen(self, prompt: Prompt) -> Iterator[Prompt]:
        """For passes between which no weight changes. What a tower in training makes is kept on a copy of `prompt`."""
        if self._seams:
            yield prompt
        else:
            with shadowed(self, "_seams", self._feature_methods()), shadowed(self._owner, "_recall", Recall()):
                yield replace(prompt, encoded={})

    @torch.no_grad()
    def _result(self, prompt: Prompt, call: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        """From an earlier prompt with the same media, if it is still held."""
        key = (digest(prompt.media), *call[1:], torch.is_autocast_enabled(self._anatomy.base.device.type))
        if (result := self._recall.get(key)) is None:
            self._recall.put(key, result := compute())
        return result

    def _feature_methods(self) -> list[Seam]:
        owners = (self._anatomy.base, *self._anatomy.base.children())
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
