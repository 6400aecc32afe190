"""The record of a checkpoint that has none, from its other files. A script wrote it, or a release of format 1 or 2."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trl import GRPOConfig

from fastmm.cli.flags import Lora
from fastmm.cli.runs import record as run_record
from fastmm.cli.runs.record import RunRecord
from fastmm.models.adapter.record import RECORD_NAME, AdapterRecord
from fastmm.patches.trainer.recovery.output_dir import STATE
from fastmm.prompts.settings import training_arguments

_IN_ADAPTER_CONFIG = ("r", "lora_alpha", "lora_dropout", "bias", "use_rslora", "use_dora")


def record_from_files(checkpoint: Path, reward_names: Collection[str]) -> RunRecord:
    """All that is still known of a run. Of its rewards only the names are, so they count if they are not these."""
    of_command = _json(checkpoint.parent / run_record.NAME)  # format 2: the model, the data's name, the rows, LoRA
    of_command = {} if "format" in of_command else of_command
    adapter_config = _json(checkpoint / "adapter_config.json")
    settings = {"full_finetuning": not adapter_config, **_arguments(checkpoint)}
    contents = {}
    if of_command:
        settings |= run_record.lora_defaults() | of_command | _image_size(checkpoint)
    elif adapter_config:
        settings |= {name: adapter_config[name] for name in _IN_ADAPTER_CONFIG if name in adapter_config}
        settings["model"] = adapter_config["base_model_name_or_path"]
    if (checkpoint / RECORD_NAME).exists():
        adapter = AdapterRecord.read(checkpoint / RECORD_NAME)
        settings |= {"dtype": adapter.dtype, **_precision(adapter.quantization)}
        if adapter.base.fingerprint and Path(adapter.base_name or "") == Path(settings["model"]):
            contents["model"] = adapter.base.fingerprint

    logged = {name for log in _json(checkpoint / STATE).get("log_history", ()) for name in log}
    names = {found[1] for found in map(re.compile("rewards/(.*)/mean").fullmatch, logged) if found}
    if names and names != set(reward_names):
        settings["reward"] = sorted(names)
    given = [name for name in of_command if name not in Lora.__dataclass_fields__]
    return RunRecord(settings, contents, given, began_in_script=bool(adapter_config) and not of_command)


def _arguments(checkpoint: Path) -> dict[str, Any]:
    file = checkpoint / "training_args.bin"
    stored = training_arguments(file) if file.exists() else {}
    if "num_generations" not in stored:
        return {}
    known = {name: _plain(value) for name, value in stored.items() if name in GRPOConfig.__dataclass_fields__}
    processes = getattr(stored.get("distributed_state"), "fields", {}).get("num_processes", 1)
    return run_record.of_arguments(known, processes)


def _plain(value: Any) -> Any:
    """An enum's value. It is pickled as a call with that, or by some Pythons with its class and its name."""
    arguments = getattr(value, "args", ())
    return arguments[-1].lower() if arguments and isinstance(arguments[-1], str) else value


def _image_size(checkpoint: Path) -> dict[str, int | None]:
    stored = _json(checkpoint / "processor_config.json").get("image_processor")
    stored = stored or _json(checkpoint / "preprocessor_config.json")
    return {"min_pixels": None, "max_pixels": None} | stored.get("fastmm_image_size", {}).get("bounds", {})


def _precision(quantization: dict[str, Any] | None) -> dict[str, str]:
    if quantization is None:
        return {"precision": "16-bit"}
    names = [name for name, flag in run_record.PRECISIONS.items() if quantization.get(flag)]
    return {"precision": names[0]} if names else {}


def _json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}
