"""Checkpoints with random weights at the shapes of published models, built without a network."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from measure import DEVICE, release_memory
from peft import PeftModel
from safetensors.torch import save_file
from transformers import PretrainedConfig, PreTrainedModel, ProcessorMixin

from fastmm import FastModel
from gpu_parts.context import Context
from support import tiny_models

SHARD_BYTES = 1 << 30


@dataclass(frozen=True)
class Shape:
    """A published model's sizes, as changes to the config of the tests' tiny model of that family."""

    name: str
    family: str
    text: Mapping[str, Any]
    vision: Mapping[str, Any]
    mrope_section: tuple[int, ...]
    tied: bool = False


_ENCODER_300M = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "num_heads": 16}
_ENCODER_400M = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16}
_QWEN3_VL = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936}

QWEN3_VL_2B = Shape(
    "Qwen3-VL-2B",
    "qwen3_vl",
    {**_QWEN3_VL, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    {**_ENCODER_300M, "deepstack_visual_indexes": [5, 11, 17]},
    mrope_section=(24, 20, 20),
    tied=True,
)
QWEN3_VL_8B = Shape(
    "Qwen3-VL-8B",
    "qwen3_vl",
    {**_QWEN3_VL, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    {**_ENCODER_400M, "deepstack_visual_indexes": [8, 16, 24]},
    mrope_section=(24, 20, 20),
)
QWEN3_5_9B = Shape(
    "Qwen3.5-9B",
    "qwen3_5",
    {
        "vocab_size": 248_320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    _ENCODER_400M,
    mrope_section=(11, 11, 10),
)


def model_name(context: Context, shape: Shape) -> str:
    if context.small:
        return f"tiny {shape.family}"
    return shape.name


def tiny_checkpoint(context: Context, family: str) -> Path:
    """The tests' own tiny model, whose weights are drawn so that its outputs depend on the images."""
    return _written_once(context.checkpoints / family, partial(tiny_models.build, family))


def random_checkpoint(context: Context, shape: Shape) -> Path:
    """The folder of that shape, written on first use. Each takes up to 19 GB, so only `--keep` holds several."""
    folder = context.checkpoints / "large" / model_name(context, shape).replace(" ", "-")
    if not folder.exists() and not context.is_kept:
        shutil.rmtree(folder.parent, ignore_errors=True)
    return _written_once(folder, partial(_write_random_checkpoint, shape, context.small))


def _written_once(folder: Path, write: Callable[[Path], object]) -> Path:
    """Fill `folder` unless it is there. Other processes wait, and a stopped one leaves no half-written checkpoint."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = Path(f"{folder}.partial")
            shutil.rmtree(draft, ignore_errors=True)
            write(draft)
            draft.rename(folder)
    return folder


def _write_random_checkpoint(shape: Shape, small: bool, folder: Path) -> None:
    config, processor = tiny_models.FAMILIES[shape.family]()
    if not small:
        config = full_size_config(config, shape)
        processor.image_processor = transformers.Qwen2VLImageProcessor(patch_size=16)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float16)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    processor.save_pretrained(folder)
    _write_random_weights(model, folder)
    release_memory()


def full_size_config(tiny: PretrainedConfig, shape: Shape) -> PretrainedConfig:
    settings = tiny.to_dict()
    settings["tie_word_embeddings"] = shape.tied
    settings["text_config"] |= {**shape.text, "tie_word_embeddings": shape.tied}
    settings["text_config"]["rope_parameters"]["mrope_section"] = list(shape.mrope_section)
    settings["vision_config"] |= shape.vision
    settings["vision_config"] |= {"out_hidden_size": shape.text["hidden_size"], "num_position_embeddings": 2304}
    return type(tiny)(**settings)


def load_with_lora(folder: Path, bits: int | None, dtype: torch.dtype, **lora: Any) -> tuple[PeftModel, ProcessorMixin]:
    model, processor = FastModel.from_pretrained(folder, dtype=dtype, load_in_4bit=bits == 4, load_in_8bit=bits == 8)
    return FastModel.get_peft_model(model, **lora), processor


@torch.no_grad()
def randomize_adapter(model: PeftModel) -> None:
    """Move the adapter away from zero, as training would. In a fresh one, the A matrices have no effect."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn(weight.shape, generator=generator).to(weight.device)


def _write_random_weights(model: PreTrainedModel, folder: Path) -> None:
    """One shard at a time: an 8B model in 16 bits fits neither a T4 nor Colab's host memory."""
    torch.manual_seed(0)
    weight_map = {}
    for number, shard in enumerate(_random_shards(model)):
        file_name = f"model-{number:05}.safetensors"
        save_file(shard, folder / file_name, {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, file_name))
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _random_shards(model: PreTrainedModel) -> Iterator[dict[str, torch.Tensor]]:
    """The weights of a model on the meta device, drawn module by module as transformers initialises them."""
    stored = dict(model.named_parameters())  # without a tied head
    shard: dict[str, torch.Tensor] = {}
    shard_bytes = 0
    for prefix, module in model.named_modules():
        if not stored.keys() & dict(module.named_parameters(prefix, recurse=False)):
            continue
        if shard_bytes >= SHARD_BYTES:
            yield shard
            shard, shard_bytes = {}, 0
        module.to_empty(device=DEVICE, recurse=False)
        model._init_weights(module)
        for name, weight in module.named_parameters(prefix, recurse=False):
            shard[name] = weight.detach().cpu()
            shard_bytes += weight.nbytes
        module.to_empty(device="meta", recurse=False)
    yield shard
