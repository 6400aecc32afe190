"""Changes to a model that last for one `with` block, so that it stays an ordinary model outside it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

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
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off, and then give each module its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
