"""Checks that an export overwrites nothing but an earlier export, which is recognised by its marker."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from peft.utils import CONFIG_NAME as ADAPTER_CONFIG
from transformers import PretrainedConfig

from fastmm.models.adapter.record import RECORD_NAME
from fastmm.utils.files import replacing

MARK = "fastmm_export"  # the marker's name: a JSON file in a merged model, and a comment in a Modelfile
MODELFILE = "Modelfile"
README = "README.md"

# transformers reads any of these that it finds, so a stale one would change the new model.
_PROCESSOR_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tekken.json", "*processor_config.json"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates"),
)
_WHOLE_MODEL = ("config.json", "model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*")
MERGED_FILES = (*_WHOLE_MODEL, *_PROCESSOR_FILES)
ADAPTER_FILES = ("adapter_model.*", RECORD_NAME, "fastmm_base_change_*", *_PROCESSOR_FILES)
GGUF_FILES = ("model-*.gguf", "mmproj-f16.gguf")


def mark_of(config: PretrainedConfig) -> str:
    """Return the marker of this model's exports: its model type and its hidden size."""
    return f"{config.model_type}-{getattr(config.get_text_config(), 'hidden_size', 0)}"


def write_mark(folder: Path, config: PretrainedConfig) -> None:
    """Mark a folder as a merge of this model."""
    (folder / f"{MARK}.json").write_text(json.dumps({"model": mark_of(config)}) + "\n", encoding="utf-8")


def require_no_other_model(folder: Path, config: PretrainedConfig) -> None:
    """Refuse a folder that holds a whole model, unless that is an earlier export of the same kind of model."""
    folder = folder.expanduser()
    for name, mark in _marks_in(folder):
        if mark != mark_of(config):
            found = f"an export of {mark}" if mark else "not marked as an export of fastmm's"
            raise ValueError(
                f"{folder} holds another model: its {name} is {found}, and this model is {mark_of(config)}. "
                "Choose another folder, or delete that model first."
            )


def require_no_adapter(place: object, files: Sequence[str]) -> None:
    """Refuse to put a merge beside an adapter, which transformers would apply to it a second time."""
    if ADAPTER_CONFIG in files:
        raise ValueError(
            f"{place} holds an adapter, which would be loaded with the merged model or in its place. "
            "Choose another folder or repository."
        )


def require_no_whole_model(place: object, files: Sequence[str]) -> None:
    """Refuse to put an adapter beside a whole model, whose processor it would replace."""
    if ADAPTER_CONFIG not in files and any(fnmatch(file, pattern) for file in files for pattern in _WHOLE_MODEL[1:]):
        raise ValueError(
            f"{place} holds a whole model, which an adapter beside it would change. "
            "Choose another folder or repository."
        )


def files_in(folder: Path) -> list[str]:
    """List the names in a folder, which need not exist."""
    return [entry.name for entry in folder.expanduser().glob("*")]


@contextmanager
def exporting(folder: Path, outdated: Sequence[str]) -> Iterator[Path]:
    """Yield a draft folder as `replacing` does, but keep an existing README instead of a generated one."""
    with replacing(folder, outdated) as draft:
        yield draft
        if README in files_in(folder):
            (draft / README).unlink(missing_ok=True)


def _marks_in(folder: Path) -> Iterator[tuple[str, str | None]]:
    """Yield `(file name, marker or None)` for each full model in the folder."""
    held = [file.name for pattern in _WHOLE_MODEL for file in folder.glob(pattern)]
    if held:
        try:
            mark = json.loads((folder / f"{MARK}.json").read_bytes())["model"]
        except (OSError, ValueError, KeyError):
            mark = None
        yield held[0], mark

    if (folder / MODELFILE).is_file():
        first_line = (folder / MODELFILE).read_text(encoding="utf-8", errors="replace").partition("\n")[0]
        yield MODELFILE, first_line.partition(f"# {MARK} ")[2] or None
        return
    for file in (file for pattern in GGUF_FILES for file in folder.glob(pattern)):
        with file.open("rb") as stream:
            if stream.read(4) == b"GGUF":
                yield file.name, None
