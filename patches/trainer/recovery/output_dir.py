"""The checkpoints in an `output_dir`: which are whole, which to resume from, and which to delete."""

import json
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fastmm.utils.logging import logger

STATE = "trainer_state.json"  # which transformers writes last

_START_ANEW = "Give resume_from_checkpoint a checkpoint's path, or leave it out to start anew."
_NAME = re.compile(r"checkpoint-(\d+)")
_TRAINING_STATE = ("optimizer.pt", "scheduler.pt", "rng_state*.pth")  # save_only_model leaves all three out
_FSDP_OPTIMIZER = ("optimizer.bin", "optimizer_0/.metadata")  # in place of the first of those: whole, or sharded
_DEEPSPEED_STATE = "global_step*/*_states.pt"  # in place of the first two
_WEIGHTS = ("**/adapter_model.*", "model*.safetensors", "pytorch_model*.bin", "pytorch_model_fsdp_0/.metadata")
_TORCH_FILES = (
    *_TRAINING_STATE,
    "scaler.pt",
    "optimizer.bin",
    _DEEPSPEED_STATE,
    "adapter_model.bin",
    "pytorch_model*.bin",
)
_JSON_FILES = (STATE, "adapter_config.json", "*.index.json")


def checkpoint_of(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def draft_of(checkpoint: Path, writer: str) -> Path:
    """The folder in which a checkpoint is written. transformers uploads no name that begins with an underscore."""
    return checkpoint.with_name(f"_{checkpoint.name}.draft-{writer}")


def marker_of(checkpoint: Path) -> Path:
    """The file that exists until the `on_save` callbacks are done. It lies outside, since they may copy the folder."""
    return checkpoint.with_name(f"_{checkpoint.name}.incomplete")


def checkpoints(output_dir: Path) -> list[Path]:
    """From the lowest step to the highest."""
    found = [path for path in output_dir.glob("checkpoint-*") if _NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def require_writable(output_dir: Path) -> None:
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=output_dir, prefix="_", buffering=0) as probe:
            probe.write(b"fastmm")
    except OSError as error:
        raise OSError(
            error.errno,
            f"output_dir='{output_dir}' cannot be written to ({error.strerror}), so no step could be saved. "
            "Choose another output_dir. resume_from_checkpoint takes a path, which may be read-only.",
        ) from None


def remove_drafts(output_dir: Path) -> None:
    """Delete the half-written checkpoints of a run that was killed."""
    for draft in [*output_dir.glob("_checkpoint-*.draft-*"), *output_dir.glob(".checkpoint-*.saving-*")]:
        shutil.rmtree(draft, ignore_errors=True)


def fault_of(checkpoint: Path) -> str | None:
    """Why the checkpoint is not whole, if it is not."""
    if marker_of(checkpoint).exists():
        return "its run ended before its on_save callbacks had finished"
    return _fault_of_files(checkpoint)


def _fault_of_files(checkpoint: Path) -> str | None:
    """The first file that is missing or damaged, in words. Of the large files, only the header is read."""
    if (checkpoint / "checkpoint-is-incomplete.txt").exists():
        return "its run ended while it was being saved"

    required = [STATE]
    if _files(checkpoint, _DEEPSPEED_STATE):
        required += ["latest", *_TRAINING_STATE[2:]]
    elif _files(checkpoint, *_FSDP_OPTIMIZER):
        required += _TRAINING_STATE[1:]
    elif _files(checkpoint, *_TRAINING_STATE):
        required += _TRAINING_STATE
    if _files(checkpoint, "adapter_model.*"):
        required.append("adapter_config.json")
    for file in _files(checkpoint, "**/*.safetensors", *_TORCH_FILES, *_JSON_FILES):
        if not _is_readable(file):
            return f"{file.relative_to(checkpoint)} is cut short"
        if file.name.endswith(".index.json"):
            required += set(json.loads(file.read_bytes()).get("weight_map", {}).values())
    for pattern in required:
        if not _files(checkpoint, pattern):
            return f"it has no {pattern}"
    if not _files(checkpoint, *_WEIGHTS, _DEEPSPEED_STATE):
        return "it has no weights"
    return None


def latest_whole(output_dir: Path, remedy: str = _START_ANEW) -> Path:
    """The checkpoint to resume from: the latest whole one, or else one whose `on_save` broke off."""
    faults: list[str] = []
    for checkpoint in reversed(checkpoints(output_dir)):
        fault = fault_of(checkpoint)
        if fault is None:
            if faults:
                logger.warning(f"{' '.join(faults)} {checkpoint} is taken instead.")
            return checkpoint
        faults.append(f"{checkpoint} is not whole: {fault}.")
    for checkpoint in reversed(checkpoints(output_dir)):
        if _fault_of_files(checkpoint) is None:
            logger.warning(f"{checkpoint} has all that training needs, but may lack what an on_save callback adds.")
            return checkpoint
    raise ValueError(" ".join([f"No valid checkpoint found in output directory ({output_dir}).", *faults, remedy]))


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Delete checkpoints until `limit` are left, never the newest or the best.

    Partial ones go first, then those of higher steps, which an earlier run has left, and then the lowest steps.
    """
    found = checkpoints(newest.parent)
    if not limit or limit < 0 or len(found) <= limit:
        return
    kept = {newest.name, Path(best or newest).name}
    others = [checkpoint for checkpoint in found if checkpoint.name not in kept]
    others.sort(key=lambda checkpoint: (fault_of(checkpoint) is None, step_of(checkpoint) < step_of(newest)))
    for checkpoint in others[: len(found) - limit]:
        shutil.rmtree(checkpoint, ignore_errors=True)
        marker_of(checkpoint).unlink(missing_ok=True)


def _files(checkpoint: Path, *patterns: str) -> list[Path]:
    return [file for pattern in patterns for file in checkpoint.glob(pattern)]


def _is_readable(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
            return True
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy"):
                return True
    except (ValueError, SafetensorError):
        return False
    return zipfile.is_zipfile(file)
