"""The methods that the loader gives a model for saving and loading what it has learned."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import peft
from huggingface_hub import HfApi
from transformers.utils.hub import convert_file_size_to_int

from fastmm.models.export.folders import replacing
from fastmm.models.export.merged_checkpoint import WEIGHT_FILES, source_of, write_merged
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once

Folder = str | os.PathLike[str]
_MUST_MATCH = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def add_methods(model: Any) -> Any:
    for method in (save_pretrained_merged, push_to_hub_merged, save_lora, load_lora, fast_generate):
        setattr(model, method.__name__, partial(method, model))
    model.save_pretrained_gguf = model.push_to_hub_gguf = _no_gguf
    return model


def save_pretrained_merged(
    model: Any,
    save_directory: Folder,
    tokenizer: Any = None,
    save_method: str = "merged_16bit",
    *,
    processor: Any = None,
    max_shard_size: int | str = "1GB",
    maximum_memory_usage: float | None = None,
) -> None:
    """Write a checkpoint that plain transformers loads. The model itself is unchanged, and can train on."""
    folder, base = Path(save_directory).expanduser(), ModelStructure(model).base
    if maximum_memory_usage is not None:
        warn_once("maximum_memory_usage has no effect: merging takes about one shard, which max_shard_size sets.")
    if save_method == "lora":
        return save_lora(model, folder, processor or tokenizer)
    if save_method != "merged_16bit":
        raise ValueError(
            f"save_method={save_method!r} is not offered: merging into quantised weights rounds the training away. "
            "Use 'merged_16bit' and quantise that folder when loading it, or use 'lora'."
        )
    if (folder / "adapter_config.json").exists() or (
        folder.exists() and folder.resolve() == Path(base.name_or_path).resolve()
    ):
        raise ValueError(
            f"{folder} holds an adapter or this model's base, which merging would spoil. Choose another folder."
        )
    processor, source = processor or tokenizer, source_of(base)
    with replacing(folder, WEIGHT_FILES) as draft:
        if source is not None and not hasattr(processor, "tokenizer"):  # a tokenizer alone lacks the media settings
            whole = source.load_processor()
            if processor is not None and hasattr(whole, "tokenizer"):
                whole.tokenizer, whole.chat_template = processor, processor.chat_template or whole.chat_template
            processor = whole if processor is None or hasattr(whole, "tokenizer") else processor
        if processor is None:
            raise ValueError("Pass the model's processor or tokenizer, which the merged folder needs.")
        write_merged(model, processor, draft, convert_file_size_to_int(max_shard_size))
    return None


def push_to_hub_merged(
    model: Any,
    repo_id: str,
    tokenizer: Any = None,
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
        outdated = None if save_method == "lora" else list(WEIGHT_FILES)
        api.upload_folder(
            repo_id=repository.repo_id, folder_path=folder, commit_message=commit_message, delete_patterns=outdated
        )
    return str(repository)


def save_lora(model: Any, save_directory: Folder, processor: Any = None) -> None:
    """The active adapter alone, in PEFT's format."""
    name = _adapter(model)
    with replacing(Path(save_directory)) as draft:
        model.save_pretrained(draft, selected_adapters=[name])
        for file in (draft / name).glob("*"):  # PEFT gives any adapter but "default" a subfolder
            file.rename(draft / file.name)
        if processor is not None:
            processor.save_pretrained(draft)


def load_lora(model: Any, save_directory: Folder) -> None:
    """Put a saved adapter's weights into the active adapter, which must be of the same shape."""
    name, folder = _adapter(model), os.fspath(save_directory)
    saved, weights = peft.PeftConfig.from_pretrained(folder), peft.load_peft_weights(folder, device="cpu")
    own = peft.get_peft_model_state_dict(model, adapter_name=name)
    differing = [key for key in _MUST_MATCH if getattr(saved, key, None) != getattr(model.peft_config[name], key, None)]
    differing += [
        key for key in {*own, *weights} if key not in own or key not in weights or own[key].shape != weights[key].shape
    ]
    if differing:
        raise ValueError(
            f"The adapter in {folder} differs from the model's in {differing[0]} ({len(differing)} difference(s) in "
            "all), so nothing was loaded. FastModel.from_pretrained(folder) loads an adapter of any shape."
        )
    peft.set_peft_model_state_dict(model, weights, name)


def fast_generate(model: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("fast_generate belongs to vLLM, which fastmm does not start. Use model.generate.")


def _no_gguf(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "For GGUF, call save_pretrained_merged, and run llama.cpp's convert_hf_to_gguf.py on that folder."
    )


def _adapter(model: Any) -> str:
    if not isinstance(model, peft.PeftModel):
        raise ValueError("The model has no adapter. Call this on the model that get_peft_model returns.")
    return model.active_adapter
