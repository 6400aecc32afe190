"""Saving or uploading a trained model: merged, as GGUF, or as its adapter alone. Each is also a method of the model."""

import copy
import inspect
import os
from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.hub import convert_file_size_to_int

from fastmm.export import destination, gguf
from fastmm.export.gathering import gathered_for_writing
from fastmm.export.hub import Upload
from fastmm.export.merged_checkpoint import source_of, write_merged
from fastmm.models.adapter.origin import origin_of, write_record
from fastmm.models.lora.requests import active_adapter
from fastmm.models.structure import ModelStructure
from fastmm.unsloth_compat import arguments
from fastmm.utils import patching
from fastmm.utils.hf_compat import Processor

Folder = str | os.PathLike[str]
Result = TypeVar("Result")


def _with_whole_weights(export: Callable[..., Result]) -> Callable[..., Result | None]:
    """Let `export` take a model that FSDP2 has sharded. Every process then calls it, and one writes."""

    @wraps(export)
    def gathering(model: nn.Module, *args: Any, **kwargs: Any) -> Result | None:
        given = inspect.signature(export).bind(model, *args, **kwargs).arguments
        adapters_only = export.__name__ == "save_lora" or given.get("save_method") == "lora"
        is_main_process = kwargs.get("is_main_process", given.get("is_main_process"))
        with gathered_for_writing(model, is_main_process, adapters_only) as is_writer:
            return export(model, *args, **kwargs) if is_writer else None

    return gathering


@_with_whole_weights
def save_pretrained_merged(
    model: nn.Module,
    save_directory: Folder,
    tokenizer: Processor | None = None,
    save_method: str = "merged_16bit",
    push_to_hub: bool = False,
    token: str | bool | None = None,
    is_main_process: bool = True,
    *,
    processor: Processor | None = None,
    max_shard_size: int | str | None = None,
    **unused: object,
) -> None:
    """Write a checkpoint that plain transformers loads. The model itself is unchanged, and can train on."""
    arguments.require_only_unused("save_pretrained_merged", unused, arguments.SAVING)
    processor = processor or tokenizer
    if push_to_hub:  # the folder's name is then the repository's
        repo_id = os.fspath(save_directory)
        push_to_hub_merged(model, repo_id, processor, save_method, token=token, max_shard_size=max_shard_size)
        return
    folder = Path(save_directory).expanduser()
    base = ModelStructure(model).base
    if save_method == "lora":
        save_lora(model, folder, processor)
        return
    if save_method != "merged_16bit":
        raise ValueError(
            f"save_method={save_method!r} is not offered: merging into quantised weights rounds the training away. "
            "Use 'merged_16bit' and quantise that folder when loading it, or use 'lora'."
        )
    if folder.exists() and folder.resolve() == Path(base.name_or_path).resolve():
        raise ValueError(f"{folder} holds this model's base, which merging would spoil. Choose another folder.")
    destination.require_no_adapter(folder, destination.files_in(folder))
    destination.require_no_other_model(folder, base.config)
    with destination.exporting(folder, destination.MERGED_FILES) as draft:
        processor = _processor_to_save(processor, base)
        write_merged(model, processor, draft, convert_file_size_to_int(max_shard_size or "1GB"))


@_with_whole_weights
def push_to_hub_merged(
    model: nn.Module,
    repo_id: str,
    tokenizer: Processor | None = None,
    save_method: str = "merged_16bit",
    **options: Any,
) -> str:
    """Upload what `save_pretrained_merged` writes, as one commit. Returns the repository's address.

    `options` are that function's, and `token`, `private`, `commit_message`, `commit_description`, `revision` and
    `create_pr`.
    """
    upload = Upload.taken_from(options, repo_id)
    write = partial(save_pretrained_merged, model, tokenizer=tokenizer, save_method=save_method, **options)
    if save_method == "lora":
        return upload.send(write, destination.ADAPTER_FILES, destination.require_no_whole_model)
    return upload.send(write, destination.MERGED_FILES, destination.require_no_adapter)


@_with_whole_weights
def save_pretrained_gguf(
    model: nn.Module,
    save_directory: Folder,
    tokenizer: Processor | None = None,
    quantization_method: str | Sequence[str] = "q8_0",
    **options: Any,
) -> None:
    """Write the model for llama.cpp and Ollama. `llama_cpp=` names a checkout whose converter to use."""
    _gguf_writer(model, tokenizer, quantization_method, **options)(Path(save_directory))


@_with_whole_weights
def push_to_hub_gguf(
    model: nn.Module,
    repo_id: str,
    tokenizer: Processor | None = None,
    quantization_method: str | Sequence[str] = "q8_0",
    **options: Any,
) -> str:
    """Upload what `save_pretrained_gguf` writes, as `push_to_hub_merged` does."""
    upload = Upload.taken_from(options, repo_id)
    return upload.send(_gguf_writer(model, tokenizer, quantization_method, **options))


def _gguf_writer(
    model: nn.Module,
    tokenizer: Processor | None,
    quantization: str | Sequence[str],
    *,
    processor: Processor | None = None,
    llama_cpp: Folder | None = None,
    **unused: object,
) -> Callable[[Path], None]:
    """Check that the model can be exported, and return a function that writes it into a folder."""
    arguments.require_only_unused("save_pretrained_gguf", unused, arguments.SAVING)
    base, methods = ModelStructure(model).base, gguf.method_names(quantization)
    programs = gguf.prepare(source_of(base), methods, llama_cpp)
    processor = _processor_to_save(processor or tokenizer, base)
    return lambda folder: gguf.write_gguf(model, processor, folder, methods, programs)


@_with_whole_weights
def save_lora(model: PeftModel, save_directory: Folder, processor: Processor | None = None, **options: Any) -> None:
    """Write the active adapter alone, in PEFT's format. `options` go to PEFT's `save_pretrained`."""
    name = active_adapter(model)
    folder = Path(save_directory)
    destination.require_no_whole_model(folder, destination.files_in(folder))
    with destination.exporting(folder, destination.ADAPTER_FILES) as draft:
        model.save_pretrained(draft, selected_adapters=[name], **options)
        for file in (draft / name).glob("*"):  # PEFT gives any adapter but "default" a subfolder
            file.rename(draft / file.name)
        if not patching.is_on():  # otherwise the patched `save_pretrained` has written it
            write_record(model, name, draft)
        if processor is not None:
            processor.save_pretrained(draft)


def _processor_to_save(given: Processor | None, base: PreTrainedModel) -> Processor:
    """Return `given`, or else the model's own processor. A bare tokenizer is put inside the full processor."""
    origin, source = origin_of(base), source_of(base)
    own = origin.processor if origin else None
    given = given or own
    if given is None:
        if source is None:
            raise ValueError("Pass the model's processor or tokenizer, which the merged folder needs.")
        return source.load_processor()
    if hasattr(given, "tokenizer") or source is None:
        return given
    whole: Processor = copy.copy(own) if hasattr(own, "tokenizer") else source.load_processor()
    if not hasattr(whole, "tokenizer"):  # a text model
        return given
    whole.tokenizer = given
    whole.chat_template = given.chat_template or whole.chat_template
    return whole
