"""One 4-bit decoder layer with LoRA, beside bitsandbytes + PEFT: the bytes that it saves for its backward.

    python benchmarks/layer.py

The layer is Qwen3's at the shape of a 2B model, in bf16. Bytes are those of the distinct activations that autograd
keeps, leaving weights aside, and are the same on any device. `gpu_check.py` times the same layer.
"""

import tempfile
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from measure import machine, table

from fastmm import FastModel
from fastmm.models.quantization import bitsandbytes_config, keep_weights_trainable

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE_2B = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def layers(shape: dict[str, Any], bits: int, dtype: torch.dtype, adapter_dtype: torch.dtype) -> dict[str, Any]:
    """The same quantised one-layer model with LoRA, without and with the kernels."""
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.Qwen3Config(**shape, num_hidden_layers=1, vocab_size=8)
        transformers.Qwen3ForCausalLM(config).save_pretrained(folder)
        options = {"dtype": dtype, "device_map": DEVICE, "quantization_config": bitsandbytes_config(bits, dtype)}
        theirs, ours = (transformers.AutoModelForCausalLM.from_pretrained(folder, **options) for _ in range(2))
    keep_weights_trainable(theirs)
    models = {
        "bitsandbytes + PEFT": peft.get_peft_model(theirs, peft.LoraConfig(r=16, target_modules="all-linear")),
        "fastmm": FastModel.get_peft_model(ours, r=16, use_gradient_checkpointing=False),
    }
    for model in models.values():
        for weight in (weight for weight in model.train().parameters() if weight.requires_grad):
            weight.data = weight.data.to(adapter_dtype)
    return models


def forward_of(model: Any, tokens: int, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    decoder = model.get_base_model().model
    hidden = torch.randn(1, tokens, model.config.hidden_size, device=DEVICE, dtype=dtype, requires_grad=True)
    rotation = decoder.rotary_emb(hidden, torch.arange(tokens, device=DEVICE)[None])
    return lambda: decoder.layers[0](hidden, position_embeddings=rotation)


def saved_bytes(model: Any, forward: Callable[[], torch.Tensor]) -> int:
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    kept: dict[int, torch.Tensor] = {}

    def note(tensor: torch.Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        forward()
    return sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)


def main() -> None:
    lines, tokens = [], 256
    for adapter_dtype in (torch.bfloat16, torch.float32):
        models = layers(SHAPE_2B, 4, torch.bfloat16, adapter_dtype).values()
        theirs, ours = (saved_bytes(model, forward_of(model, tokens, torch.bfloat16)) / tokens for model in models)
        lines.append((adapter_dtype, f"{theirs / 1e3:.1f} kB", f"{ours / 1e3:.1f} kB", f"{ours / theirs:.0%}"))
    print(machine(), table(("Adapter", "bitsandbytes + PEFT, per token", "fastmm", "Share"), lines), sep="\n\n")


if __name__ == "__main__":
    main()
