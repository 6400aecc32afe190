"""Finding the rewards, rows and model that a command names. It comes before any weights load, so mistakes fail fast."""

import ast
import filecmp
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fastmm.utils.errors import RowError, users_code
from fastmm.utils.logging import logger

Reward = Callable[..., object]


def reward_named(name: str) -> Reward:
    """The reward function that a `--reward` value names: a call of a built-in factory, or the user's own function."""
    from fastmm import rewards

    factory = name.partition("(")[0].strip()
    if factory in rewards.__all__:
        return _call_factory(getattr(rewards, factory), name if "(" in name else f"{name}()")
    source, _, function = name.rpartition(":")
    if not source:
        raise ValueError(
            f"There is no reward {name!r}. Name one of {', '.join(rewards.__all__)}, or write a function of your own "
            "as MODULE:FUNCTION, such as rewards.py:accuracy."
        )
    reward = getattr(_import_source(source), function, None)  # a lazy module, such as TRL's, has it only when asked
    if not callable(reward):
        raise ValueError(f"{source} has no function {function!r}")
    return reward


def _import_source(source: str) -> ModuleType:
    """Import a file or a module. It may import from the working folder, and a file from its own folder too."""
    sys.path.insert(0, os.getcwd())
    try:
        with users_code(f"the import of {source}"):
            if not source.endswith(".py"):
                return importlib.import_module(source)
            file = Path(source).expanduser().resolve()
            return _run_file(file, file.read_bytes())
    except (ImportError, OSError, SyntaxError) as error:
        raise ValueError(f"{source} cannot be imported from {os.getcwd()}: {error}") from None


@cache
def _run_file(file: Path, text: bytes) -> ModuleType:
    """Run a file once, however many of its functions are named, so that they share its clients and its models."""
    sys.path.insert(0, str(file.parent))
    name = file.stem
    while name in sys.modules:
        name += "_"
    module = sys.modules[name] = ModuleType(name)  # where pickle and dataclasses look for it
    module.__file__ = str(file)
    exec(compile(text, file, "exec"), vars(module))
    return module


def _call_factory(factory: Callable[..., Reward], call: str) -> Reward:
    """Call the factory with the arguments written in `call`. They are read as literals, so no code in them runs."""
    try:
        node = ast.parse(call, mode="eval").body
        if not isinstance(node, ast.Call):
            raise SyntaxError("it is not one call")
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
        return factory(*map(ast.literal_eval, node.args), **options)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"The reward {call} cannot be made: {error}. Write it as in \"number(column='count')\"."
        ) from None


def checked_rows(file: str, rewards: Sequence[object], skips_bad_rows: bool = False, raw_prompts: bool = False) -> Any:
    """Load a data file, and check that the rewards can read every row's reference (with `skips_bad_rows`, any)."""
    from fastmm.data.loading import load_data
    from fastmm.data.rows import without_media
    from fastmm.rewards.comparison import check_reference, check_references

    rows = load_data(file, verify=not skips_bad_rows, raw_prompts=raw_prompts)
    for row in without_media(rows) if skips_bad_rows else ():
        with suppress(RowError):
            check_reference(row, rewards)
            return rows
    try:
        check_references(without_media(rows), rewards)
    except RowError as error:
        raise RowError(f"{file}: {error}") from None
    return rows


def resolve_model(name: str) -> str:
    """The model to load for `name`: itself, or the latest complete checkpoint if it is an unfinished run's folder."""
    from fastmm.patches.trainer.recovery import output_dir

    folder = Path(name).expanduser()
    if not folder.is_dir():
        return name
    checkpoints = output_dir.checkpoints(folder)
    if holds_model(folder):
        whole = [checkpoint for checkpoint in checkpoints if output_dir.fault_of(checkpoint) is None]
        if not whole or not _is_older(folder, whole):
            return str(folder)
    elif not checkpoints:
        raise ValueError(f"{folder} is not a run's folder: it has no adapter, model or checkpoint.")
    checkpoint = output_dir.latest_whole(folder, "Copy the folder again.")
    logger.info(f"The run in {folder} has not ended, so this uses {checkpoint.name}.")
    return str(checkpoint)


def holds_model(folder: Path) -> bool:
    """Whether an adapter or a whole model is saved in the folder itself."""
    return (folder / "adapter_config.json").exists() or (folder / "config.json").exists()


def _is_older(folder: Path, checkpoints: Sequence[Path]) -> bool:
    """Whether the folder's own model is of an earlier step than its last checkpoint, as in a run that was extended.

    Modification times are the last resort, because copying a folder changes them.
    """
    from fastmm.patches.trainer.recovery.output_dir import STATE, step_of

    latest = checkpoints[-1]
    if (folder / STATE).exists():
        return json.loads((folder / STATE).read_bytes())["global_step"] < step_of(latest)
    weights = [file.name for file in folder.glob("*model*.safetensors")]
    best_step = json.loads((latest / STATE).read_bytes()).get("best_global_step")
    for checkpoint in reversed(checkpoints):
        if weights and filecmp.cmpfiles(folder, checkpoint, weights, shallow=False)[0] == weights:
            return step_of(checkpoint) not in (step_of(latest), best_step)
    return max(file.stat().st_mtime for file in folder.glob("*config.json")) < (latest / STATE).stat().st_mtime
