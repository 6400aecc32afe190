"""The methods that the loader gives a model for saving and loading what it has learned."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.hub import convert_file_size_to_int

from fastmm.api.fast_generate import fast_generate
from fastmm.export import destination, gguf
from fastmm.export.hub import Upload
from fastmm.export.merged_checkpoint import source_of, write_merged
from fastmm.models.adapter.origin import origin_of
from fastmm.models.lora.requests import LoRARequest, active_adapter, read_adapter
from fastmm.models.modes import for_inference, for_training
from fastmm.models.structure import ModelStructure
from fastmm.unsloth_compat import arguments
from fastmm.unsloth_compat.names import EXPORT_METHODS, unavailable
from fastmm.utils.hf_compat import Processor

Model = TypeVar("Model", bound=nn.Module)
Folder = str | os.PathLike[str]


def add_methods(model: Model) -> Model:
    """Give this one model the functions below as methods, and any `PeftModel` that is later put around it."""
    for method in (
        save_pretrained_merged,
        push_to_hub_merged,
        save_pretrained_gguf,
        push_to_hub_gguf,
        save_lora,
        load_lora,
        fast_generate,
        for_training,
        for_inference,
    ):
        setattr(model, method.__name__, partial(method, model))
    vars(model).update({name: unavailable(name) for name in EXPORT_METHODS})
    if not hasattr(PeftModel.__init__, "fastmm_wrapped"):
        PeftModel.__init__ = _inheriting_methods(PeftModel.__init__)
    return model


def _inheriting_methods(init: Callable[..., None]) -> Callable[..., None]:
    """PEFT would hand a call on to the base's own method, which knows nothing of the adapter."""

    @wraps(init)
    def __init__(wrapper: PeftModel, model: nn.Module, *args: object, **kwargs: object) -> None:
        init(wrapper, model, *args, **kwargs)
        if save_lora.__name__ in vars(model):
            add_methods(wrapper)

    vars(__init__)["fastmm_wrapped"] = True
    return __init__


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
    _drop_unused("save_pretrained_merged", unused, arguments.SAVING)
    if not is_main_process:
        return
    if push_to_hub:  # the folder's name is then the repository's
        repo_id = os.fspath(save_directory)
        push_to_hub_merged(
            model, repo_id, processor or tokenizer, save_method, token=token, max_shard_size=max_shard_size
        )
        return
    folder = Path(save_directory).expanduser()
    base = ModelStructure(model).base
    if save_method == "lora":
        save_lora(model, folder, processor or tokenizer)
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
        processor = _processor_to_save(processor or tokenizer, base)
        write_merged(model, processor, draft, convert_file_size_to_int(max_shard_size or "1GB"))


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


def save_pretrained_gguf(
    model: nn.Module,
    save_directory: Folder,
    tokenizer: Processor | None = None,
    quantization_method: str | Sequence[str] = "q8_0",
    **options: Any,
) -> None:
    """Write the model for llama.cpp and Ollama. `llama_cpp=` names a checkout whose converter to use."""
    _gguf_writer(model, tokenizer, quantization_method, **options)(Path(save_directory))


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
    """Refuse what cannot be exported before any work is done."""
    _drop_unused("save_pretrained_gguf", unused, arguments.SAVING)
    base, methods = ModelStructure(model).base, gguf.method_names(quantization)
    programs = gguf.prepare(source_of(base), methods, llama_cpp)
    processor = _processor_to_save(processor or tokenizer, base)
    return lambda folder: gguf.write_gguf(model, processor, folder, methods, programs)


def save_lora(model: PeftModel, save_directory: Folder, processor: Processor | None = None, **options: Any) -> None:
    """Write the active adapter alone, in PEFT's format. `options` go to PEFT's `save_pretrained`."""
    name = active_adapter(model)
    if not options.get("is_main_process", True):
        return
    folder = Path(save_directory)
    destination.require_no_whole_model(folder, destination.files_in(folder))
    with destination.exporting(folder, destination.ADAPTER_FILES) as draft:
        model.save_pretrained(draft, selected_adapters=[name], **options)
        for file in (draft / name).glob("*"):  # PEFT gives any adapter but "default" a subfolder
            file.rename(draft / file.name)
        if processor is not None:
            processor.save_pretrained(draft)


def load_lora(model: PeftModel, save_directory: Folder, **unused: object) -> LoRARequest:
    """Return a saved adapter as a `lora_request` for `fast_generate`. It must be of the active adapter's shape.

    An adapter that has not been trained also takes the saved weights. Trained weights are never replaced.
    """
    _drop_unused("load_lora", unused, arguments.LOADING_LORA)
    return read_adapter(model, save_directory)


def _drop_unused(function: str, given: dict[str, object], table: Mapping[str, arguments.Unused]) -> None:
    arguments.drop_unused(given, table)
    if given:
        raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(given))!r}")


def _processor_to_save(given: Processor | None, base: PreTrainedModel) -> Processor:
    """Return `given`, or else what the model was trained with. A bare tokenizer goes inside the whole processor."""
    origin, source = origin_of(base), source_of(base)
    own = origin.processor if origin else None
    given = given or own
    if hasattr(given, "tokenizer"):
        return given
    if source is None:
        if given is None:
            raise ValueError("Pass the model's processor or tokenizer, which the merged folder needs.")
        return given
    if given is None:
        return source.load_processor()
    whole: Processor = copy.copy(own) if hasattr(own, "tokenizer") else source.load_processor()
    if not hasattr(whole, "tokenizer"):  # a text model
        return given
    whole.tokenizer = given
    whole.chat_template = given.chat_template or whole.chat_template
    return whole
