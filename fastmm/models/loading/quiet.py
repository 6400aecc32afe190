"""Keeping the output of transformers' loading to what the user can act on."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from transformers import PretrainedConfig
from transformers.utils import logging as transformers_logging

from fastmm.utils.patching import Undo, change, on_demand

_FILTER = on_demand("warnings.filters", "Hide an older PEFT's warning about `is_gradient_checkpointing`.")
_TOKEN_ID_WARNING = re.compile(r"within the vocabulary \(between 0 and (\d+)\)")


def load_config_quietly(load: Callable[[], PretrainedConfig]) -> PretrainedConfig:
    """Call `load`, and drop transformers' warnings about the token ids of other configs than the one that it returns.

    While it loads a config, transformers also builds one of the same class with default settings. For some families,
    such as SmolVLM, it then warns that the default pad token is outside the default vocabulary.
    """
    logger = logging.getLogger(PretrainedConfig.__module__)
    held: list[tuple[logging.LogRecord, int]] = []  # each warning, and the vocabulary size that it is about

    def hold_back(record: logging.LogRecord) -> bool:
        match = _TOKEN_ID_WARNING.search(record.getMessage())
        if match is not None:
            held.append((record, int(match[1]) + 1))
        return match is None

    logger.addFilter(hold_back)
    try:
        config = load()
    finally:
        logger.removeFilter(hold_back)
    for record, vocab_size in held:
        if vocab_size == getattr(config.get_text_config(), "vocab_size", vocab_size):
            logger.handle(record)
    return config


def ignore_pefts_deprecations() -> None:
    """Hide the warning of an older PEFT, which reads a renamed property each time that it wraps a model."""
    filters = cast(list, warnings.filters)

    def add_filter() -> Undo:
        message = re.compile("`is_gradient_checkpointing` is deprecated")
        entry = ("ignore", message, FutureWarning, None, 0)
        filters.insert(0, entry)
        return lambda: filters.remove(entry) if entry in filters else None

    change("warnings.filters", _FILTER, add_filter, key=id(filters))  # `catch_warnings` swaps in a list of its own


@contextmanager
def transient_progress_bars() -> Iterator[None]:
    """Have transformers' progress bars vanish when they finish, and stay out of log files. A user's own hook wins."""
    if not hasattr(transformers_logging, "set_tqdm_hook"):
        yield
        return
    users_hook = transformers_logging.set_tqdm_hook(None)
    transformers_logging.set_tqdm_hook(users_hook or _transient_bar)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(users_hook)


def _transient_bar(tqdm: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return tqdm(*args, **{"leave": False, "disable": None, **kwargs})  # None shows it on a terminal or in a notebook
