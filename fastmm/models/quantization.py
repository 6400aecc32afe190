"""4-bit and 8-bit loading through bitsandbytes."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig

from fastmm.models.anatomy import Anatomy


def bitsandbytes_config(bits: int, dtype: torch.dtype) -> BitsAndBytesConfig:
    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def sparing_media_and_head(quantization: BitsAndBytesConfig, skeleton: Any) -> BitsAndBytesConfig:
    """A copy that also skips the towers, the projector and the head: they are small, and they suffer most."""
    anatomy = Anatomy(skeleton)
    head = [name for name, module in skeleton.named_modules() if module is anatomy.head]
    spared = copy.deepcopy(quantization)
    spared.llm_int8_skip_modules = [*anatomy.media_modules, *head, *(quantization.llm_int8_skip_modules or [])]
    return spared


def keep_weights_trainable(model: nn.Module) -> None:
    """On CPUs with AVX512-BF16, bitsandbytes repacks 4-bit weights in eval mode, and then gradients are wrong."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
