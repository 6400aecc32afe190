"""GGUF export for llama.cpp and Ollama. The model is merged, and then converted by llama.cpp's own programs."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import save_file
from torch import nn

from fastmm.export.destination import GGUF_FILES, MODELFILE, exporting, mark_of, require_no_other_model
from fastmm.export.llama_cpp import WRITTEN_BY_CONVERTER, LlamaCpp
from fastmm.export.merge import merged_tensors
from fastmm.export.merged_checkpoint import add_tokenizer_settings, source_of, write_merged
from fastmm.export.modelfile import adds_bos, modelfile
from fastmm.export.processor import exported_processor
from fastmm.models.loading.source import ModelSource
from fastmm.models.structure import ModelStructure
from fastmm.unsloth_compat.names import GGUF_ALIASES
from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import warn_once

PROJECTOR = "mmproj-f16.gguf"
_SHARD_BYTES = 10**9
_HEADER_BYTES = 1 << 20  # the start of a projector file, which holds its tensors' names


def method_names(quantization: str | Sequence[str]) -> list[str]:
    """Return llama.cpp's names for one quantisation method or several."""
    names = [quantization] if isinstance(quantization, str) else list(quantization or ())
    if not names:
        raise ValueError("quantization_method names no method. Give one, such as 'q8_0'.")
    return list(dict.fromkeys(GGUF_ALIASES.get(name, name).lower() for name in names))


def prepare(source: ModelSource | None, methods: list[str], checkout: str | os.PathLike[str] | None) -> LlamaCpp:
    """Return llama.cpp's programs, or raise if they do not support the model. No weights are read."""
    if source is not None and source.is_speech:
        raise ValueError(f"{source.weights.name} is a speech model, which fastmm does not export to GGUF.")
    programs = LlamaCpp.find(methods, checkout)
    if source is not None:
        programs.require_support(source.stored_config, source.multimodal)
    return programs


def write_gguf(model: nn.Module, processor: Processor, folder: Path, methods: list[str], programs: LlamaCpp) -> None:
    """Write the language model in each quantisation, the projector of a multimodal model, and a Modelfile."""
    structure = ModelStructure(model)
    require_no_other_model(folder, structure.base.config)
    names = [f"model-{method}.gguf" for method in methods]
    served = [names[0], PROJECTOR] if structure.media_modules else names[:1]
    ends = structure.base.generation_config.eos_token_id
    ends = [tokenizer_of(processor).eos_token_id, *(ends if isinstance(ends, list) else [ends])]
    ends = [token for token in ends if token is not None]
    text = modelfile(served, exported_processor(processor), ends, mark_of(structure.base.config))
    options = programs.text_options(structure.text_config)
    with exporting(folder, GGUF_FILES) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
        merged, in_f16 = Path(scratch, folder.resolve().name), Path(scratch, "f16.gguf")
        merged.mkdir()
        write_merged(model, processor, merged, _SHARD_BYTES)
        add_tokenizer_settings(merged, add_bos_token=adds_bos(processor))  # unless told, Ollama adds one
        if structure.media_modules:  # first, since the converter knows fewer encoders than language models
            _write_projector(structure, processor, merged, draft / PROJECTOR, programs)
            _warn_of_image_size(source_of(structure.base), processor)
        for method, name in zip(methods, names, strict=True):
            if method in WRITTEN_BY_CONVERTER:
                programs.convert(merged, draft / name, method, *options)
                continue
            if not in_f16.exists():
                programs.convert(merged, in_f16, "f16", *options)
            programs.quantize(in_f16, draft / name, method)
        (draft / MODELFILE).write_text(text, encoding="utf-8")


def _write_projector(
    structure: ModelStructure, processor: Processor, merged: Path, file: Path, programs: LlamaCpp
) -> None:
    """Convert the encoders. Pixtral's also needs the embedding of the token that ends a row of patches.

    The converter misses the embeddings under their published name, so it is run again with a renamed copy.
    """
    programs.convert(merged, file, "f16", "--mmproj")
    row_end = getattr(processor, "image_break_token_id", None)
    with file.open("rb") as projector:
        if row_end is None or b"v.token_embd.img_break" in projector.read(_HEADER_BYTES):
            return
    embeddings = next(merged_tensors(structure.base.get_input_embeddings())).value
    extra = merged / "model-embeddings.safetensors"
    save_file({"model.embed_tokens.weight": embeddings[: row_end + 1].half().cpu().clone()}, extra)
    (merged / "model.safetensors.index.json").unlink(missing_ok=True)  # without one, every shard is read
    programs.convert(merged, file, "f16", "--mmproj")
    extra.unlink()


def _warn_of_image_size(source: ModelSource | None, processor: Processor) -> None:
    images = getattr(processor, "image_processor", None)
    if source is None or images is None:
        return
    published = ModelSource(source.weights, None, source.trust_remote_code).load_processor().image_processor.to_dict()
    own = images.to_dict()
    changed = [f"{name}={own[name]}" for name in published if name in own and own[name] != published[name]]
    if changed:
        warn_once(
            f"This model was trained on images with {', '.join(changed)}. llama.cpp and Ollama size images by rules of "
            "their own, so the model may see them otherwise. Scale them to the size of training before you send them, "
            "and check the answers. For a model of dynamic resolution, llama.cpp has --image-max-tokens."
        )
