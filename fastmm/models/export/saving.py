"""The methods that the loader gives a model for saving and loading what it has learned."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import peft
from huggingface_hub import HfApi
from peft import PeftModel
from torch import nn
from transformers.utils.hub import convert_file_size_to_int

from fastmm.models.checkpoint import Checkpoint
from fastmm.models.export.folders import replacing
from fastmm.models.export.merged_checkpoint import WEIGHT_FILES, source_of, write_merged
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.stack import Processor

Model = TypeVar("Model", bound=nn.Module)
Folder = str | os.PathLike[str]
_MUST_MATCH = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def add_methods(model: Model) -> Model:
    """Give this one model the functions below as methods. Its class stays as it is."""
    for method in (save_pretrained_merged, push_to_hub_merged, save_lora, load_lora, fast_generate):
        setattr(model, method.__name__, partial(method, model))
    vars(model).update(save_pretrained_gguf=_no_gguf, push_to_hub_gguf=_no_gguf)
    return model


def save_pretrained_merged(
    model: nn.Module,
    save_directory: Folder,
    tokenizer: Processor | None = None,
    save_method: str = "merged_16bit",
    *,
    processor: Processor | None = None,
    max_shard_size: int | str = "1GB",
    maximum_memory_usage: float | None = None,
) -> None:
    """Write a checkpoint that plain transformers loads. The model itself is unchanged, and can train on."""
    folder = Path(save_directory).expanduser()
    base = ModelStructure(model).base
    if maximum_memory_usage is not None:
        warn_once("maximum_memory_usage has no effect: merging takes about one shard, which max_shard_size sets.")
    if save_method == "lora":
        save_lora(model, folder, processor or tokenizer)
        return
    if save_method != "merged_16bit":
        raise ValueError(
            f"save_method={save_method!r} is not offered: merging into quantised weights rounds the training away. "
            "Use 'merged_16bit' and quantise that folder when loading it, or use 'lora'."
        )
    holds_the_base = folder.exists() and folder.resolve() == Path(base.name_or_path).resolve()
    if holds_the_base or (folder / "adapter_config.json").exists():
        raise ValueError(
            f"{folder} holds an adapter or this model's base, which merging would spoil. Choose another folder."
        )
    with replacing(folder, WEIGHT_FILES) as draft:
        processor = _processor_to_save(processor or tokenizer, source_of(base))
        write_merged(model, processor, draft, convert_file_size_to_int(max_shard_size))


def push_to_hub_merged(
    model: nn.Module,
    repo_id: str,
    tokenizer: Processor | None = None,
    save_method: str = "merged_16bit",
    *,
    token: str | None = None,
    private: bool | None = None,
    commit_message: str = "Upload the trained model",
    **options: Any,
) -> str:
    """Merge into a temporary folder, and upload that as one commit. Returns the repository's address."""
    api = HfApi(token=token or None)
    repository = api.create_repo(repo_id, private=private, exist_ok=True)  # first, so that a bad token costs no merge
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        save_pretrained_merged(model, folder, tokenizer, save_method, **options)
        outdated = None
        if save_method != "lora":
            outdated = list(WEIGHT_FILES)
        api.upload_folder(
            repo_id=repository.repo_id, folder_path=folder, commit_message=commit_message, delete_patterns=outdated
        )
    return str(repository)


def save_lora(model: PeftModel, save_directory: Folder, processor: Processor | None = None) -> None:
    """Write the active adapter alone, in PEFT's format."""
    name = _active_adapter(model)
    with replacing(Path(save_directory)) as draft:
        model.save_pretrained(draft, selected_adapters=[name])
        for file in (draft / name).glob("*"):  # PEFT gives any adapter but "default" a subfolder
            file.rename(draft / file.name)
        if processor is not None:
            processor.save_pretrained(draft)


def load_lora(model: PeftModel, save_directory: Folder) -> None:
    """Put a saved adapter's weights into the active adapter, which must be of the same shape."""
    name = _active_adapter(model)
    folder = os.fspath(save_directory)
    saved_config = peft.PeftConfig.from_pretrained(folder)
    saved_weights = peft.load_peft_weights(folder, device="cpu")
    own_weights = peft.get_peft_model_state_dict(model, adapter_name=name)

    differences = []
    for key in _MUST_MATCH:
        if getattr(saved_config, key, None) != getattr(model.peft_config[name], key, None):
            differences.append(key)
    differences += sorted(own_weights.keys() ^ saved_weights.keys())
    for key in sorted(own_weights.keys() & saved_weights.keys()):
        if own_weights[key].shape != saved_weights[key].shape:
            differences.append(key)
    if differences:
        raise ValueError(
            f"The adapter in {folder} differs from the model's in {differences[0]} ({len(differences)} difference(s) "
            "in all), so nothing was loaded. FastModel.from_pretrained(folder) loads an adapter of any shape."
        )
    peft.set_peft_model_state_dict(model, saved_weights, name)


def fast_generate(model: nn.Module, *args: object, **kwargs: object) -> NoReturn:
    """Refuse, and name what to call instead."""
    raise NotImplementedError("fast_generate belongs to vLLM, which fastmm does not start. Use model.generate.")


def _no_gguf(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "For GGUF, call save_pretrained_merged, and run llama.cpp's convert_hf_to_gguf.py on that folder."
    )


def _processor_to_save(given: Processor | None, source: Checkpoint | None) -> Processor:
    """A tokenizer alone lacks the media settings, so it is put inside the checkpoint's own processor."""
    if source is None or hasattr(given, "tokenizer"):
        if given is None:
            raise ValueError("Pass the model's processor or tokenizer, which the merged folder needs.")
        return given
    stored = source.load_processor()
    if given is None:
        return stored
    if not hasattr(stored, "tokenizer"):  # a text model
        return given
    stored.tokenizer = given
    stored.chat_template = given.chat_template or stored.chat_template
    return stored


def _active_adapter(model: nn.Module) -> str:
    if not isinstance(model, PeftModel):
        raise ValueError("The model has no adapter. Call this on the model that get_peft_model returns.")
    return model.active_adapter
