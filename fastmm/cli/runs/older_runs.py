"""Rebuilding the record of a checkpoint that has none, because a script or a release of format 1 or 2 wrote it."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from fastmm.cli.flags import LORA
from fastmm.cli.runs.methods import method_with
from fastmm.cli.runs.record import PRECISIONS, RUN_RECORD, RunRecord, lora_defaults, trainer_settings
from fastmm.models.adapter.record import RECORD_NAME, AdapterRecord
from fastmm.patches.trainer.recovery.output_dir import STATE
from fastmm.prompts.settings import training_arguments

_IN_ADAPTER_CONFIG = ("r", "lora_alpha", "lora_dropout", "bias", "use_rslora", "use_dora")


def record_from_files(checkpoint: Path, reward_names: Collection[str]) -> RunRecord:
    """The settings that the checkpoint's other files reveal.

    The logs give only the rewards' names, so `reward` is recorded only if those differ from `reward_names`.
    """
    format_2 = _read_json(checkpoint.parent / RUN_RECORD)  # has the model, the data's name, the row count and LoRA
    format_2 = {} if "format" in format_2 else format_2
    adapter_config = _read_json(checkpoint / "adapter_config.json")
    settings = {"full_finetuning": not adapter_config, **_arguments(checkpoint)}
    contents = {}
    if format_2:
        settings |= lora_defaults() | format_2 | _image_size(checkpoint)
    elif adapter_config:
        settings |= {name: adapter_config[name] for name in _IN_ADAPTER_CONFIG if name in adapter_config}
        settings["model"] = adapter_config["base_model_name_or_path"]
    if (checkpoint / RECORD_NAME).exists():
        adapter = AdapterRecord.read(checkpoint / RECORD_NAME)
        settings |= {"dtype": adapter.dtype, **_precision(adapter.quantization)}
        if adapter.base.fingerprint and Path(adapter.base_name or "") == Path(settings["model"]):
            contents["model"] = adapter.base.fingerprint

    logged = {name for log in _read_json(checkpoint / STATE).get("log_history", ()) for name in log}
    names = {found[1] for found in map(re.compile("rewards/(.*)/mean").fullmatch, logged) if found}
    if names and names != set(reward_names):
        settings["reward"] = sorted(names)
    given = [name for name in format_2 if name not in LORA]
    return RunRecord(settings, contents, given, began_in_script=bool(adapter_config) and not format_2)


def _arguments(checkpoint: Path) -> dict[str, Any]:
    stored = training_arguments(checkpoint / "training_args.bin")
    method = method_with(stored)
    if method is None:
        return {}
    fields = method.config_class.__dataclass_fields__
    known = {name: _enum_value(value) for name, value in stored.items() if name in fields}
    return {"method": method.name, **trainer_settings(known, processes_from_files(checkpoint))}


def processes_from_files(checkpoint: Path) -> int:
    """How many processes trained a checkpoint. The arguments of one that a stopping process saved alone do not say."""
    state = training_arguments(checkpoint / "training_args.bin").get("distributed_state")
    return getattr(state, "fields", {}).get("num_processes") or len(list(checkpoint.glob("rng_state_*.pth"))) or 1


def _enum_value(value: Any) -> Any:
    """The value of a pickled enum, whose last argument is that value or, in some Pythons, the member's name."""
    arguments = getattr(value, "args", ())
    return arguments[-1].lower() if arguments and isinstance(arguments[-1], str) else value


def _image_size(checkpoint: Path) -> dict[str, int | None]:
    stored = _read_json(checkpoint / "processor_config.json").get("image_processor")
    stored = stored or _read_json(checkpoint / "preprocessor_config.json")
    return {"min_pixels": None, "max_pixels": None} | stored.get("fastmm_image_size", {}).get("bounds", {})


def _precision(quantization: dict[str, Any] | None) -> dict[str, str]:
    if quantization is None:
        return {"precision": "16-bit"}
    names = [name for name, flag in PRECISIONS.items() if quantization.get(flag)]
    return {"precision": names[0]} if names else {}


def _read_json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}
