"""The sizes of published models, for checkpoints that are made without a network."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from support import tiny_models


@dataclass(frozen=True)
class Shape:
    """A published model's sizes, as changes to the config of the tests' tiny model of that family."""

    name: str
    family: str
    text: Mapping[str, Any]
    vision: Mapping[str, Any]
    mrope_section: tuple[int, ...] = ()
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
QWEN3_5_2B = Shape(
    "Qwen3.5-2B",
    "qwen3_5",
    {
        **QWEN3_5_9B.text,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "layer_types": QWEN3_5_9B.text["layer_types"][:24],
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    _ENCODER_300M,
    mrope_section=(11, 11, 10),
    tied=True,
)
GEMMA3_4B = Shape(
    "Gemma-3-4B",
    "gemma3",
    {
        "vocab_size": 262_208,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "layer_types": ([*["sliding_attention"] * 5, "full_attention"] * 6)[:34],
        "sliding_window": 1024,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
    },
    {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
    },
    tied=True,
)


def with_layers(shape, count):
    """The same widths, with this many layers in the decoder and three in the encoder."""
    text, vision = {**shape.text, "num_hidden_layers": count}, dict(shape.vision)
    vision["depth" if "depth" in vision else "num_hidden_layers"] = 3
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:count]
    if "deepstack_visual_indexes" in vision:
        vision["deepstack_visual_indexes"] = [0, 1, 2]
    return replace(shape, name=f"{shape.name}-in-{count}-layers", text=text, vision=vision)


def full_size_config(tiny, shape):
    settings = tiny.to_dict()
    settings["tie_word_embeddings"] = shape.tied
    settings["text_config"] |= {**shape.text, "tie_word_embeddings": shape.tied, "max_position_embeddings": 262_144}
    settings["vision_config"] |= shape.vision
    if shape.family == "gemma3":
        return type(tiny)(**{**settings, "mm_tokens_per_image": 256})
    settings["text_config"]["rope_parameters"]["mrope_section"] = list(shape.mrope_section)
    settings["vision_config"] |= {"out_hidden_size": shape.text["hidden_size"], "num_position_embeddings": 2304}
    return type(tiny)(**settings)


def _full_size_processor(tiny, shape):
    if shape.family == "gemma3":
        pixels = transformers.Gemma3ImageProcessor(size={"height": 896, "width": 896})
        return type(tiny)(pixels, tiny.tokenizer, chat_template=tiny.chat_template, image_seq_length=256)
    tiny.image_processor = transformers.Qwen2VLImageProcessor(patch_size=16)
    return tiny


def save_without_weights(shape, folder, small=False):
    """Write the config and the processor, and return the model on the meta device."""
    config, processor = tiny_models.FAMILIES[shape.family]()
    if not small:
        config = full_size_config(config, shape)
        processor = _full_size_processor(processor, shape)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float16)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model
