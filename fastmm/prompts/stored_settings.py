"""Reading the record of what a stored model saw, which formats 1 and 2 kept only in the trainer's arguments."""

import json
import pickle
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any

from fastmm.models.adapter.record import RECORD_NAME
from fastmm.models.loading.source import Location
from fastmm.prompts.settings import RECORD_KEY, InputSettings, MediaSettings

_ARGUMENTS = (
    *(setting.name for setting in fields(MediaSettings)),
    *("chat_template_kwargs", "use_vision", "max_prompt_length", "max_completion_length"),
)
_EARLIER_DEFAULTS = InputSettings(video_fps=2.0, video_max_frames=64, video_max_pixels=360 * 420)


def stored_inputs(location: Location) -> InputSettings:
    """Return the settings that the adapter, checkpoint or model at `location` was trained with."""
    tokenizer_config = location.file("tokenizer_config.json")
    stored = json.loads(tokenizer_config.read_bytes()) if tokenizer_config else {}
    if RECORD_KEY in stored:
        return InputSettings.from_json(stored[RECORD_KEY])

    arguments = training_arguments(location.file("training_args.bin"))
    if "use_vision" in arguments:  # a GRPO run of fastmm's, in which a file's string prompts got no chat template
        return _EARLIER_DEFAULTS.overridden(raw_prompts=True, **{name: arguments.get(name) for name in _ARGUMENTS})
    return _EARLIER_DEFAULTS if location.file(RECORD_NAME) else InputSettings()


def training_arguments(file: Path | None) -> dict[str, Any]:
    """Return the fields of a pickled `TrainingArguments`, or none if the file is missing or is something else."""
    if file is None or not zipfile.is_zipfile(file):
        return {}
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.endswith("data.pkl"):
                return getattr(_InertUnpickler(archive.open(name)).load(), "fields", {})
    return {}


class _Inert(dict[object, object]):
    """Stands for any class or function in a pickle, and keeps only an object's fields."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.args = args  # which for an enum hold its value

    def __setstate__(self, state: object) -> None:
        self.fields = state if isinstance(state, dict) else {}

    def __call__(self, *args: object) -> "_Inert":
        return _Inert()

    def extend(self, items: object) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing, so the file runs no code, and opens whichever releases of the libraries wrote it."""

    def find_class(self, module: str, name: str) -> type:
        return _Inert

    def persistent_load(self, identifier: object) -> None:
        return None
