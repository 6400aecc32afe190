"""What several commands read before a model is loaded, so that a mistake costs no time."""

import filecmp
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastmm.utils.errors import RowError
from fastmm.utils.logging import logger


def checked_rows(file: str, rewards: Sequence[object], skips_bad_rows: bool = False, raw_prompts: bool = False) -> Any:
    """Load a data file, and check that the rewards can read each row's reference, or if rows may be skipped, any."""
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


def model_in(name: str) -> str:
    """Return a model's name as it is, and for a run that has not ended its latest whole checkpoint."""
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
    """Say whether an adapter or a whole model is saved in the folder itself."""
    return (folder / "adapter_config.json").exists() or (folder / "config.json").exists()


def _is_older(folder: Path, checkpoints: Sequence[Path]) -> bool:
    """Whether the folder's own model is of an earlier step than its last checkpoint, as in a run that was extended.

    The files' times decide only where nothing tells the model's step, since a copy has other times.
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
