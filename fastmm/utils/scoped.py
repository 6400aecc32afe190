"""Changes to a model that last for one `with` block, so that it stays an ordinary model outside it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch import nn

Override = tuple[object, str, object]  # the arguments of `override_attr`
_ABSENT = object()


@contextmanager
def override_attr(owner: object, name: str, value: object) -> Iterator[None]:
    """Give `owner` an instance attribute, bypassing its `__setattr__`, and then put back what was there."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = before


@contextmanager
def override_attrs(overrides: Iterable[Override]) -> Iterator[None]:
    """Apply `override_attr` to each."""
    with ExitStack() as stack:
        for override in overrides:
            stack.enter_context(override_attr(*override))
        yield


def skipping_idle_train_calls(model: nn.Module, modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Let `model.train()` return at once if all of its `modules` are training.

    transformers calls it for each micro-batch, and a walk over thousands of modules can outlast the pass on a GPU.
    """
    own_train = model.train

    def train(mode: bool = True) -> nn.Module:
        return model if mode and all(module.training for module in modules) else own_train(mode)

    return override_attr(model, "train", train)


def evaluating(model: nn.Module) -> AbstractContextManager[None]:
    """Switch dropout off in a whole model, and then give each module its own mode back."""
    return in_eval_mode(model.modules())


@contextmanager
def in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Take these modules, but not their children, out of training mode, and then give each its own mode back."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
